"""Check Ringfold on a machine that has a GPU, but no Rust and no network. See docs/gpu-check.md."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import bundle
from .gpu_benchmarks import GpuBenchmarks
from .host_benchmarks import HostBenchmarks
from .machine import Machine
from .report import Report
from .runner import FailedError, OutOfTimeError, Runner
from .tests import Tests


class Step(NamedTuple):
    name: str
    part: int
    weight: int
    """Its share of the part's time. What it leaves goes to the later steps."""
    run: Callable[[Checkers], None]


# The most valuable come first.
STEPS = [
    Step("conformance", 1, 1, lambda it: it.tests.conformance()),
    Step("questions", 1, 1, lambda it: it.tests.questions()),
    Step("main-path", 1, 4, lambda it: it.gpu.main_path()),
    Step("suite", 1, 6, lambda it: it.tests.suite()),
    Step("torch", 2, 4, lambda it: it.tests.torch()),
    Step("rivals", 2, 5, lambda it: it.gpu.rivals()),
    Step("rates", 2, 2, lambda it: it.gpu.rates()),
    Step("large-count", 2, 2, lambda it: it.tests.large_count()),
    Step("one-queue", 3, 5, lambda it: it.tests.one_queue()),
    Step("host", 3, 4, lambda it: it.host.scaling()),
    Step("sanitizer", 3, 3, lambda it: it.tests.sanitizer()),
]
PARTS = sorted({step.part for step in STEPS})


class Checkers(NamedTuple):
    tests: Tests
    gpu: GpuBenchmarks
    host: HostBenchmarks


def run_part(steps: list[Step], checkers: Checkers, run: Runner, end: float) -> None:
    for index, step in enumerate(steps):
        now = time.monotonic()
        run.deadline = now + (end - now) * step.weight / sum(later.weight for later in steps[index:])
        step.run(checkers)


def check(arguments: argparse.Namespace, scratch: Path) -> int:
    start = part_start = time.monotonic()
    if arguments.nccl and not arguments.nccl.is_file():
        sys.exit(f"gpu-check: --nccl: there is no file {arguments.nccl}")
    files = bundle.unpack(scratch)
    arguments.out.mkdir(parents=True, exist_ok=True)
    log = arguments.out / "log.txt"
    log.write_text("")
    environment = {**os.environ, "XDG_CACHE_HOME": str(scratch / "cache"), "PYTHONUNBUFFERED": "1"}
    run = Runner(files, log, environment, start + arguments.seconds)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: run.stop(received))
    try:
        machine = Machine.survey(run, arguments.nccl and arguments.nccl.resolve())
    except (FailedError, OutOfTimeError, OSError) as error:
        sys.exit(f"gpu-check: the bundle does not run on this machine: {error}")
    run.hides_timings = machine.is_stand_in
    report = Report(arguments.out / "report.md", (files / "commit").read_text(), machine)
    checkers = Checkers(
        Tests(run, report), GpuBenchmarks(run, report, scratch), HostBenchmarks(run, report, scratch)
    )

    if arguments.only:
        parts = [[step for step in STEPS if step.name in arguments.only]]
    else:
        parts = [[step for step in STEPS if step.part == part] for part in sorted(set(arguments.part))]
    is_ready = "gpu" in machine.cuda and "nvrtc" in machine.cuda
    for steps in parts if is_ready else []:
        run_part(steps, checkers, run, part_start + arguments.seconds)
        part_start = time.monotonic()

    results = [row[-1] for row in report.checks + report.targets]
    counts = [len(report.failures), results.count("MISSED"), sum(r.startswith("not run") for r in results)]
    report.verdict = "Failures: {}. Targets missed: {}. Not run: {}.".format(*counts)
    report.verdict += f" It took {time.monotonic() - start:.0f} s."
    left_out = [
        f"{step.name} (part {step.part})" for step in STEPS if not any(step in steps for steps in parts)
    ]
    if left_out:
        report.verdict += f" These steps were not asked for: {', '.join(left_out)}."
    if not is_ready:
        report.verdict = "Nothing ran, since a GPU or NVRTC is missing."
    report.save()
    print(report.path.read_text(encoding="utf-8"))
    return int(bool(report.failures) or not is_ready)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="make the bundle in target/gpu-check")
    run = commands.add_parser("run", help="run the bundle, and write report.md and log.txt")
    run.add_argument(
        "--out", type=Path, default=Path("target/gpu-report"), help="where they go (%(default)s)"
    )
    run.add_argument("--nccl", type=Path, help="the libnccl.so.2 to compare with (the first that is found)")
    which = run.add_mutually_exclusive_group()
    which.add_argument("--part", nargs="+", type=int, choices=PARTS, default=[1], help="the parts to run (1)")
    which.add_argument(
        "--only", nargs="+", choices=[step.name for step in STEPS], help="steps to run as one part"
    )
    run.add_argument("--seconds", type=int, default=465, help="the time for each part (%(default)s)")
    arguments = parser.parse_args()
    if arguments.command == "build":
        return bundle.build()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        return check(arguments, Path(scratch))
