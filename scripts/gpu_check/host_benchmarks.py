"""Times all-reduce in host memory, since a machine with a GPU has more cores than the usual test machine."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from .runner import NotRunError
from .timing import MIB, Timer, mean_ratio

RANKS = (2, 4, 8, 16)
LARGEST = 64 * MIB


def one_cpu_per_core() -> list[int]:
    """Return the CPUs that this process may use, leaving out second hardware threads of a core."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


class HostBenchmarks(Timer):
    def beside_gloo(self, ranks: int) -> float:
        if ranks > len(os.sched_getaffinity(0)):
            raise NotRunError(f"this machine has fewer than {ranks} cores")
        # Helper threads run only on cores that no rank needs, so with a core for each rank there are none.
        first = one_cpu_per_core()
        cpus = [*first, *sorted(os.sched_getaffinity(0).difference(first))][:ranks]
        confined = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
        flags = ["--memory=host", "--ranks", ranks]
        times = {
            "ringfold": self.sweep(flags, LARGEST)["ringfold"],
            "without helper threads": self.sweep(flags, LARGEST, confined)["ringfold"],
        }
        try:
            self.machine.torch_device()
            times["gloo"] = self.gloo("cpu", ranks, LARGEST)
        finally:
            self.report.times(f"Host memory, {ranks} processes", times)
        return mean_ratio(times["gloo"], times["ringfold"])

    def scaling(self) -> None:
        for ranks in RANKS:
            name = f"Host all-reduce from 1 KiB, geometric mean, {ranks} processes, to Gloo"
            self.report.target(name, functools.partial(self.beside_gloo, ranks), 2, "x")
