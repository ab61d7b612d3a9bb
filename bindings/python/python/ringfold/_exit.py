"""Leaves every group when the program ends. To its peers, a rank that just vanishes has crashed."""

import atexit
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


_open: weakref.WeakKeyDictionary[Closable, None] = weakref.WeakKeyDictionary()


def close_at_exit(resource: Closable) -> None:
    _open[resource] = None


@atexit.register
def _close_all() -> None:
    for resource in list(_open):
        resource.close()
