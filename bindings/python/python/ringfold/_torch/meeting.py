"""Makes communicators, with PyTorch's store to carry their ids."""

import os
from datetime import timedelta
from typing import Any

from .._native import Communicator, unique_id


def join(store: Any, name: str, rank: int, size: int, timeout: timedelta, device: int | None) -> Communicator:
    """Joins the `size` ranks that call this with the same `name`."""
    key = f"ringfold/{name}"
    if rank == 0:
        # If the launcher says that the job is on one host, nothing need listen beyond it.
        is_local = size == 1 or os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        secret = unique_id(local=is_local)
        store.set(key, secret)
    else:
        store.wait([key], timeout)
        secret = bytes(store.get(key))
    try:
        comm = Communicator(secret, rank, size, device=device, timeout=timeout.total_seconds())
    finally:
        # The store outlives the group, and a later one may have the same name.
        if rank == 0:
            store.delete_key(key)
    comm.barrier()
    return comm
