"""What PyTorch asks of a group besides collectives, and how a call gets run."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError, Error, MismatchError, RankLost, RankTimeout
from .._exit import close_at_exit
from .._native import Communicator
from .call import Call
from .gpu import Gpu, GpuWork
from .meeting import join
from .work import FINISHED, Completer, HostWork, Several, Work

# Earlier releases do not tell a group that is written in Python where a batch of transfers ends.
_BATCHES_ARE_MARKED = torch.__version__ >= "2.14"

_NOTHING = torch.empty(0, device="cpu")

_SEND, _RECV = inspect.unwrap(dist.send).__code__, inspect.unwrap(dist.recv).__code__


def _may_block() -> bool:
    """Whether the send or receive that is being made can run on this thread, which is far quicker.

    `dist.send` is `dist.isend` and a wait, so only the stack tells them apart. A call that blocks holds the
    communicator, which another thread might need in order to unblock it.
    """
    try:
        caller = sys._getframe(4).f_code  # Past `_transfer`, the group's method, and `isend` or `irecv`.
    except ValueError:
        return False
    return (caller is _SEND or caller is _RECV) and threading.active_count() == 1


class Base(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._rank, self._size, self._store = rank, size, store
        self._name = self._description = ""
        self._comm = join(store, "cpu", rank, size, timeout, None)
        self._gpu = Gpu(rank, size, lambda name, rank, size, gpu: join(store, name, rank, size, timeout, gpu))
        self._completer = Completer()
        self._coalesced: list[Work] | None = None
        self._monitored = 0
        self._owed: list[Work] = []
        """Collectives in the background whose results have yet to be copied into strided tensors."""
        close_at_exit(self)

    def _run(self, call: Call, outputs: Sequence[Any], opts: Any) -> Work:
        is_async = getattr(opts, "asyncOp", True)
        if call.device is not None:
            return self._noted(self._gpu.collective(call, outputs, is_async))
        if is_async:
            work = HostWork(call, call.run(self._comm, background=True), outputs, self._completer)
            if call.copies:
                self._owed = [*(it for it in self._owed if not it.is_completed()), work]
            return self._noted(work)
        if threading.active_count() > 1 + self._completer.is_running():
            # A call that blocks holds the communicator, which another thread might need to unblock it.
            HostWork(call, call.run(self._comm, background=True), outputs, None).wait()
        else:
            for method, arguments, keywords in call.steps:
                method(self._comm, *arguments, **keywords)
            if call.copies:
                call.copy_back()
        if self._owed:
            self._take_owed().wait()
        return FINISHED

    def _take_owed(self) -> Work:
        """Once a later collective has ended, so have these, and their results must be in place."""
        owed, self._owed = self._owed, []
        return Several(owed)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._transfer(tensors, dstRank, tag, is_send=True)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._transfer(tensors, srcRank, tag, is_send=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise ArgumentError("Ringfold cannot receive from any source; name the rank with `src`")

    def _transfer(self, tensors: list[Tensor], peer: int, tag: int, is_send: bool) -> Work:
        (tensor,) = tensors
        call = Call(tensor)
        region = call.input(tensor) if is_send else call.output(tensor)
        work: HostWork | GpuWork
        if call.device is None:
            method = self._comm.send if is_send else self._comm.receive
            short_tag = (tag ^ tag >> 16) & 0xFFFF
            if _may_block():
                method(region, peer, tag=short_tag)
                call.copy_back()
                return FINISHED
            work = HostWork(call, [method(region, peer, tag=short_tag, background=True)], tensors, None)
        else:
            work = self._gpu.queue(call, region, peer, is_send, tensors)
            if self._coalesced is None and _BATCHES_ARE_MARKED:
                self._gpu.launch()
        work.source = peer
        return self._noted(work)

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Work:
        parts, self._coalesced = self._coalesced or [], None
        self._gpu.launch()
        return Several(parts)

    def barrier(self, opts: Any = None) -> Work:
        """Like NCCL's, it also waits for the collectives on the GPU, and raises their errors."""
        self._gpu.synchronize()
        timeout = getattr(opts, "timeout", None)
        if timeout is not None and timeout.total_seconds() > 0 and not opts.asyncOp:
            self._barrier_within(timeout)
            return FINISHED
        call = Call(_NOTHING)
        call.add(Communicator.barrier)
        work = self._run(call, [], opts)
        return Several([work, self._take_owed()]) if self._owed else work

    def _barrier_within(self, timeout: timedelta) -> None:
        if not self._comm.barrier(background=True).wait(timeout.total_seconds()):
            self.abort()
            raise Error(f"the barrier timed out after {timeout}")
        self._take_owed().wait()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """A barrier that names all the ranks that do not come in time."""
        self._monitored += 1
        self._store.set(f"ringfold/monitored/{self._rank}", str(self._monitored))
        try:
            self._barrier_within(timeout)
        except Error as error:
            late = [rank for rank in range(self._size) if not self._has_come(rank)]
            if not late or isinstance(error, RankLost | MismatchError):
                raise
            names, milliseconds = ", ".join(map(str, late)), round(timeout.total_seconds() * 1000)
            message = (
                f"Rank{'s' * (len(late) > 1)} {names} failed to pass monitoredBarrier in {milliseconds} ms"
            )
            raise RankTimeout(message, late[0]) from error

    def _has_come(self, rank: int) -> bool:
        key = f"ringfold/monitored/{rank}"
        return bool(self._store.check([key])) and int(self._store.get(key)) >= self._monitored

    def set_timeout(self, timeout: timedelta) -> None:
        raise ArgumentError("a Ringfold group's timeout is fixed; make a `new_group(timeout=...)`")

    def abort(self) -> None:
        for comm in [self._comm, *self._gpu.communicators()]:
            comm.abort()

    def close(self, timeout: float | None = None) -> None:
        with contextlib.ExitStack() as closing:  # Last to first, and the rest even if one fails.
            closing.callback(self._completer.close)
            for comm in [self._comm, *reversed(self._gpu.communicators())]:
                closing.callback(comm.close, timeout)

    def shutdown(self) -> None:
        self.close()

    # In a group that is written in C++, the rest is the business of its backends.

    def getBackendName(self) -> str:
        return "ringfold"

    def _get_backend(self, device: Any) -> Any:
        """PyTorch asks it what is supported. Transfers on the CPU progress together without coalescing."""
        is_cuda = torch.device(device).type == "cuda"
        return SimpleNamespace(
            name=self.getBackendName, supports_coalescing=is_cuda, supports_splitting=False
        )

    @property
    def _device_types(self) -> list[Any]:
        # While it sets a group up, PyTorch 2.16 takes any device as a sign of a backend in C++ to hook.
        is_set_up = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_set_up else []

    def get_group_store(self) -> Any:
        return self._store

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
