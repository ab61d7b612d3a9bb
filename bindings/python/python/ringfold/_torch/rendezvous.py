"""Makes a group's communicator: from the ranks of another, or else through PyTorch's store.

Anybody may be able to read the store, so the id crosses it encrypted for each rank. The store may also
outlive an attempt to join: torchrun restarts workers on the same store, and a program may make a second
group under the first one's name. So nothing in the store is trusted to be fresh, and nothing is deleted.

1. Rank 0 names the attempt with a random number.
2. Each other rank posts a request under that name, and again whenever the name changes. The request has a
   public key, and says which network namespace the rank is in.
3. Rank 0 makes the id, and posts an answer under each request's key.
"""

import collections
import contextlib
import hashlib
import ipaddress
import json
import os
import secrets
import socket
import time
import uuid
import warnings
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Aborted, Error, RankTimeout
from .._native import Communicator, IdIssuer, IdRequest, named_subgroup

_WARN_AFTER = 10
"""Seconds. By then a restarted rank 0 has usually begun its new attempt."""


class Settings(NamedTuple):
    """What the native module sets besides the environment's settings."""

    device: int | None
    timeout: float
    interfaces: str | None


def settings(timeout: timedelta, device: int | None) -> Settings:
    # Gloo's variable lists whole names, where Ringfold's lists prefixes unless it begins with "=".
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").strip()
    return Settings(device, timeout.total_seconds(), f"={interfaces}" if interfaces else None)


@contextlib.contextmanager
def timeout_of_at_least(comm: Communicator, timeout: timedelta) -> Iterator[None]:
    usual = comm.timeout
    comm.timeout = max(usual, timeout.total_seconds())
    raised = comm.timeout
    try:
        yield
    finally:
        if comm.timeout == raised:  # Or else another thread has set a new one.
            comm.timeout = usual


class Subgroups:
    """Makes communicators of some ranks of a parent. They need no store, and share its connections."""

    def __init__(self, parent: Communicator) -> None:
        self._parent = parent
        self._counts: collections.Counter[str] = collections.Counter()

    def form(self, name: str, ranks: list[int], timeout: timedelta) -> Communicator:
        with timeout_of_at_least(self._parent, timeout):
            return self._form(name, ranks, settings(timeout, None), None)

    def on_gpu(self, name: str, ranks: list[int], gpu: int, own_timeout: timedelta | None) -> Communicator:
        """`own_timeout` is that of the call which needs the communicator. Later calls have the group's."""
        usual = settings(timedelta(seconds=self._parent.timeout), gpu)
        if own_timeout is None:
            return self._form(name, ranks, usual, None)
        start = time.monotonic()
        try:
            with timeout_of_at_least(self._parent, own_timeout):
                return self._form(name, ranks, usual, own_timeout)
        except Aborted as error:
            if time.monotonic() - start < own_timeout.total_seconds():
                raise
            problem = "a rank has not come to the group's first collective on CUDA tensors"
            raise RankTimeout(f"timed out after {own_timeout.total_seconds()} s: {problem}") from error

    def _form(self, name: str, ranks: list[int], chosen: Settings, limit: timedelta | None) -> Communicator:
        name = f"{name} {hashlib.sha256(str(ranks).encode()).hexdigest()}"
        self._counts[name] += 1  # A group that has been destroyed leaves its name to the next.
        return named_subgroup(self._parent, ranks, f"{name} {self._counts[name]}", chosen, limit)


def join(store: Any, rank: int, size: int, timeout: timedelta) -> Communicator:
    if rank == 0:
        return _answer_requests(store, size, settings(timeout, None)).join(size)
    request = IdRequest(rank, settings(timeout, None))
    return request.join(_await_answer(store, rank, request.public, timeout), size)


def _answer_requests(store: Any, size: int, settings: Settings) -> IdIssuer:
    attempt = secrets.token_hex(16)
    store.set("ringfold/attempt", attempt)
    keys = {rank: f"ringfold/{attempt}/{rank}" for rank in range(1, size)}
    poll = _Poll(settings.timeout)
    while keys and not store.check(list(keys.values())):
        if poll.pause():
            continue
        if late := [rank for rank, key in keys.items() if not store.check([key])]:
            names = ", ".join(map(str, late))
            raise RankTimeout(f"timed out after {settings.timeout} s: rank {names} has not come", late[0])
    requests = {rank: json.loads(bytes(store.get(key))) for rank, key in keys.items()}
    network = _network()
    remote = [rank for rank, request in requests.items() if request["network"] != network]
    # Whoever can write to the store can claim to be remote, which must not open a local job to others.
    if remote and _is_on_loopback(store) and not os.environ.get("RINGFOLD_TOKEN", "").strip():
        raise Error(
            f"rank {remote[0]} is on another host, but rank 0 was given a loopback address for the store; "
            "give every rank the host's own address as MASTER_ADDR, or set RINGFOLD_TOKEN on every rank"
        )
    issuer = IdIssuer(not remote, settings)
    for rank, request in requests.items():
        public = bytes.fromhex(request["public"])
        store.set(_answer_key(public), issuer.answer(rank, public))
    store.set(f"ringfold/{attempt}/answered", "")
    return issuer


def _await_answer(store: Any, rank: int, public: bytes, timeout: timedelta) -> bytes:
    request = json.dumps({"public": public.hex(), "network": _network()})
    taken = f"another process has taken the place of rank {rank} in PyTorch's store"
    attempt = ""
    is_live = True
    """Whether the attempt had yet to be answered when this rank found it. If not, it may be an old one."""
    poll = _Poll(timeout.total_seconds())
    while True:
        is_answered = bool(attempt) and store.check([f"ringfold/{attempt}/answered"])
        if store.check([_answer_key(public)]):
            return bytes(store.get(_answer_key(public)))
        if is_answered and is_live:
            raise Error(taken)
        latest = bytes(store.get("ringfold/attempt")).decode() if store.check(["ringfold/attempt"]) else ""
        if latest != attempt:
            attempt = latest
            is_live = not store.check([f"ringfold/{attempt}/answered"])
            store.set(f"ringfold/{attempt}/{rank}", request)
            continue
        doubt = "rank 0 or another has not come" if is_live else f"rank 0 has not come back, or {taken}"
        if not is_live and poll.waited() > _WARN_AFTER:
            warnings.warn(f"ringfold: still waiting: {doubt}", stacklevel=1)
        if not poll.pause():
            raise RankTimeout(f"timed out after {timeout.total_seconds()} s: {doubt}", 0)


def _answer_key(public: bytes) -> str:
    return f"ringfold/answer/{hashlib.sha256(public).hexdigest()}"


def _network() -> str:
    """A name that two processes have in common only if they reach each other over loopback."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:  # Other systems have one loopback for the whole machine.
        return f"{socket.gethostname()} {uuid.getnode()}"


def _is_on_loopback(store: Any) -> bool:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = str(getattr(store, "host", ""))
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _Poll:
    """Pauses between looks at the store. The longer the wait, the longer each pause."""

    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self._seconds = seconds

    def waited(self) -> float:
        return time.monotonic() - self._start

    def pause(self) -> bool:
        """Returns `False` once the time is up."""
        time.sleep(min(0.0002 + self.waited() / 8, 0.25))
        return self.waited() < self._seconds
