#!/usr/bin/env python3
"""Times the selector's choice beside every algorithm that it may choose, and lists where it is over 10% slower.

    cargo build --release
    benches/selector.py --ranks 4 --link tcp

All take turns in the same processes. The ring and the double tree count only where they cannot change a sum.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

RINGFOLD = Path(__file__).resolve().parent.parent / "target" / "release" / "ringfold"
# Each collective that has a choice, with the algorithms that keep the order of summation.
IN_ORDER = {
    "all-reduce": ["direct", "one-shot", "doubling", "halving-doubling", "tree"],
    "reduce-scatter": ["direct", "halving-doubling"],
    "reduce": ["direct", "tree"],
    "all-gather": ["direct", "halving-doubling", "ring"],
    "broadcast": ["direct", "tree", "ring"],
}


def candidates(collective: str, ranks: int) -> list[str]:
    of_a_pair = ["ring", "double-tree"] if collective == "all-reduce" else ["ring"]
    return list(dict.fromkeys(IN_ORDER[collective] + (of_a_pair if ranks == 2 else [])))


def measure(collective: str, options: argparse.Namespace) -> dict[int, dict[str, float]]:
    """For each size and algorithm, the median over the runs of the default's time over the algorithm's."""
    algorithms = ",".join(["auto", *candidates(collective, options.ranks)])
    flags = f"--ranks {options.ranks} --link {options.link} -b 64 -e 16M -f 8 -a 3 --algo {algorithms} --json"
    ratios: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        done = subprocess.run(
            [RINGFOLD, "bench", collective, *flags.split()], stdout=subprocess.PIPE, check=True
        )
        results = [result for result in json.loads(done.stdout)["results"] if not result["in_place"]]
        default = {
            result["bytes"]: result["time_us"] for result in results if result["library"] == "ringfold"
        }
        for result in results:
            ratios[result["bytes"]][result["library"]].append(default[result["bytes"]] / result["time_us"])
    return {
        size: {name: statistics.median(runs) for name, runs in cell.items()} for size, cell in ratios.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--link", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--rounds", type=int, default=5, help="runs; the median counts (default: 5)")
    options = parser.parse_args()

    gaps = []
    for collective in IN_ORDER:
        for size, cell in measure(collective, options).items():
            gap, best = max((ratio, name) for name, ratio in cell.items())
            gaps.append(gap)
            if gap > 1.1:
                print(f"{collective:<15}{size:>10} bytes: {gap:.2f} times the time of {best}")
    close = sum(gap <= 1.1 for gap in gaps)
    print(
        f"{options.ranks} ranks, {options.link}: {close} of {len(gaps)} cells within 10%, {max(gaps):.2f} at worst"
    )


if __name__ == "__main__":
    main()
