"""Joins a communicator, with PyTorch's store to carry its id.

The store may outlive an attempt to join: torchrun restarts workers on the same store, and a program may
make a second group under the first one's name. So nothing that is found in the store is trusted to be
fresh, and no key needs deleting:

1. Rank 0 names the attempt with a random number.
2. Each other rank posts a request under that name, and again whenever the name changes. The request has
   a random number of the rank's own, and says which network it is on.
3. Rank 0 makes the id, and posts it under each request's number. If all ranks share its network namespace,
   nothing listens beyond loopback.
"""

import json
import os
import secrets
import socket
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import RankTimeout
from .._native import Communicator, group_id, join_group


class Settings(NamedTuple):
    """What the native module sets besides the environment's settings."""

    device: int | None
    timeout: float
    interfaces: str | None


def settings(timeout: timedelta, device: int | None) -> Settings:
    # Gloo's variable lists whole names, where Ringfold's lists prefixes unless it begins with "=".
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").strip()
    return Settings(device, timeout.total_seconds(), f"={interfaces}" if interfaces else None)


def join(store: Any, name: str, rank: int, size: int, timeout: timedelta, device: int | None) -> Communicator:
    """Joins the `size` ranks that call this with the same `name`."""
    prefix = f"ringfold/{name}"
    ours = settings(timeout, device)
    unique_id = (
        _request_id(store, prefix, rank, ours) if rank else _answer_requests(store, prefix, size, ours)
    )
    return join_group(unique_id, rank, size, ours)


def _answer_requests(store: Any, prefix: str, size: int, settings: Settings) -> bytes:
    attempt = secrets.token_hex(16)
    store.set(f"{prefix}/attempt", attempt)
    keys = {rank: f"{prefix}/{attempt}/{rank}" for rank in range(1, size)}
    poll = _Poll(settings.timeout)
    while keys and not store.check(list(keys.values())):
        if poll.pause():
            continue
        if late := [rank for rank, key in keys.items() if not store.check([key])]:
            names = ", ".join(map(str, late))
            raise RankTimeout(f"timed out after {settings.timeout} s: rank {names} has not come", late[0])
    requests = [json.loads(bytes(store.get(key))) for key in keys.values()]
    network = _network()
    unique_id = group_id(all(request["network"] == network for request in requests), settings)
    for request in requests:
        store.set(f"{prefix}/id/{request['number']}", unique_id)
    return unique_id


def _request_id(store: Any, prefix: str, rank: int, settings: Settings) -> bytes:
    number = secrets.token_hex(16)
    request = json.dumps({"number": number, "network": _network()})
    attempt = None
    poll = _Poll(settings.timeout)
    while not store.check([f"{prefix}/id/{number}"]):
        if (
            store.check([f"{prefix}/attempt"])
            and (latest := bytes(store.get(f"{prefix}/attempt"))) != attempt
        ):
            attempt = latest
            store.set(f"{prefix}/{attempt.decode()}/{rank}", request)
        elif not poll.pause():
            raise RankTimeout(f"timed out after {settings.timeout} s: rank 0 or another has not come", 0)
    return bytes(store.get(f"{prefix}/id/{number}"))


def _network() -> str:
    """A name that two processes have in common only if they reach each other over loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.readlink("/proc/self/ns/net")
    except OSError:  # Other systems have one loopback for the whole machine.
        return f"{socket.gethostname()} {uuid.getnode()}"
    return f"{socket.gethostname()} {boot} {namespace} {os.environ.get('RINGFOLD_HOSTID')}"


class _Poll:
    """Pauses between looks at the store. The longer the wait, the longer each pause."""

    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self._seconds = seconds

    def pause(self) -> bool:
        """Returns `False` once the time is up."""
        waited = time.monotonic() - self._start
        time.sleep(min(0.0002 + waited / 8, 0.25))
        return waited < self._seconds
