"""Times Ringfold and mpi4py on the same NumPy arrays, in the same two processes. Cells are microseconds."""

import os
import statistics
import subprocess
import sys

import numpy as np
from timing import cell, race, row, size_name

import ringfold

SIZES = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20, 64 << 20]


def main() -> None:
    from mpi4py import MPI

    mpi = MPI.COMM_WORLD
    comm = ringfold.Communicator()
    in_place = MPI.IN_PLACE

    def rivals(size: int) -> dict[str, list]:
        x = np.full(size // 4, 0, "f")
        y = np.full(size // 4, 0, "f")
        part = x[: len(x) // comm.size].copy()
        return {
            "all_reduce": [lambda: comm.all_reduce(x, y), lambda: mpi.Allreduce(x, y)],
            "all_reduce in place": [lambda: comm.all_reduce(x), lambda: mpi.Allreduce(in_place, x)],
            "reduce_scatter": [
                lambda: comm.reduce_scatter(x, part),
                lambda: mpi.Reduce_scatter_block(x, part),
            ],
            "all_gather": [lambda: comm.all_gather(part, y), lambda: mpi.Allgather(part, y)],
            "broadcast": [lambda: comm.broadcast(x), lambda: mpi.Bcast(x)],
            "all_to_all": [lambda: comm.all_to_all(x, y), lambda: mpi.Alltoall(x, y)],
        }

    show = row if comm.rank == 0 else lambda *_: None
    show(MPI.Get_library_version().split(",")[0].splitlines()[0], *rivals(8))
    ratios = []
    for size in SIZES:
        times = [race(pair, lambda it: mpi.allreduce(it, MPI.MAX), 0.008) for pair in rivals(size).values()]
        show(size_name(size), *(cell(*pair) for pair in times))
        ratios.append([theirs / ours for ours, theirs in times])
    show("geometric mean", *(f"{statistics.geometric_mean(it):.2f}x" for it in zip(*ratios, strict=True)))


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        options = ["--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
        sys.exit(subprocess.run(["mpiexec", *options, sys.executable, __file__]).returncode)
    main()
