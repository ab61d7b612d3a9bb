"""Process groups that a program makes itself, outside `torch.distributed.init_process_group`."""

from datetime import timedelta

import torch.distributed as dist

from ._torch.group import create_unregistered

__all__ = ["process_group"]


def process_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta = timedelta(minutes=30)
) -> dist.ProcessGroup:
    """Joins the `size` ranks that call this with the same store, and returns their group.

    It needs no default group. End it with `shutdown()` or `abort()`; the store may then serve another.
    """
    return create_unregistered(store, rank, size, timeout)
