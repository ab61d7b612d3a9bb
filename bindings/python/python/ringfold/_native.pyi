from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, Self, TypeAlias, TypeVar, final, overload

from ._objects import Status

# Anything with the buffer protocol, DLPack or the CUDA array interface. NumPy declares the first only
# from Python 3.12, so no narrower type admits them all.
_Array: TypeAlias = object
_Counts: TypeAlias = Sequence[int] | None
_Transfers: TypeAlias = Sequence[tuple[_Array, int]]
_Combine: TypeAlias = str | Callable[[Any, Any], Any]
_T = TypeVar("_T")

__version__: str

def unique_id(*, local: bool = False) -> bytes: ...
def wait_any(calls: Sequence[Pending], timeout: float | None = None) -> int | None: ...
def command(arguments: Sequence[str], myself: Sequence[str]) -> int: ...

@final
class Pending:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def result(self) -> Any: ...
    def cancel(self) -> None: ...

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
    timeout: float
    @overload
    def all_reduce(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> Any: ...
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
    ) -> Any: ...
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
    ) -> Any: ...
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
        out: _Array | None = None,
        *,
        counts: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> Any: ...
    @overload
    def all_gather(
        self, array: _Array, out: _Array | None = None, *, counts: _Counts = None, background: Literal[True]
    ) -> Pending: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        root: int = 0,
        counts: _Counts = None,
        stream: object = None,
        background: Literal[False] = False,
    ) -> Any: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Array | None = None,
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
    def scan(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> Any: ...
    @overload
    def scan(
        self, array: _Array, out: _Array | None = None, *, op: str = "sum", background: Literal[True]
    ) -> Pending: ...
    @overload
    def exclusive_scan(
        self,
        array: _Array,
        out: _Array | None = None,
        *,
        op: str = "sum",
        stream: object = None,
        background: Literal[False] = False,
    ) -> Any: ...
    @overload
    def exclusive_scan(
        self, array: _Array, out: _Array | None = None, *, op: str = "sum", background: Literal[True]
    ) -> Pending: ...
    @overload
    def barrier(self, *, background: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, background: Literal[True]) -> Pending: ...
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
    def receive_message(
        self,
        room: _Array,
        source: int | None = None,
        *,
        tag: int | None = None,
        background: Literal[False] = False,
    ) -> Status: ...
    @overload
    def receive_message(
        self, room: _Array, source: int | None = None, *, tag: int | None = None, background: Literal[True]
    ) -> Pending: ...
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
    def all_to_all_resizing(
        self, array: _Array, sent: Sequence[int], *, stream: object = None
    ) -> tuple[Any, list[int]]: ...
    def scatter_object(self, values: Sequence[_T] | None = None, *, root: int = 0) -> _T: ...
    def all_to_all_object(self, values: Sequence[_T]) -> list[_T]: ...
    def probe(
        self, source: int | None = None, *, tag: int | None = None, timeout: float | None = None
    ) -> Status | None: ...
    def send_object(self, value: object, to: int, *, tag: int = 0) -> None: ...
    def receive_object(self, source: int | None = None, *, tag: int | None = None) -> tuple[Any, Status]: ...
    def broadcast_object(self, value: object = None, *, root: int = 0) -> Any: ...
    def all_gather_object(self, value: _T) -> list[_T]: ...
    def gather_object(self, value: _T, *, root: int = 0) -> list[_T] | None: ...
    def all_reduce_object(self, value: object, *, op: _Combine = "sum") -> Any: ...
    def reduce_object(self, value: object, *, root: int = 0, op: _Combine = "sum") -> Any: ...
    @overload
    def split(self, colour: int | None, key: int = 0) -> Communicator | None: ...
    @overload
    def split(self, *, color: int | None, key: int = 0) -> Communicator | None: ...
    def subgroup(self, ranks: Sequence[int]) -> Communicator: ...
    def shrink(self, exclude: Sequence[int] = ()) -> tuple[Communicator, list[int]]: ...
    def grow(self, size: int | None = None) -> Communicator: ...
    @staticmethod
    def join_running(
        meeting: bytes | str,
        rank: int | None = None,
        *,
        device: int | None = None,
        timeout: float | None = None,
    ) -> Communicator: ...
    def newcomers(self) -> int: ...
    def agree_on_step(self, completed: int) -> int: ...
    def synchronize(self) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def close(self, timeout: float | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, _value: object, _traceback: object, /) -> None: ...

# The rest serves the package's own modules.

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

def named_subgroup(
    parent: Communicator, ranks: Sequence[int], name: str, settings: object, limit: timedelta | None
) -> Communicator: ...

@final
class IdIssuer:
    def __new__(cls, is_local: bool, settings: object) -> Self: ...
    def answer(self, rank: int, request: bytes) -> bytes: ...
    def join(self, size: int) -> Communicator: ...

@final
class IdRequest:
    def __new__(cls, rank: int, settings: object) -> Self: ...
    @property
    def public(self) -> bytes: ...
    def join(self, answer: bytes, size: int) -> Communicator: ...

@final
class BackendCalls:
    def __new__(
        cls,
        comm: Communicator,
        gpu: object,
        new_work: Callable[[], object],
        new_transfer: Callable[[], object],
        finished: object,
        sum_sparse: Callable[..., object],
    ) -> Self: ...
    def count(self) -> int: ...
    def returning(self, work: _T) -> _T: ...
    def start_batch(self) -> None: ...
    def end_batch(self) -> list[Any]: ...
    # The collectives, sends and receives, as PyTorch calls them.
    def __getattr__(self, name: str) -> Callable[..., Any]: ...

@final
class GpuCalls:
    @property
    def timeout(self) -> timedelta | None: ...
    def enqueue(self, comm: Communicator, handle: int) -> None: ...

@final
class BackendMethod:
    def __new__(cls, full: Callable[..., Any], last: type, convert: Callable[..., Any]) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

@final
class GroupMethod:
    def __new__(cls, original: Callable[..., Any]) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

@final
class Untraced:
    def __new__(cls, function: Callable[..., Any]) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
