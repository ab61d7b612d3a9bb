"""All-reduce and its family over shared memory, TCP and CUDA.

`Communicator` takes NumPy arrays, and anything with the buffer protocol, DLPack or the CUDA array
interface. With PyTorch installed, `torch.distributed.init_process_group("ringfold")` works too.
"""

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
    from ._torch.register import register

    register()
