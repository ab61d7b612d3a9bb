#!/usr/bin/env python3
"""Measures what an all-reduce costs among many processes of one Linux host: time, links and shared memory.

    cargo build --release -p ringfold-nccl
    benches/many_ranks.py 16 64 256

Set RINGFOLD_ALGO to see another algorithm than the default.
"""

import argparse
import ctypes
import multiprocessing
import sys
import time
from array import array
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

FLOAT32 = 7
SUM = 0
FORK = multiprocessing.get_context("fork")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


@dataclass
class Figures:
    first_seconds: float
    later_seconds: float
    links: int
    shared_bytes: int


def links_and_bytes() -> tuple[int, int]:
    """This process's shared segments, and its share of the memory in them that has been touched."""
    links = 0
    kibibytes = 0
    is_ours = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value, *_ = line.split()
        if not name.endswith(":"):
            is_ours = "memfd:ringfold" in line
            links += is_ours
        elif is_ours and name == "Pss:":
            kibibytes += int(value)
    return links, kibibytes << 10


def run_rank(options: argparse.Namespace, rank: int, size: int, parent: Connection) -> None:
    """Joins, and then takes one step each time that the parent says that all ranks are ready for it."""
    library = ctypes.CDLL(str(options.library))

    def call(name: str, *arguments: object) -> None:
        if getattr(library, name)(*arguments):
            library.ncclGetLastError.restype = ctypes.c_char_p
            sys.exit(f"rank {rank}: {library.ncclGetLastError(None).decode()}")

    def together(message: object = None) -> bytes:
        parent.send(message)
        answer: bytes = parent.recv()
        return answer

    unique_id = UniqueId()
    if rank == 0:
        call("ncclGetUniqueId", ctypes.byref(unique_id))
    unique_id = UniqueId.from_buffer_copy(together(bytes(unique_id)))
    comm = ctypes.c_void_p()
    call("ncclCommInitRank", ctypes.byref(comm), size, unique_id, rank)

    period = range(251)
    repeats = options.bytes // 4 // len(period)
    terms = array("f", (at + rank for at in period)) * repeats
    expected = array("f", (at * size + size * (size - 1) // 2 for at in period)) * repeats
    sums = array("f", terms)
    pointers = [ctypes.c_void_p(buffer.buffer_info()[0]) for buffer in (terms, sums)]
    seconds = []
    for _ in range(4):
        together()
        start = time.monotonic()
        call("ncclAllReduce", *pointers, ctypes.c_size_t(len(terms)), FLOAT32, SUM, comm, None)
        seconds.append(time.monotonic() - start)
    together()
    if sums.tobytes() != expected.tobytes():
        sys.exit(f"rank {rank}: the sums are wrong")
    together(Figures(seconds[0], sorted(seconds[1:])[1], *links_and_bytes()))
    call("ncclCommDestroy", comm)


def measure(options: argparse.Namespace, size: int) -> list[Figures]:
    pipes = []
    ranks = []
    for rank in range(size):
        ours, theirs = FORK.Pipe()
        ranks.append(FORK.Process(target=run_rank, args=(options, rank, size, theirs), daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    while True:
        try:
            messages = [pipe.recv() for pipe in pipes]
        except EOFError:
            sys.exit("a rank failed")
        for pipe in pipes:
            pipe.send(messages[0])
        if isinstance(messages[0], Figures):
            break
    for process in ranks:
        process.join()
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ranks", nargs="+", type=int)
    parser.add_argument("--bytes", type=int, default=1 << 20, help="of each buffer (default: 1 MiB)")
    built = Path(__file__).resolve().parent.parent / "target" / "release" / "libnccl.so"
    parser.add_argument("--library", type=Path, default=built)
    options = parser.parse_args()

    print("ranks  first call, ms  later calls, ms  most links of a rank  shared memory in all, MiB")
    for size in options.ranks:
        ranks = measure(options, size)
        first = 1e3 * max(rank.first_seconds for rank in ranks)
        later = 1e3 * max(rank.later_seconds for rank in ranks)
        links = max(rank.links for rank in ranks)
        mebibytes = sum(rank.shared_bytes for rank in ranks) / (1 << 20)
        print(f"{size:>5}{first:>16.1f}{later:>17.1f}{links:>22}{mebibytes:>27.1f}", flush=True)


if __name__ == "__main__":
    main()
