"""What a call on the CPU returns, and the thread that completes futures."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .._errors import Error
from .._native import Pending, Untraced
from .staging import Staging


class Work(c10d.Work):
    """Work that has finished. The other kinds derive from it."""

    outputs: Sequence[Any] = ()
    number = 0
    """The call's place among those of its group, from 1."""
    peer = -1
    """The other rank of a send or a receive."""
    needs_typed_future = False
    """Whether the caller may be DDP's built-in fp16 hook. See `typed_future`."""
    _wrapper: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (wrapper := self._wrapper) is not None:
            self._wrapper = None
            wrapper.synchronize()  # This takes it out of the registry.
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return list(self.outputs)

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future

    def get_future_result(self) -> Any:
        def outcome(_: Any) -> int:
            return int(c10d.WorkResult.SUCCESS if self.is_success() else c10d.WorkResult.COMM_ERROR)

        return self.get_future().then(outcome)

    def registered_as(self, wrapper: Any) -> None:
        """Takes PyTorch's wrapper of this work, which is in a registry until it has been waited for."""
        self._wrapper = wrapper
        if self is FINISHED:
            self.wait()

    def _get_sequence_number(self) -> int:
        return self.number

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

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.peer

    def source_rank(self) -> int:
        return self._source_rank()


FINISHED = Work()
"""What every blocking call returns, so that it builds nothing."""


class Completer:
    """Completes a group's futures in order, on a thread that sleeps while it waits.

    Their callbacks may be Python, so they must not run on the thread that moves the data.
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

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds tensors.

    def stop(self) -> None:
        """Lets the thread end once it has done the jobs that it has."""
        self._jobs.put(None)

    def close(self) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            self.stop()
            thread.join()
            self._thread = None


class HostWork(Work):
    """A call that goes on in the background. The native backend makes it, and sets its attributes."""

    pending: Pending
    completer: Completer
    staging: Staging | None = None
    _future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, a timeout of zero means none.
        if not self.pending.wait(timeout.total_seconds() if timeout else None):
            raise Error(f"the wait timed out after {timeout}; the call goes on")
        if self.staging is not None:
            Untraced(self.staging.copy_back)()
        return super().wait()

    def is_completed(self) -> bool:
        if not self.pending.done():
            return False
        try:
            return self.wait()
        except Error:
            return True

    def get_future(self) -> Any:
        if self._future is None:
            self._future = Untraced(self._new_future)()
        return self._future

    def _new_future(self) -> Any:
        ended = torch.futures.Future()
        # C++ takes a future's `set_exception` for a value, and DDP crashes on it. An exception that a
        # callback raises does arrive as an error.
        future = ended.then(torch.futures.Future.value)
        if self.is_completed():
            self._complete(ended)
        else:
            self._later(functools.partial(self._complete, ended))
        return typed_future(future, self.result()) if self.needs_typed_future else future

    def _later(self, job: Callable[[], None]) -> None:
        self.completer.submit(job)

    def _complete(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self.result())


class TransferWork(HostWork):
    """A send or a receive on the CPU."""

    def _source_rank(self) -> int:
        status = self.pending.result()
        return -1 if status is None else int(status.source)

    def _later(self, job: Callable[[], None]) -> None:
        # It may end after later calls, so it must not hold their futures up.
        threading.Thread(target=job, daemon=True).start()


class Several(Work):
    """The work of the calls in a coalescing block."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__()
        self._parts = parts
        self.outputs = [tensor for part in parts for tensor in part.outputs]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts) and super().wait()

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Any:
        def results(every: Any) -> list[Any]:
            return [tensor for future in every.value() for tensor in future.wait()]

        return torch.futures.collect_all([part.get_future() for part in self._parts]).then(results)


def typed_future(future: Any, tensors: list[Any]) -> Any:
    """A future of `tensors` that ends with `future`, and whose value C++ sees as a list of tensors.

    DDP's built-in fp16 hook insists on that type. Every future that Python makes holds a Python object
    instead, and only TorchScript can make another.
    """
    return _script().find_function("typed")(future, tensors)


@functools.cache
def _script() -> Any:
    source = """
def after(future: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    wait(future)
    return tensors

def typed(future: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return fork(after, future, tensors)
"""
    unit = torch._C.CompilationUnit()
    unit.define(source, {"fork": torch.jit.fork, "wait": torch.jit.wait}.get)
    return unit
