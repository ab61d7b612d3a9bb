"""Registers the backend. Every `import torch` runs this, so it loads little and starts nothing."""

import functools
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._errors import ArgumentError

CAN_SUBCLASS_BACKEND = torch.__version__ >= "2.14.0a0"
"""Earlier releases let Python supply only a whole process group."""


@functools.cache
def register() -> None:
    if not dist.is_available():
        return
    dist.Backend.register_backend("ringfold", _create, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability["ringfold"] = Devices()
    if not CAN_SUBCLASS_BACKEND:
        _intercept_new_groups()
    elif os.environ.get("RINGFOLD_REPLACE", "").strip():
        # It takes Gloo's name, so `get_backend` shows no change. It must not take Gloo's `BackendType`:
        # DDP casts a backend of that type to Gloo's class, and crashes.
        devices = dist.Backend.backend_capability["gloo"]
        dist.Backend.register_backend("gloo", _replace_gloo, extended_api=True, devices=devices)


def _create(options: Any, _backend_options: Any = None, name: str = "ringfold") -> Any:
    from .group import create

    return create(options, name)


def _replace_gloo(options: Any, _backend_options: Any) -> Any:
    _announce_replacement(options.group_rank)
    return _create(options, name="gloo")


_is_announced = False


def _announce_replacement(rank: int) -> None:
    """Checks `RINGFOLD_REPLACE`. For the first group, rank 0 says that it has taken effect."""
    global _is_announced
    value = os.environ.get("RINGFOLD_REPLACE", "gloo")
    if value.strip().lower() != "gloo":
        raise ArgumentError(f'RINGFOLD_REPLACE is "{value}", but "gloo" is the only backend that it can name')
    if rank == 0 and not _is_announced:
        print("ringfold: serving this job's Gloo groups, because RINGFOLD_REPLACE=gloo", file=sys.stderr)
    _is_announced = True


class Devices:
    """The device types that the backend serves. It asks for a GPU only when a group is made."""

    def __iter__(self) -> Iterator[str]:
        yield "cpu"
        if torch.cuda.device_count() > 0:
            yield "cuda"


def _intercept_new_groups() -> None:
    """Before 2.14, PyTorch hard-codes Gloo, and drops the other half of a group that names Ringfold."""
    original = dist.distributed_c10d._new_process_group_helper
    signature = inspect.signature(original)
    is_replacing = bool(os.environ.get("RINGFOLD_REPLACE", "").strip())

    @functools.wraps(original)
    def new_group(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        asked = bound.arguments["backend"]
        names = set(map(str, dist.BackendConfig(asked).get_device_backend_map().values()))
        if is_replacing and "gloo" in names:
            _announce_replacement(bound.arguments["group_rank"])
            names = names - {"gloo"} | {"ringfold"}
            bound.arguments["backend"] = dist.Backend("ringfold")
        if "ringfold" in names and len(names) > 1:
            raise ArgumentError(
                f'"{asked}" needs PyTorch 2.14: in {torch.__version__} Ringfold can serve only a whole group'
            )
        return original(*bound.args, **bound.kwargs)

    dist.distributed_c10d._new_process_group_helper = new_group
