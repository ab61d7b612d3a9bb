"""Process groups: what PyTorch's own need mended, and a whole one for releases before 2.14."""

import functools
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .._native import GroupMethod, Untraced
from . import register
from .backend import CALLS, Backend, Member, NotAMember
from .rendezvous import join
from .work import Work

_EARLIER_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
}


def create(options: Any, name: str) -> Any:
    """Makes what `init_process_group` and `new_group` ask a backend for."""
    mend_process_groups()
    ranks = list(options.global_ranks_in_group)
    if ranks and (world := _world_member()):
        member = world.subgroup(options.store, options.group_id, ranks, options.timeout)
    else:
        comm = join(options.store, options.group_rank, options.group_size, options.timeout)
        member = Member(options.store, comm)
    if not register.CAN_SUBCLASS_BACKEND:
        return WholeGroup(member)
    backend = Backend(member, name)
    backend.options.global_ranks_in_group = options.global_ranks_in_group
    backend.options.group_name = options.group_id
    backend.keep_until_shutdown()
    return backend


def create_unregistered(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A process group that `torch.distributed` does not know of."""
    mend_process_groups()
    member = Member(store, join(store, rank, size, timeout))
    if not register.CAN_SUBCLASS_BACKEND:
        return WholeGroup(member)
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(c10d.ProcessGroup.BackendType.CUSTOM)
    backend = Backend(member)
    for device in register.Devices():
        group._register_backend(torch.device(device), c10d.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def _world_member() -> Member | None:
    """This rank's part in the default group, if Ringfold serves that."""
    world = torch.distributed.group.WORLD
    if world is None or isinstance(world, WholeGroup):
        return None if world is None else world.member
    backends = (_backend_of(world, device) for device in world._device_types)
    return next((it.member for it in backends if isinstance(it, Backend)), None)


@functools.cache
def mend_process_groups() -> None:
    """Fills the gaps in PyTorch's support of Python backends. Other backends' groups behave as before."""
    group = c10d.ProcessGroup
    if register.CAN_SUBCLASS_BACKEND:
        group.split_group = _split_group(group.split_group)
        group.gather_single = _gather_single(group.gather_single)
        group.gather_into_tensor = _gather_single(group.gather_into_tensor)
    for name in [*CALLS, *_EARLIER_NAMES, "_end_coalescing"]:
        if original := getattr(group, name, None):
            setattr(group, name, functools.update_wrapper(GroupMethod(original), original))


def _backend_of(group: Any, device: Any) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps it.


def _split_group(original: Any) -> Any:
    """Gives `None` to the ranks that a split leaves out, which a Python backend cannot do itself."""

    @functools.wraps(original)
    def split_group(self: Any, *arguments: Any, **keywords: Any) -> Any:
        group = original(self, *arguments, **keywords)
        devices = [] if group is None else group._device_types
        return None if any(isinstance(_backend_of(group, it), NotAMember) for it in devices) else group

    return split_group


def _gather_single(original: Any) -> Any:
    """Calls the backend directly: it is the one collective that PyTorch 2.14 passes to no Python backend."""

    @functools.wraps(original)
    def gather_single(self: Any, output: Any, input: Any, opts: Any = None) -> Any:
        opts = opts or c10d.GatherOptions()
        is_served = torch.device(input.device.type) in self._device_types
        if is_served and isinstance(backend := _backend_of(self, input.device), Backend):
            return backend.gather_single(output, input, opts)
        return original(self, output, input, opts)

    return Untraced(gather_single)


class WholeGroup(c10d.ProcessGroup):
    """Ringfold as a whole process group, for releases that cannot have a Python backend inside their own.

    It makes the same calls as `Backend`, but PyTorch's dispatcher does not see them.
    """

    def __init__(self, member: Member) -> None:
        super().__init__(member.comm.rank, member.comm.size)
        self.member = member
        self._name = ""
        self._description = ""

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if keywords.keys() == {"opts"}:
            arguments = *arguments, keywords.pop("opts")
        is_transfer = name in ("send", "recv", "recv_anysource")
        if not keywords and arguments and (is_transfer or hasattr(arguments[-1], "asyncOp")):
            return getattr(self.member.calls, _EARLIER_NAMES.get(name, name))(*arguments)
        # PyTorch turns the other forms into this one, and calls again.
        return getattr(c10d.ProcessGroup, name)(self, *arguments, **keywords)

    def _start_coalescing(self, device: Any) -> None:
        self.member.start_coalescing()

    def _end_coalescing(self, device: Any) -> Work:
        return self.member.end_coalescing()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.member.monitored_barrier(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.set_timeout(timeout)

    def abort(self) -> None:
        self.member.abort()

    def shutdown(self) -> None:
        self.member.close()

    # PyTorch's own group leaves the rest to its backends.

    def getBackendName(self) -> str:
        return "ringfold"

    def _get_backend(self, device: Any) -> Any:
        """PyTorch asks it what is supported."""
        is_cuda = torch.device(device).type == "cuda"
        return SimpleNamespace(
            name=self.getBackendName, supports_coalescing=is_cuda, supports_splitting=False
        )

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(it) for it in register.Devices()]

    def get_group_store(self) -> Any:
        return self.member.store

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


def _whole_group_method(name: str) -> Any:
    method = Untraced(lambda self, *arguments, **keywords: self._call(name, *arguments, **keywords))
    return property(lambda self: functools.partial(method, self))


for _name in [*CALLS, *_EARLIER_NAMES]:
    setattr(WholeGroup, _name, _whole_group_method(_name))
