"""All-reduce and its family over shared memory, TCP and CUDA.

`Communicator` takes NumPy arrays, and anything with the buffer protocol, DLPack or the CUDA array
interface. With PyTorch installed, `torch.distributed.init_process_group("ringfold")` works too.
"""

from typing import Any

from ._errors import Aborted, ArgumentError, Error, MismatchError, RankLost, RankTimeout
from ._native import Communicator, Pending, __version__, unique_id

__all__ = [
    "Aborted",
    "ArgumentError",
    "Communicator",
    "Error",
    "MismatchError",
    "Pending",
    "RankLost",
    "RankTimeout",
    "__version__",
    "register_torch_backend",
    "unique_id",
]


def register_torch_backend() -> None:
    """Makes "ringfold" a backend of `torch.distributed`. Importing PyTorch calls it."""
    import torch.distributed as dist

    def make_group(*arguments: Any) -> Any:
        from ._torch.group import ProcessGroup

        return ProcessGroup(*arguments)

    if dist.is_available() and not hasattr(dist.Backend, "RINGFOLD"):
        dist.Backend.register_backend("ringfold", make_group, devices=["cpu", "cuda"])
