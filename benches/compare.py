#!/usr/bin/env python3
"""Times Ringfold beside the MPIs that you have, on host memory.

    cargo build --release
    benches/compare.py /usr/lib/x86_64-linux-gnu/openmpi ~/mpich --ranks 2 --link shm

Each argument is the prefix of an Open MPI, MPICH or Intel MPI. For each, `ringfold bench --against` runs under that
MPI's launcher, so the two take turns in the same processes, on the same buffers, and both results are checked. A
cell's speed-up is the lowest of these ratios: the one against the fastest MPI there.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
COLLECTIVES = ["all-reduce", "reduce-scatter", "all-gather", "broadcast", "reduce", "all-to-all"]

# Whether those that MPI has in one form only are timed in place.
ONLY_FORM = {"broadcast": True, "reduce_scatter": False, "all_to_all": False}


@dataclass
class Mpi:
    name: str
    prefix: Path
    launcher: list[str]
    variables: dict[str, str]


def describe(prefix: Path, link: str) -> Mpi:
    """How to hold the MPI at `prefix` to this machine and to the link."""
    mpiexec = str(prefix / "bin" / "mpiexec")
    if (prefix / "bin" / "ompi_info").exists():
        flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl_tcp_if_include lo --mca btl"
        transport = ["self,sm"] if link == "shm" else ["self,tcp", "--mca", "coll", "^sm,han"]
        return Mpi("Open MPI", prefix, [mpiexec, *flags.split(), *transport], {})
    hydra = [mpiexec, "-iface", "lo"]
    if (prefix / "bin" / "impi_info").exists():
        if link == "tcp":
            sys.exit("Intel MPI cannot be kept from shared memory on one machine; leave it out")
        path = f"{prefix / 'bin'}:{os.environ['PATH']}"
        settings = {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm", "I_MPI_PIN": "off", "PATH": path}
        return Mpi("Intel MPI", prefix, hydra, settings)
    sockets = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
    return Mpi("MPICH", prefix, hydra, sockets if link == "tcp" else {"UCX_TLS": "self,sm"})


def build(mpi: Mpi, library: Path) -> None:
    lib = mpi.prefix / "lib"
    paths = [f"-I{mpi.prefix / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", HERE / "mpi.c", "-o", library, *paths, "-lmpi"], check=True
    )


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Unrelated processes that never sleep. Each ends by itself if this one is killed."""
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(1_000_000))"
    started = [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def measure(
    mpi: Mpi, library: Path, options: argparse.Namespace
) -> dict[tuple[str, int], tuple[float, float]]:
    """Ringfold's and the MPI's microseconds for each collective and size."""
    sizes = ["-b", options.first, "-e", options.last, "-f", options.factor]
    bench = [options.ringfold, "bench", *options.collectives, *sizes, "--memory", "host"]
    command = [
        *mpi.launcher,
        "-n",
        str(options.ranks),
        *bench,
        "--algo",
        "auto",
        "--against",
        library,
        "--json",
        *(["--write-inputs", "--read-outputs"] if options.fresh else []),
        *options.flags.split(),
    ]
    variables = os.environ | mpi.variables | {"RINGFOLD_SHM_DISABLE": str(int(options.link == "tcp"))}
    done = subprocess.run([*command, "-a", "3"], env=variables, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"the run beside {mpi.name} failed with status {done.returncode}")
    times: dict[tuple[str, int], dict[bool, float]] = defaultdict(dict)
    for result in json.loads(done.stdout)["results"]:
        if result["in_place"] == ONLY_FORM.get(result["collective"], options.in_place):
            times[result["collective"], result["bytes"]][result["library"] == "ringfold"] = result["time_us"]
    return {cell: (pair[True], pair[False]) for cell, pair in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prefixes", nargs="+", type=Path, metavar="PREFIX")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--link", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES[:1])
    parser.add_argument("--first", default="16", help="the first size (default: 16)")
    parser.add_argument("--last", default="64M", help="the last size (default: 64M)")
    parser.add_argument("--factor", default="8", help="between sizes (default: 8)")
    parser.add_argument(
        "--rounds", type=int, default=3, help="runs beside each MPI; the median counts (default: 3)"
    )
    parser.add_argument("--busy", type=int, default=0, help="unrelated busy processes to run meanwhile")
    parser.add_argument(
        "--fresh", action="store_true", help="write inputs and read outputs, and time that too"
    )
    parser.add_argument("--in-place", action="store_true", help="where MPI has that form")
    parser.add_argument("--flags", default="", help="more for ringfold bench, as in --flags='-u 1'")
    parser.add_argument("--ringfold", type=Path, default=HERE.parent / "target" / "release" / "ringfold")
    options = parser.parse_args()

    pairs: dict[tuple[str, int], dict[str, list[tuple[float, float]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    with tempfile.TemporaryDirectory() as folder, busy_processes(options.busy):
        for number, prefix in enumerate(options.prefixes):
            mpi = describe(prefix.resolve(), options.link)
            library = Path(folder) / f"mpi-{number}.so"
            build(mpi, library)
            for _ in range(options.rounds):
                for cell, pair in measure(mpi, library, options).items():
                    pairs[cell][mpi.name].append(pair)

    print(
        f"{'collective':<15}{'bytes':>10}{'Ringfold µs':>14}{'MPI µs':>12}  {'fastest MPI':<12}{'speed-up':>8}"
    )
    speedups = []
    for (collective, size), by_mpi in pairs.items():
        middles = [
            (*statistics.median_low((theirs / ours, ours, theirs) for ours, theirs in runs), name)
            for name, runs in by_mpi.items()
        ]
        speedup, ours, theirs, name = min(middles)
        speedups.append(speedup)
        print(f"{collective:<15}{size:>10}{ours:>14.2f}{theirs:>12.2f}  {name:<12}{speedup:>7.2f}x")
    mean = statistics.geometric_mean(speedups)
    print(
        f"{options.ranks} ranks, {options.link}: {mean:.2f}x as a geometric mean, {min(speedups):.2f}x at worst"
    )


if __name__ == "__main__":
    main()
