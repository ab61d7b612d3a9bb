"""Finds the memory of arrays that lack the buffer protocol, and makes new arrays."""

import contextlib
import math
from typing import Any

from ._errors import ArgumentError
from ._native import Region

_DLPACK_GPUS = (2, 13)
_LEGACY_STREAM = 1
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def locate(array: Any, stream: Any) -> Region:
    """The memory of `array`, ready for use on `stream`, or on a stream of its own if that is `None`."""
    handle = None if stream is None else _handle(stream)
    if hasattr(array, "__array_interface__"):
        # NumPy exports dates, and types from other packages such as bfloat16, in no other way.
        return _described(array, array.__array_interface__, on_gpu=False, stream=None)
    try:
        interface = None
        with contextlib.suppress(KeyError):  # PyTorch has no type string for float8, but DLPack has a code.
            interface = getattr(array, "__cuda_array_interface__", None)
        # DLPack can make any stream wait for the array. The interface can only name one, from version 3.
        names_stream = interface is not None and interface["version"] >= 3 and handle is None
        if hasattr(array, "__dlpack__") and not names_stream:
            return _exported(array, handle)
    except ArgumentError:
        raise
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"the {type(array).__name__} does not share its memory: {error}") from error
    if interface is None:
        raise ArgumentError(
            f"a {type(array).__name__} is not an array: it has none of the buffer protocol, DLPack and the "
            "CUDA array interface. Other objects have methods of their own, such as `broadcast_object`"
        )
    own = interface.get("stream")
    if own is not None and handle is not None and own != handle:
        raise ArgumentError(f"the array is in use on CUDA stream {own:#x}, but `stream` is {handle:#x}")
    return _described(array, interface, on_gpu=True, stream=own or handle)


def new_whole(part: Any, size: int, counts: list[int] | None) -> Any:
    """A new array like `part`, with room for the parts of all `size` ranks."""
    if not hasattr(part, "shape") or isinstance(part, memoryview):
        raise ArgumentError(f"a {type(part).__name__} is not an array that Ringfold can make; pass `out`")
    return new_array(part, (size, *part.shape) if counts is None else (sum(counts),))


def new_array(like: Any, shape: tuple[int, ...]) -> Any:
    if hasattr(like, "new_empty"):
        return like.new_empty(shape)
    import numpy  # It hands the arrays of CuPy and others to their own libraries.

    return numpy.empty_like(like, shape=shape, order="C")


def _handle(stream: Any) -> int:
    """The `CUstream` of a number, or of a stream of PyTorch, CuPy, Numba or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise ArgumentError(f"{stream!r} is neither a CUDA stream nor the handle of one")
    return handle or _LEGACY_STREAM


def _exported(array: Any, handle: int | None) -> Region:
    stream = (handle or _LEGACY_STREAM) if array.__dlpack_device__()[0] in _DLPACK_GPUS else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
    except TypeError:  # DLPack before version 1 has only `stream`.
        capsule = array.__dlpack__(stream=stream)
    # PyTorch exports the bytes of a lazily negated tensor as they are.
    if hasattr(array, "is_neg") and array.is_neg():
        raise ArgumentError("the tensor is a negated view; pass its `resolve_neg()`")
    return Region.from_dlpack(capsule, stream)


def _described(array: Any, interface: dict[str, Any], *, on_gpu: bool, stream: int | None) -> Region:
    """Reads NumPy's array interface, or CUDA's, which has the same keys."""
    shape, typestr, data = interface["shape"], interface["typestr"], interface.get("data")
    if not isinstance(data, tuple) or interface.get("mask") is not None:
        raise ArgumentError("the array is masked, or does not give its address")
    order = typestr[0]
    kind = typestr[1]
    dtype = getattr(array, "dtype", None)
    if kind == "O" or getattr(dtype, "hasobject", False):
        raise ArgumentError("the array holds Python objects; use a method such as `broadcast_object`")
    size = getattr(dtype, "itemsize", None) or int(typestr[2:].partition("[")[0])
    name = str(dtype or typestr)
    if order != ">" and not name.startswith(("bfloat16", "float8")):
        if kind in _KINDS:
            name = f"{_KINDS[kind]}{8 * size}"
        elif kind == "b":
            name = "bool"
    strides = interface.get("strides") or [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = list(zip(shape, strides, strict=True))
    return Region(array, data[0], axes, name, size, on_gpu=on_gpu, read_only=data[1], stream=stream)
