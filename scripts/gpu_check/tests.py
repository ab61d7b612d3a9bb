"""The steps that check results: the test programs, and training with PyTorch."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .report import Report
from .runner import FailedError, NotRunError, OutOfTimeError, Runner, fields

# A collective that hangs fails with its own error, which names what it waits for, before the test is killed.
# The first test of every type and operator also compiles all the kernels, which takes most of a minute.
KILL_SECONDS = 180
TIMEOUT_SECONDS = 40

# Tests that need the stand-in, and those that only compile kernels and so learn nothing from a GPU.
NOT_FOR_A_GPU = ["--skip", "stand_in", "--skip", "kernels::"]


def has_time_bounds(binary: str, case: str) -> bool:
    """Such a test gets the GPU to itself."""
    return binary != "cuda-tests" or case.startswith("faults::")


@dataclass
class Tests:
    run: Runner
    report: Report

    def cases(
        self, binary: str, filters: Sequence[str] = (), wrapper: Sequence[str] = (), **variables: str
    ) -> str:
        """Run each case in a process of its own, with a time limit."""
        run = self.run
        program = self.run.bundle / binary
        which = ["--ignored"] if "--ignored" in filters else []
        ignored = {} if which else fields(run([program, "--list", "--ignored"], 20))
        cases = [
            case
            for case in fields(run([program, "--list", *NOT_FOR_A_GPU, *filters], 20))
            if case not in ignored
        ]
        if not cases:
            raise FailedError(f"{binary} has no such cases")
        title = " ".join([*variables, *wrapper[:1]])

        def one(case: str) -> str:
            command = [*wrapper, program, "--exact", case, "--nocapture", *which]
            try:
                output = run(
                    command,
                    KILL_SECONDS,
                    timed=False,
                    TEST_TIMEOUT=str(TIMEOUT_SECONDS),
                    **variables,
                )
            except OutOfTimeError:
                return "out of time"
            except FailedError as failure:
                self.report.fail(f"{title} {case}".strip(), str(failure))
                return "FAILED"
            self.report.answers += re.findall(r"answer: (.*): (.*)", output)
            return "passed"

        alone = [case for case in cases if has_time_bounds(binary, case)]
        together = [case for case in cases if case not in alone]
        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            outcomes = dict(zip(together, pool.map(one, together)))
        outcomes.update((case, one(case)) for case in alone)
        late = [case for case, outcome in outcomes.items() if outcome == "out of time"]
        if late:
            self.report.fail(f"{title} {binary} ran out of time before the end of".strip(), "\n".join(late))
        results = list(outcomes.values())
        return ", ".join(f"{results.count(outcome)} {outcome}" for outcome in dict.fromkeys(results))

    def conformance(self) -> None:
        self.report.check("Conformance", lambda: self.cases("conformance-tests"))

    def questions(self) -> None:
        self.report.check("The design's questions", lambda: self.cases("questions"))

    def suite(self) -> None:
        self.report.check("CUDA suite", lambda: self.cases("cuda-tests"))

    def one_queue(self) -> None:
        self.report.check(
            "CUDA suite, one queue", lambda: self.cases("cuda-tests", CUDA_DEVICE_MAX_CONNECTIONS="1")
        )

    def large_count(self) -> None:
        def step() -> str:
            if self.report.machine.is_stand_in:
                raise NotRunError("the interpreter would take many minutes over 8 GiB")
            return self.cases("cuda-tests", ["--ignored", "two_to_the_32"])

        self.report.check("More than 2^32 elements", step)

    def sanitizer(self) -> None:
        def step() -> str:
            machine = self.report.machine
            if machine.is_stand_in:
                raise NotRunError("it needs a real driver")
            if not machine.sanitizer:
                raise NotRunError("compute-sanitizer is missing")
            # Ringfold asks the driver for things that it may refuse, so only the kernels' errors count.
            wrapper = [machine.sanitizer, "--error-exitcode=9", "--report-api-errors=no"]
            return self.cases("cuda-tests", ["collectives::"], wrapper)

        self.report.check("Collectives under compute-sanitizer", step)

    def train(self, flags: list[str], **variables: str) -> str:
        on_cpu = self.report.machine.torch_device() == "cpu"
        command = [
            sys.executable,
            self.run.bundle / "torch_ddp_fsdp.py",
            *flags,
            *(["--cpu"] if on_cpu else []),
        ]
        self.run(command, 90, timed=False, **variables)
        return "passed with tensors on the CPU" if on_cpu else "passed"

    def torch(self) -> None:
        def with_package(**variables: str) -> str:
            if sys.version_info < (3, 11):
                raise NotRunError("the package needs Python 3.11")
            path = [str(self.run.bundle / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
            return self.train(["--package"], PYTHONPATH=":".join(path), **variables)

        def with_library() -> str:
            if self.report.machine.torch_device() == "cpu":
                raise NotRunError("PyTorch uses NCCL's API only on a real GPU")
            return self.train([], LD_PRELOAD=str(self.run.bundle / "libnccl.so.2"))

        name = "DDP, FSDP2 and a pipeline"
        self.report.check(f"{name}, Python backend", with_package)
        self.report.check(f"{name}, libnccl.so.2", with_library)
        self.report.check(
            f"{name}, Python backend, one queue", lambda: with_package(CUDA_DEVICE_MAX_CONNECTIONS="1")
        )
