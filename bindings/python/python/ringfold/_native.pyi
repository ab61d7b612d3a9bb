from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, TypeVar, final, overload

# Anything with the buffer protocol, DLPack or the CUDA array interface. NumPy declares the first only
# from Python 3.12, so no narrower type admits them all.
_Array: TypeAlias = object
_Work = TypeVar("_Work")
_Counts: TypeAlias = Sequence[int] | None
_Transfers: TypeAlias = Sequence[tuple[_Array, int]]

__version__: str

def unique_id(*, local: bool = False) -> bytes: ...
def command(arguments: Sequence[str], myself: Sequence[str]) -> int: ...

@final
class Region:
    def __new__(
        cls,
        owner: object,
        address: int,
        axes: Sequence[tuple[int, int]],
        dtype: str,
        itemsize: int,
        *,
        on_gpu: bool,
        read_only: bool = False,
        stream: int | None = None,
    ) -> Self: ...
    @staticmethod
    def from_dlpack(capsule: object, stream: int | None) -> Region: ...

@final
class Pending:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...

@final
class Communicator:
    def __new__(
        cls,
        meeting: bytes | str | None = None,
        rank: int | None = None,
        size: int | None = None,
        *,
        device: int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> int | None: ...
    @overload
    def all_reduce(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_reduce(
        self, array: _Array, out: _Array | None = None, *, op: str = "sum", background: Literal[True]
    ) -> Pending: ...
    @overload
    def all_reduce_list(
        self,
        arrays: Iterable[_Array],
        *,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_reduce_list(
        self, arrays: Iterable[_Array], *, op: str = "sum", background: Literal[True]
    ) -> Pending: ...
    @overload
    def reduce(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        root: int = 0,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def reduce(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        root: int = 0,
        op: str = "sum",
        background: Literal[True],
    ) -> Pending: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        root: int = 0,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, out: _Array | None = None, *, root: int = 0, background: Literal[True]
    ) -> Pending: ...
    @overload
    def reduce_scatter(
        self,
        array: _Array,
        out: _Array,
        *,
        counts: _Counts = None,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        array: _Array,
        out: _Array,
        *,
        counts: _Counts = None,
        op: str = "sum",
        background: Literal[True],
    ) -> Pending: ...
    @overload
    def all_gather(
        self,
        array: _Array,
        out: _Array,
        *,
        counts: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_gather(
        self, array: _Array, out: _Array, *, counts: _Counts = None, background: Literal[True]
    ) -> Pending: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Array | None,
        *,
        root: int = 0,
        counts: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Array | None,
        *,
        root: int = 0,
        counts: _Counts = None,
        background: Literal[True],
    ) -> Pending: ...
    @overload
    def scatter(
        self,
        array: _Array | None,
        out: _Array,
        *,
        root: int = 0,
        counts: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def scatter(
        self,
        array: _Array | None,
        out: _Array,
        *,
        root: int = 0,
        counts: _Counts = None,
        background: Literal[True],
    ) -> Pending: ...
    @overload
    def all_to_all(
        self,
        array: _Array,
        out: _Array,
        *,
        sent: _Counts = None,
        received: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_to_all(
        self,
        array: _Array,
        out: _Array,
        *,
        sent: _Counts = None,
        received: _Counts = None,
        background: Literal[True],
    ) -> Pending: ...
    @overload
    def send(
        self,
        array: _Array,
        to: int,
        *,
        tag: int = 0,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def send(self, array: _Array, to: int, *, tag: int = 0, background: Literal[True]) -> Pending: ...
    @overload
    def receive(
        self,
        out: _Array,
        source: int,
        *,
        tag: int = 0,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def receive(self, out: _Array, source: int, *, tag: int = 0, background: Literal[True]) -> Pending: ...
    @overload
    def exchange(
        self,
        sends: _Transfers,
        receives: _Transfers,
        *,
        stream: object = None,
        background: Literal[False] = False,
    ) -> None: ...
    @overload
    def exchange(self, sends: _Transfers, receives: _Transfers, *, background: Literal[True]) -> Pending: ...
    @overload
    def barrier(self, *, background: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, background: Literal[True]) -> Pending: ...
    def split(self, colour: int | None, key: int = 0) -> Communicator | None: ...
    def subgroup(self, ranks: Sequence[int]) -> Communicator: ...
    def shrink(self, exclude: Sequence[int] = ()) -> tuple[Communicator, list[int]]: ...
    def synchronize(self) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def close(self, timeout: float | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, _value: object, _traceback: object, /) -> None: ...

# The rest serves `ringfold._torch`.

def group_id(local: bool, settings: object) -> bytes: ...
def join_group(id: bytes, rank: int, size: int, settings: object) -> Communicator: ...

@final
class BackendCalls:
    def __new__(
        cls,
        comm: Communicator,
        messages: Communicator,
        gpu: object,
        new_work: Callable[[], object],
        finished: object,
        sum_sparse: Callable[..., object],
    ) -> Self: ...
    def count(self) -> int: ...
    def returning(self, work: _Work) -> _Work: ...
    def start_batch(self) -> None: ...
    def end_batch(self) -> list[Any]: ...
    # The collectives, sends and receives, as PyTorch calls them.
    def __getattr__(self, name: str) -> Callable[..., Any]: ...

@final
class GpuCalls:
    def enqueue(self, comm: Communicator, handle: int) -> None: ...

@final
class GroupMethod:
    def __new__(cls, original: Callable[..., Any]) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

@final
class Untraced:
    def __new__(cls, function: Callable[..., Any]) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
