"""All-reduce and its family over shared memory, TCP and CUDA.

`Communicator` takes NumPy arrays, and anything with the buffer protocol, DLPack or the CUDA array
interface. With PyTorch installed, `torch.distributed.init_process_group("ringfold")` works too.
"""

from ._errors import (
    Aborted,
    ArgumentError,
    Cancelled,
    Error,
    MismatchError,
    RankLost,
    RankTimeout,
    Unreceived,
)
from ._native import Communicator, Pending, __version__, unique_id, wait_any
from ._objects import Status

__all__ = [
    "Aborted",
    "ArgumentError",
    "Cancelled",
    "Communicator",
    "Error",
    "MismatchError",
    "Pending",
    "RankLost",
    "RankTimeout",
    "Status",
    "Unreceived",
    "__version__",
    "register_torch_backend",
    "unique_id",
    "wait_any",
]


def register_torch_backend() -> None:
    """Makes "ringfold" a backend of `torch.distributed`. Importing PyTorch calls it."""
    from ._torch.register import register

    register()
