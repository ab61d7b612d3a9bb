"""Leaves every group when the program ends. To its peers, a rank that just vanishes has crashed."""

import atexit
import contextlib
import sys
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self, timeout: float | None = None) -> None: ...


_open: weakref.WeakKeyDictionary[Closable, None] = weakref.WeakKeyDictionary()


def close_at_exit(resource: Closable) -> None:
    _open[resource] = None


@atexit.register
def _close_all() -> None:
    # After an uncaught exception, the peers may never make the calls that ours are waiting for.
    timeout = 1.0 if hasattr(sys, "last_value") else None
    with contextlib.ExitStack() as closing:  # It closes the rest even if one fails.
        for resource in reversed(list(_open)):
            closing.callback(resource.close, timeout)
