"""Runs commands within the time that is left, and logs them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class FailedError(Exception):
    """A command failed, or ran past its limit."""


class NotRunError(Exception):
    """The machine lacks something that a step needs."""


class OutOfTimeError(Exception):
    """Earlier steps used up this one's time."""


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a command and all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@dataclass
class Runner:
    bundle: Path
    log: Path
    environment: dict[str, str]
    deadline: float
    """The time, by `time.monotonic`, at which the current step must end."""
    hides_timings: bool = False
    outcomes: dict[str, str | Exception] = field(default_factory=dict)
    running: set[subprocess.Popen[bytes]] = field(default_factory=set)

    def stop(self, signal_number: int) -> None:
        """End the script and its commands, which have sessions of their own and would otherwise keep the GPU."""
        self.deadline = 0
        for process in list(self.running):
            kill(process)
        sys.exit(128 + signal_number)

    def measure(self, command: list[Any], limit: float, **variables: str) -> str:
        """Run a benchmark once, however many figures come from it."""
        key = repr((command, variables))
        if key not in self.outcomes:
            try:
                self.outcomes[key] = self(command, limit, timed=True, **variables)
            except (FailedError, OutOfTimeError) as error:
                self.outcomes[key] = error
        outcome = self.outcomes[key]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def __call__(self, command: list[Any], limit: float, *, timed: bool = False, **variables: str) -> str:
        """Return the standard output. `timed` says that it holds timings."""
        left = self.deadline - time.monotonic()
        if left < 1:
            raise OutOfTimeError
        words = [str(word) for word in command]
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            environment = {**self.environment, **variables}
            process = subprocess.Popen(
                words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            self.running.add(process)
            try:
                status: int | None = process.wait(min(limit, left))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                kill(process)
                self.running.remove(process)
                # A process that is stuck inside the driver must not hold up the rest.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            stdout.seek(0)
            stderr.seek(0)
            out, err = (file.read().decode(errors="replace") for file in (stdout, stderr))
        shown = "" if timed and self.hides_timings else out
        ending = f"stopped after {min(limit, left):.0f} s" if status is None else f"status {status}"
        settings = [f"{name}={value}" for name, value in variables.items()]
        with self.log.open("a") as log:
            log.write(f"$ {' '.join(settings + words)}\n{shown[-200_000:]}{err[-50_000:]}[{ending}]\n\n")
        if status is None and left < limit:
            raise OutOfTimeError
        if status != 0:
            raise FailedError(f"{ending}\n{shown[-1500:]}{err[-1500:]}".strip())
        return out


def fields(output: str) -> dict[str, str]:
    return dict(line.split(": ", 1) for line in output.splitlines() if ": " in line)
