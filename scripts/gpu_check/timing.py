"""Runs the programs that time all-reduce, and reads their figures."""

from __future__ import annotations

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .machine import Machine
from .report import Report
from .runner import Runner, fields

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
STAND_IN_BYTES = 64 * KIB

Times = dict[int, float]
"""Microseconds by size."""


def mean_ratio(theirs: Times, ours: Times) -> float:
    return math.exp(statistics.mean(math.log(theirs[size] / ours[size]) for size in ours))


def read_times(output: str) -> Times:
    """Read lines that each hold a size, a colon and seconds."""
    return {int(size): float(seconds) * 1e6 for size, seconds in fields(output).items() if size.isdigit()}


@dataclass
class Timer:
    run: Runner
    report: Report
    scratch: Path

    @property
    def machine(self) -> Machine:
        return self.report.machine

    def fit(self, size: int) -> int:
        """Return a size that the stand-in's interpreter can manage."""
        return min(size, STAND_IN_BYTES) if self.machine.is_stand_in else size

    def sizes(self, largest: int) -> list[int]:
        """Return the sizes from 1 KiB, in factors of 4."""
        return [KIB << shift for shift in range(0, 21, 2) if KIB << shift <= self.fit(largest)]

    def bench(
        self, flags: Sequence[Any], wrapper: Sequence[str] = (), **variables: str
    ) -> list[dict[str, Any]]:
        """Return the records of `ringfold bench`, with the slowest rank's times."""
        quick = ["-n", "1"] if self.machine.is_stand_in else []
        command = [*wrapper, self.run.bundle / "ringfold", "bench", *flags, "--json", "-a3", "-T70", *quick]
        output = self.run.measure(command, 120, **variables)
        # NCCL_DEBUG makes NCCL print there too.
        results: list[dict[str, Any]] = json.JSONDecoder().raw_decode(output, output.index("{\n"))[0][
            "results"
        ]
        return results

    def sweep(
        self, flags: Sequence[Any], largest: int, wrapper: Sequence[str] = (), **variables: str
    ) -> dict[str, Times]:
        """Return each library's times for all-reduce in place."""
        times: dict[str, Times] = {}
        for record in self.bench(
            [*flags, "-b", "1K", "-e", self.fit(largest), "-f", 4], wrapper, **variables
        ):
            if record["in_place"]:
                times.setdefault(record["library"], {})[record["bytes"]] = record["time_us"]
        return times

    def gloo(self, device: str, ranks: int, largest: int, **variables: str) -> Times:
        store = Path(tempfile.mkdtemp(dir=self.scratch), "store")
        gloo = [sys.executable, self.run.bundle / "gloo.py", device, store, *self.sizes(largest)]
        return read_times(
            self.run.measure(
                [self.run.bundle / "ringfold", "run", f"-n{ranks}", "--", *gloo], 90, **variables
            )
        )
