"""Trains LightGBM on several ranks, with Ringfold as its network.

    pip install lightgbm
    ringfold run -n 2 -- python train.py ./adapter.so

Each rank holds its own rows. With --sockets the script also trains through LightGBM's own network, which listens
on every interface. It then checks that both give the same model, and prints both times.
"""

import argparse
import ctypes
import socket
import statistics
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import lightgbm
import numpy as np
from lightgbm.basic import _LIB as LIGHTGBM  # type: ignore[attr-defined]
from numpy.typing import NDArray

FEATURES = 40


class Ranks:
    """This process among those that the launcher started."""

    def __init__(self, adapter_path: str) -> None:
        self.adapter = ctypes.CDLL(adapter_path)
        rank = ctypes.c_int()
        size = ctypes.c_int()
        self.adapter.adapter_join(ctypes.byref(rank), ctypes.byref(size))
        self.rank = rank.value
        self.size = size.value

    def all_gather(self, value: int) -> list[int]:
        """Every rank's 32-bit number."""
        array = ctypes.c_int32 * self.size
        starts = array(*range(0, 4 * self.size, 4))
        lengths = array(*[4] * self.size)
        gathered = array()
        own = ctypes.c_int32(value)
        self.adapter.adapter_all_gather(
            ctypes.byref(own), 4, starts, lengths, self.size, gathered, 4 * self.size
        )
        return list(gathered)


@contextmanager
def network(status: int) -> Iterator[None]:
    """Checks the status of the call that set up LightGBM's network, and frees the network afterwards."""
    if status != 0:
        raise RuntimeError(LIGHTGBM.LGBM_GetLastError().decode())
    yield
    LIGHTGBM.LGBM_NetworkFree()


def over_ringfold(ranks: Ranks) -> AbstractContextManager[None]:
    collectives = ranks.adapter.adapter_reduce_scatter, ranks.adapter.adapter_all_gather
    return network(LIGHTGBM.LGBM_NetworkInitWithFunctions(ranks.size, ranks.rank, *collectives))


def over_sockets(ranks: Ranks) -> AbstractContextManager[None]:
    """LightGBM's own network, between the ranks of one machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports = ranks.all_gather(probe.getsockname()[1])
    machines = ",".join(f"127.0.0.1:{port}" for port in ports)
    return network(LIGHTGBM.LGBM_NetworkInit(machines.encode(), ports[ranks.rank], 1, ranks.size))


def make_rows(seed: int, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Features and their targets."""
    x = np.random.default_rng(seed).normal(size=(count, FEATURES))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3:8].sum(axis=1)


@dataclass
class Run:
    seconds: float
    predictions: NDArray[np.float64]


def check_first_tree(booster: lightgbm.Booster, ranks: int, rows: int) -> None:
    """A leaf's weight comes from the reduced histograms, and must count the rows of all ranks that fall in it."""
    all_rows = np.concatenate([make_rows(1 + rank, rows)[0] for rank in range(ranks)])
    leaves = np.asarray(booster.predict(all_rows, num_iteration=1, pred_leaf=True, num_threads=1))
    lines = booster.model_to_string(num_iteration=1).splitlines()
    weights = next(line for line in lines if line.startswith("leaf_weight=")).removeprefix("leaf_weight=")
    np.testing.assert_allclose([float(weight) for weight in weights.split()], np.bincount(leaves.ravel()))


def train(ranks: Ranks, rows: int, trees: int) -> Run:
    parameters = {
        "objective": "regression",
        "tree_learner": "data",
        "num_machines": ranks.size,
        "pre_partition": True,
        "num_leaves": 63,
        "num_threads": 1,
        "force_col_wise": True,
        "verbose": -1,
    }
    x, y = make_rows(1 + ranks.rank, rows)
    booster = lightgbm.Booster(parameters, lightgbm.Dataset(x, y, params=parameters))
    ranks.all_gather(0)
    start = time.perf_counter()
    for _ in range(trees):
        booster.update()
    seconds = time.perf_counter() - start
    check_first_tree(booster, ranks.size, rows)
    return Run(seconds, np.asarray(booster.predict(make_rows(0, 2000)[0], num_threads=1)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("adapter", help="the path of adapter.so")
    parser.add_argument("--rows", type=int, default=20_000, help="for each rank")
    parser.add_argument("--trees", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sockets", action="store_true", help="also train through LightGBM's own sockets")
    options = parser.parse_args()

    ranks = Ranks(options.adapter)
    networks = {"Ringfold": over_ringfold} | ({"sockets": over_sockets} if options.sockets else {})
    runs: dict[str, list[Run]] = {name: [] for name in networks}
    for _ in range(options.repeats):
        for name, connect in networks.items():
            with connect(ranks):
                runs[name].append(train(ranks, options.rows, options.trees))

    predictions = runs["Ringfold"][0].predictions
    targets = make_rows(0, 2000)[1]
    explained = 1 - np.mean((predictions - targets) ** 2) / np.var(targets)
    assert explained > 0.7, f"the model explains only {explained:.2f} of the variance"
    # The ranks hold different rows, so their models are equal only if they have really trained together.
    assert len(set(ranks.all_gather(zlib.crc32(predictions.tobytes()) >> 1))) == 1, "the ranks' models differ"
    for name, repeats in runs.items():
        # With more than two ranks the networks add in different orders, which can change the last bits.
        np.testing.assert_allclose(repeats[0].predictions, predictions, atol=1e-6)
        if ranks.rank == 0:
            seconds = statistics.median(run.seconds for run in repeats)
            print(
                f"{name}: {options.trees} trees on {ranks.size} ranks in {seconds:.3f} s, R² {explained:.3f}"
            )
    ranks.adapter.adapter_leave()


if __name__ == "__main__":
    main()
