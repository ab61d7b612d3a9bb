"""The `c10d` backend: what PyTorch asks of it besides collectives, which are in Rust."""

import contextlib
import functools
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .._errors import Error, MismatchError, RankLost, RankTimeout, Unreceived
from .._exit import close_at_exit
from .._native import BackendCalls, BackendMethod, Communicator, GroupMethod
from . import register
from .gpu import Gpu
from .reductions import sum_sparse
from .rendezvous import Subgroups, join, timeout_of_at_least
from .transfers import Family, Membership
from .work import FINISHED, Completer, HostWork, Several, TransferWork, Work

CALLS: dict[str, type] = {
    "allreduce": c10d.AllreduceOptions,
    "allreduce_coalesced": c10d.AllreduceCoalescedOptions,
    "reduce": c10d.ReduceOptions,
    "broadcast": c10d.BroadcastOptions,
    "barrier": c10d.BarrierOptions,
    "allgather": c10d.AllgatherOptions,
    "allgather_coalesced": c10d.AllgatherOptions,
    "all_gather_single": c10d.AllgatherOptions,
    "all_gather_single_coalesced": c10d.AllgatherOptions,
    "reduce_scatter": c10d.ReduceScatterOptions,
    "reduce_scatter_single": c10d.ReduceScatterOptions,
    "reduce_scatter_single_coalesced": c10d.ReduceScatterOptions,
    "gather": c10d.GatherOptions,
    "gather_single": c10d.GatherOptions,
    "scatter": c10d.ScatterOptions,
    "alltoall": c10d.AllToAllOptions,
    "all_to_all_single": c10d.AllToAllOptions,
    "send": int,
    "recv": int,
    "recv_anysource": int,
}
"""The methods that `BackendCalls` has in Rust, each with the type of its last argument."""


class Member:
    """One rank's part in a process group. It does not depend on which class PyTorch has us derive from."""

    def __init__(self, store: Any, comm: Communicator, membership: Membership | None = None) -> None:
        self.store = store
        self.comm = comm
        self._membership = membership or Membership(Family(), range(comm.size))
        self._subgroups = Subgroups(comm)
        self._gpu = Gpu(comm.rank, self._membership, self._subgroups.on_gpu, register.CAN_SUBCLASS_BACKEND)
        self._completer = Completer()
        new_work = type("Work", (HostWork,), {"completer": self._completer})
        sparse = functools.partial(sum_sparse, comm.size)
        self.calls = BackendCalls(self.comm, self._gpu, new_work, TransferWork, FINISHED, sparse)
        self._monitored_barriers = 0
        weakref.finalize(self, self._completer.stop)
        close_at_exit(self)

    def subgroup(self, store: Any, name: str, ranks: list[int], timeout: timedelta) -> "Member":
        return Member(store, self._subgroups.form(name, ranks, timeout), self._membership.of_subgroup(ranks))

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.comm.timeout)

    def start_coalescing(self) -> None:
        self._gpu.is_in_batch = True
        self.calls.start_batch()

    def end_coalescing(self) -> Work:
        self._gpu.is_in_batch = False
        parts = self.calls.end_batch()
        self._gpu.launch()
        return self.calls.returning(Several(parts))

    def monitored_barrier(self, timeout: timedelta) -> None:
        """A barrier that names all the ranks that do not come in time."""
        self._monitored_barriers += 1
        self.store.set(f"ringfold/monitored/{self.comm.rank}", str(self._monitored_barriers))
        try:
            with timeout_of_at_least(self.comm, timeout):
                if not self.comm.barrier(background=True).wait(timeout.total_seconds()):
                    self.abort()
                    raise Error(f"the barrier timed out after {timeout}")
        except Error as error:
            late = [rank for rank in range(self.comm.size) if not self._has_come(rank)]
            if not late or isinstance(error, RankLost | MismatchError):
                raise
            ranks = f"Rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
            milliseconds = round(timeout.total_seconds() * 1000)
            raise RankTimeout(
                f"{ranks} failed to pass monitoredBarrier in {milliseconds} ms", late[0]
            ) from error

    def _has_come(self, rank: int) -> bool:
        key = f"ringfold/monitored/{rank}"
        return bool(self.store.check([key])) and int(self.store.get(key)) >= self._monitored_barriers

    def set_timeout(self, timeout: timedelta) -> None:
        for comm in self._communicators():
            comm.timeout = timeout.total_seconds()

    def _communicators(self) -> list[Communicator]:
        return [self.comm, *self._gpu.communicators()]

    def error_type(self) -> Any:
        try:
            for comm in self._communicators():
                comm.check()
        except RankTimeout:
            return c10d.ErrorType.TIMEOUT
        except Error:
            return c10d.ErrorType.COMM_ERROR
        return c10d.ErrorType.SUCCESS

    def abort(self) -> None:
        for comm in self._communicators():
            comm.abort()

    def close(self, timeout: float | None = None) -> None:
        with contextlib.ExitStack() as closing:  # It closes the last first, and the rest even if one fails.
            closing.callback(self._completer.close)
            for comm in self._communicators():
                closing.callback(_close, comm, timeout)
            closing.callback(self._gpu.close)


def _close(comm: Communicator, timeout: float | None) -> None:
    try:
        comm.close(timeout)
    except Unreceived as error:  # A program that does this ends well on Gloo, so it must not fail here.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _convert(backend: "weakref.ref[Backend]", call: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Makes a call through PyTorch's own method, which knows all its forms."""
    return GroupMethod(getattr(c10d.Backend, call))(backend(), *arguments, **keywords)


class Backend(c10d.Backend):
    """Ringfold as a backend of a `ProcessGroup`, from PyTorch 2.14."""

    supports_splitting = True

    def __init__(self, member: Member, name: str = "ringfold") -> None:
        super().__init__(member.comm.rank, member.comm.size)
        self._name = name
        self._options = c10d.Backend.Options(name, member.timeout)
        self.member = member
        for call, last in CALLS.items():
            convert = functools.partial(_convert, weakref.ref(self), call)
            setattr(self, call, BackendMethod(getattr(self.member.calls, call), last, convert))

    def keep_until_shutdown(self) -> None:
        """The wrapper of `TORCH_DISTRIBUTED_DEBUG=DETAIL` holds only the C++ half of this object."""
        _kept.add(self)

    def getBackendName(self) -> str:
        return self._name

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """Only CUDA transfers need their batch marked. Without marks, a batch has a `Work` for each, as on Gloo."""
        return bool(torch.cuda.is_initialized())

    def start_coalescing(self) -> None:
        self.member.start_coalescing()

    def end_coalescing(self) -> Work:
        return self.member.end_coalescing()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = getattr(opts, "timeout", opts)
        self.member.monitored_barrier(timeout if timeout >= timedelta(0) else self.member.timeout)

    def split(self, store: Any, ranks: list[int], opts: Any) -> Any:
        if self.rank() not in ranks:
            return NotAMember(0, 1)
        return Backend(self.member.subgroup(store, opts.group_name, ranks, opts._timeout), self._name)

    def merge(self, store: Any, opts: Any, rank: int, size: int) -> Any:
        return Backend(Member(store, join(store, rank, size, opts._timeout)), self._name)

    def eager_connect_single_device(self, device: Any) -> None:
        """The first collective on CUDA tensors connects the GPUs."""

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.set_timeout(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def get_error(self) -> Any:
        return self.member.error_type()

    def _set_sequence_number_for_group(self) -> None:
        """The ranks count their calls from zero, so they have nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self.member.calls.count()

    def _wait_for_pending_works(self) -> None:
        """It serves hooks on completion, which this backend does not run."""

    def abort(self) -> None:
        self.member.abort()

    def shutdown(self) -> None:
        _kept.discard(self)
        self.member.close()


_kept: set[Backend] = set()


class NotAMember(c10d.Backend):
    """What `split` gives a rank that is left out. PyTorch 2.14 would crash on `None`."""
