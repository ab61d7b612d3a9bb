"""Numbers and other objects, which Python itself reduces, and the status of a message."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ._errors import ArgumentError

Combine = Callable[[Any, Any], Any]

# As with arrays, a number beats NaN.
_OPERATORS: dict[str, Combine] = {
    "sum": operator.add,
    "mean": operator.add,
    "product": operator.mul,
    "min": lambda left, right: right if left != left or right < left else left,
    "max": lambda left, right: right if left != left or right > left else left,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class Status(NamedTuple):
    """What a receive or a probe found out about its message."""

    source: int
    tag: int
    length: int
    """In elements."""


def is_number(value: object) -> bool:
    """Whether it is a number of Python or NumPy, or the `None` that stands for one in a broadcast."""
    is_numpy_scalar = type(value).__module__ in ("numpy", "ml_dtypes")
    return value is None or is_numpy_scalar or isinstance(value, numbers.Number)


def reducer(op: str | Combine | None) -> Callable[[Sequence[Any]], Any]:
    """The function that combines a list from left to right. It sums by default."""
    if callable(op):
        return functools.partial(functools.reduce, op)
    name = "sum" if op is None else str(op).strip().lower()
    if name not in _OPERATORS:
        raise ArgumentError(f'"{op}" is not an operator; use a function, or one of {", ".join(_OPERATORS)}')
    if name == "mean":
        return lambda values: functools.reduce(operator.add, values) / len(values)
    return functools.partial(functools.reduce, _OPERATORS[name])
