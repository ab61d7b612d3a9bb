"""Times rivals in turn, so that all meet the same conditions, and reports medians."""

import statistics
import time
from collections.abc import Callable, Sequence

Slowest = Callable[[float], float]
"""Makes one number of the ranks' numbers, usually the largest."""


def race(
    rivals: Sequence[Callable[[], object]],
    slowest: Slowest,
    seconds: float,
    rounds: int = 7,
    finish: Callable[[], object] = lambda: None,
) -> list[float]:
    """Each rival's seconds for a call: the median of rounds of about `seconds`, on the slowest rank.

    `finish` ends each round, and waits for what the calls have only enqueued.
    """

    def measure(call: Callable[[], object], repeats: int) -> float:
        slowest(0)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        return slowest(time.perf_counter() - start) / repeats

    def calibrate(call: Callable[[], object]) -> int:
        repeats = 1
        measure(call, 1)
        while (taken := measure(call, repeats) * repeats) < seconds / 4:
            repeats *= 4
        return max(1, round(repeats * seconds / taken))

    plan = [(call, calibrate(call)) for call in rivals]
    times = [[measure(call, repeats) for call, repeats in plan] for _ in range(rounds)]
    return [statistics.median(of_round[rival] for of_round in times) for rival in range(len(rivals))]


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB" if size >= 1 << 10 else f"{size} B"


def cell(ours: float, theirs: float) -> str:
    """Both times in microseconds, and their ratio."""
    shown = [f"{micro:,.0f}" if micro >= 100 else f"{micro:.3g}" for micro in [ours * 1e6, theirs * 1e6]]
    return f"{shown[0]} / {shown[1]} = {theirs / ours:.1f}x"


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
