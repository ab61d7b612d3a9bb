#!/usr/bin/env python3
"""Times sends and receives, a task farm and a conjugate-gradient solver beside the MPIs that you have.

    benches/messages.py /usr/lib/x86_64-linux-gnu/openmpi ~/mpich --link shm

Each argument is the prefix of an Open MPI, MPICH or Intel MPI. The libraries take turns, each figure is the median of
the rounds in microseconds, and a speed-up is against the fastest MPI in its row.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from compare import HERE, describe


@dataclass
class Library:
    name: str
    launcher: list[str]
    variables: dict[str, str]
    messages: str
    solver: str

    def run(self, ranks: int, *command: str) -> list[str]:
        end_of_options = ["--"] if self.name == "Ringfold" else []
        line = [*self.launcher, "-n", str(ranks), *end_of_options, *command]
        environment = os.environ | self.variables
        output = subprocess.run(
            line, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=120
        )
        return output.stdout.splitlines()


def build_ringfold(link: str) -> Library:
    targets = ["--bin", "ringfold", "--bench", "messages", "--example", "conjugate_gradient"]
    command = ["cargo", "build", "--quiet", "--release", "--message-format=json-render-diagnostics", *targets]
    lines = subprocess.run(
        command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    built = {it["target"]["name"]: it["executable"] for it in map(json.loads, lines) if it.get("executable")}
    variables = {"RINGFOLD_SHM_DISABLE": "1"} if link == "tcp" else {}
    return Library(
        "Ringfold", [built["ringfold"], "run"], variables, built["messages"], built["conjugate_gradient"]
    )


def build_mpi(prefix: Path, link: str, program: Path) -> Library:
    mpi = describe(prefix, link)
    paths = [f"-I{prefix / 'include'}", f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}"]
    subprocess.run(["cc", "-O3", HERE / "messages.c", "-o", program, *paths, "-lmpi", "-lm"], check=True)
    return Library(mpi.name, mpi.launcher, mpi.variables, str(program), str(program))


def measure(library: Library, ranks: list[int], sides: list[str]) -> dict[str, float]:
    figures = {}
    for count in ranks:
        for line in library.run(count, library.messages):
            name, micros = line.split("\t")
            figures[name] = float(micros)
    for side in sides:
        for mode in ["blocking", "overlapped"]:
            line = library.run(2, library.solver, side, mode)[-1]
            figures[f"solver iteration, side {side}, {mode}"] = float(line.split()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prefixes", nargs="*", type=Path, metavar="PREFIX")
    parser.add_argument("--link", choices=["shm", "tcp"], default="shm")
    parser.add_argument(
        "--ranks", nargs="*", type=int, default=[2], help="with more than 2, only the task farm runs"
    )
    parser.add_argument("--sides", nargs="*", default=["32", "128"], help="of the solver's grid")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as directory:
        libraries = [build_ringfold(options.link)]
        libraries += [
            build_mpi(it, options.link, Path(directory, str(at))) for at, it in enumerate(options.prefixes)
        ]
        for _ in range(options.rounds):
            for library in libraries:
                for name, micros in measure(library, options.ranks, options.sides).items():
                    figures[name][library.name].append(micros)

    print(f"{'':42}" + "".join(f"{library.name:>11}" for library in libraries) + f"{'speed-up':>11}")
    for name, rounds in figures.items():
        ours, *theirs = (statistics.median(times) for times in rounds.values())
        speed_up = f"{min(theirs) / ours:10.2f}x" if theirs else ""
        print(f"{name:42}" + "".join(f"{micros:11.2f}" for micros in [ours, *theirs]) + speed_up)


if __name__ == "__main__":
    main()
