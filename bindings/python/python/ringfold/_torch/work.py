"""What a call on the CPU returns, and the thread that completes futures."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from .._native import Pending
from .call import Call


class Work(dist.Work):
    """Work that is finished. The others derive from it."""

    outputs: Sequence[Any] = ()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return list(self.outputs)

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()


FINISHED = Work()
"""What every blocking call returns, so that it builds nothing."""


class Completer:
    """Completes a group's futures in order, on a thread that sleeps while it waits.

    Their callbacks are Python, so they must not run on the thread that moves the data.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            return job()  # A callback that chains collectives, as PowerSGD's does, may wait for this one.
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="ringfold-futures", daemon=True)
                self._thread.start()
            self._jobs.put(job)

    def is_running(self) -> bool:
        return self._thread is not None

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds tensors.

    def close(self) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            self._jobs.put(None)
            thread.join()
            self._thread = None


class HostWork(Work):
    """A call that goes on in the background."""

    source = -1
    """The rank that a receive is from."""

    def __init__(
        self, call: Call, steps: list[Pending], outputs: Sequence[Any], completer: Completer | None
    ) -> None:
        """Work that may end out of order has no `completer`."""
        super().__init__()
        self._call, self._steps, self.outputs, self._completer = call, steps, outputs, completer
        self._future: Any = None
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, zero means no limit.
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        for step in self._steps:
            if not step.wait(None if deadline is None else max(0.0, deadline - time.monotonic())):
                raise Error(f"the wait timed out after {timeout}; the call goes on")
        if self._call.copies:
            with self._lock:
                self._call.copy_back()
                self._call.copies = []
        return True

    def is_completed(self) -> bool:
        if not all(step.done() for step in self._steps):
            return False
        try:
            return self.wait()
        except Error:
            return True

    def _source_rank(self) -> int:
        return self.source

    def get_future(self) -> Any:
        if self._future is None:
            ended = torch.futures.Future()
            # C++ takes a future's `set_exception` for a value, and DDP crashes on it. An exception that a
            # callback raises does arrive as an error.
            self._future = ended.then(lambda ended: ended.value())
            if self.is_completed():
                self._settle(ended)
            elif self._completer is not None:
                self._completer.submit(lambda: self._settle(ended))
            else:
                threading.Thread(target=self._settle, args=(ended,), daemon=True).start()
        return self._future

    def _settle(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self.result())


class Several(Work):
    """The work of the calls in a coalescing block."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__()
        self._parts = parts
        self.outputs = [tensor for part in parts for tensor in part.outputs]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Any:
        def results(every: Any) -> list[Any]:
            return [tensor for future in every.value() for tensor in future.wait()]

        return torch.futures.collect_all([part.get_future() for part in self._parts]).then(results)
