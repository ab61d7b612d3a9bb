"""Collects the results, and writes them as Markdown."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .machine import Machine
from .runner import FailedError, NotRunError, OutOfTimeError


@dataclass
class Report:
    """The one report. It is saved after each step, so a run that is cut short still leaves it."""

    path: Path
    commit: str
    machine: Machine
    checks: list[tuple[str, ...]] = field(default_factory=list)
    targets: list[tuple[str, ...]] = field(default_factory=list)
    answers: list[tuple[str, ...]] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    verdict: str = "The run was cut short."

    def attempt(self, name: str, step: Callable[[], Any]) -> tuple[Any, str]:
        """Return the step's result, or else None and the reason."""
        try:
            return step(), ""
        except NotRunError as lack:
            return None, f"not run: {lack}"
        except OutOfTimeError:
            self.fail(name, "out of time")
            return None, "FAILED: out of time"
        except FailedError as failure:
            self.fail(name, str(failure))
            return None, "FAILED"

    def fail(self, name: str, output: str) -> None:
        self.failures.append(f"### {name}\n\n" + "".join(f"    {line}\n" for line in output.splitlines()))

    def check(self, name: str, step: Callable[[], str]) -> None:
        result, reason = self.attempt(name, step)
        self.checks.append((name, result or reason))
        self.progress(self.checks[-1])

    def target(self, name: str, measure: Callable[[], float], bound: float, unit: str) -> None:
        """Times must stay under the bound, and ratios and rates must reach it."""
        value, reason = self.attempt(name, measure)
        is_time = unit in (" s", " µs")
        scale = 100 if unit == "%" else 1
        if value is None:
            figure = ""
            verdict = reason
        elif self.machine.is_stand_in:
            figure = ""
            verdict = "ran on the stand-in, not timed"
        else:
            is_met = value < bound if is_time else value >= bound
            figure = f"{value * scale:.3g}{unit}"
            verdict = "met" if is_met else "MISSED"
        self.targets.append(
            (name, f"{'under' if is_time else 'at least'} {bound * scale:g}{unit}", figure, verdict)
        )
        self.progress(self.targets[-1])

    def times(self, title: str, columns: dict[str, dict[int, float]]) -> None:
        """Add a table of microseconds by library and size."""
        if not self.machine.is_stand_in:
            sizes = sorted(set.intersection(*map(set, columns.values())))
            rows = [(str(size), *(f"{column[size]:.1f}" for column in columns.values())) for size in sizes]
            heading = f"## {title}\n\nAll-reduce of f32 in place, in µs.\n\n"
            self.details.append(heading + table(("Bytes", *columns), rows))

    def progress(self, row: tuple[str, ...]) -> None:
        print(" | ".join(filter(None, row)), file=sys.stderr, flush=True)
        self.save()

    def save(self) -> None:
        parts = [f"# Ringfold {self.commit}: GPU check\n", f"{self.verdict}\n"]
        if self.machine.is_stand_in:
            parts.append(
                "**This ran on the stand-in driver, not on a GPU**, so it shows no timings. The tests had their "
                "full sizes. The benchmarks stopped at 64 KiB, and PyTorch ran on the CPU.\n"
            )
        parts += [table(("Machine", ""), self.machine.describe()), table(("Check", "Result"), self.checks)]
        parts += [table(("Question", "Answer"), self.answers)]
        parts += [table(("Measure", "Target", "Figure", "Verdict"), self.targets), *self.details]
        parts += ["## Failures\n", *self.failures] if self.failures else []
        self.path.write_text("\n".join(filter(None, parts)), encoding="utf-8")


def table(heading: tuple[str, ...], rows: list[Any]) -> str:
    lines = [heading, ("---",) * len(heading), *rows] if rows else []
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)
