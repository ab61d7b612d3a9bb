"""Runs PyTorch's own distributed tests, from its installed package, on the backend.

Arguments are patterns for the names of cases. WORLD_SIZE sets the ranks (3), and BACKEND=gloo shows
how Gloo fares. The ranks are forked, which saves importing PyTorch for each case.
"""

import collections
import multiprocessing
import os
import re
import sys
import tempfile
import unittest.mock

os.environ.setdefault("BACKEND", "ringfold")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.update(RINGFOLD_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch._dynamo  # noqa: F401 (DDP imports it; once is enough)
from ranks import exit_statuses
from torch.testing._internal import common_distributed as common

for backends in common.DistTestCases.backend_feature.values():
    backends.add("ringfold")

from torch.testing._internal.distributed import distributed_test as upstream  # noqa: E402

SIZE = int(os.environ["WORLD_SIZE"])
TIME_LIMIT = 90
SKIPS = {skip.exit_code: skip.message for skip in common.TEST_SKIPS.values()}

# The cases that are known to fail, by a pattern for their names.
KNOWN: dict[str, str] = {
    "barrier_timeout|monitored_barrier_(gloo$|gloo_rank_0|failure)": "it expects Gloo's wording of a timeout",
}


class Cases(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    def _test_accumulate_gradients_no_sync(self, *arguments, **keywords):
        # It builds its model only for backends that it knows, and for MPI on the CPU.
        with unittest.mock.patch.object(upstream, "BACKEND", "mpi"):
            super()._test_accumulate_gradients_no_sync(*arguments, **keywords)

    def test_ddp_logging_data_cpu(self):
        # It expects the backend's name in DDP's log, where PyTorch puts the group's: "custom" for any plug-in.
        with unittest.mock.patch.object(
            upstream.dist, "get_backend", lambda _=None: upstream.dist.group.WORLD.name()
        ):
            super().test_ddp_logging_data_cpu()


def rank_main(rank: int, name: str, directory: str) -> None:
    with open(f"{directory}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ours, _theirs = multiprocessing.Pipe()
    Cases._run(rank, name, f"{directory}/store", ours)


def run(name: str) -> tuple[str, str]:
    """The verdict and the reason."""
    method = getattr(Cases, name)
    if getattr(method, "__unittest_skip__", False):
        reason = method.__unittest_skip_why__
        # Many cases name the backends that they suit. Those that suit Gloo or MPI are run all the same.
        if not re.search("gloo|mpi", reason, re.IGNORECASE):
            return "skipped", reason
    common.initialize_temp_directories()
    upstream.INIT_METHOD = os.environ["INIT_METHOD"]
    with tempfile.TemporaryDirectory() as directory:
        statuses = exit_statuses(SIZE, lambda rank: rank_main(rank, name, directory), TIME_LIMIT)
        common.cleanup_temp_dir()
        if not any(status != 0 for status in statuses):
            return "passed", ""
        if statuses[0] in SKIPS and statuses[0] != common.MultiProcessTestCase.TEST_ERROR_EXIT_CODE:
            return "skipped", SKIPS[statuses[0]]
        for pattern, reason in KNOWN.items():
            if re.search(pattern, name):
                return "known to fail", reason
        for rank in range(SIZE):
            with open(f"{directory}/{rank}.log") as log:
                print(f"--- {name}, rank {rank}, status {statuses[rank]}\n{log.read()[-1500:]}")
        return "failed", name


def main() -> int:
    Cases.setUpClass()
    names = unittest.TestLoader().getTestCaseNames(Cases)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name in names:
        if len(sys.argv) == 1 or any(re.search(pattern, name) for pattern in sys.argv[1:]):
            verdict, reason = run(name)
            counts[verdict][reason] += 1
            print(name, verdict, reason, flush=True)
    for verdict, reasons in counts.items():
        print(f"\n{reasons.total()} {verdict}")
        print(*(f"{count:5} {reason}" for reason, count in reasons.most_common() if reason), sep="\n")
    return int("failed" in counts or "passed" not in counts)


if __name__ == "__main__":
    sys.exit(main())
