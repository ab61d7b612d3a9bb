"""Times from a rank's kill to the end of the job's next all-reduce, among four ranks.

Ringfold's survivors shrink, or wait for a replacement that imports PyTorch as Gloo's workers must. On Gloo,
torchrun restarts every worker. No job has any state to load.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

os.environ.update(RINGFOLD_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

RINGFOLD = ["ringfold", "run", "-n", "4"]
JOBS = {
    "shrink": [*RINGFOLD, "--keep-going", "--", sys.executable],
    "replace": [*RINGFOLD, "--max-restarts", "1", "--", sys.executable],
    "torchrun": [
        *["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"],
        *["--max-restarts=1", "--monitor-interval=0.01"],
    ],
}


def note(event: str) -> None:
    sys.stdout.write(f"{event} {time.time()}\n")
    sys.stdout.flush()


def die_if_rank_1(rank: int) -> None:
    if rank == 1:
        time.sleep(0.3)
        note("killed")
        os.kill(os.getpid(), signal.SIGKILL)


def on_ringfold(job: str) -> None:
    import torch

    import ringfold

    comm = ringfold.Communicator()
    values = torch.ones(1000).numpy()
    if os.environ["RINGFOLD_RESTARTS"] == "0":
        comm.all_reduce(values)
        die_if_rank_1(comm.rank)
        with contextlib.suppress(ringfold.RankLost):
            comm.all_reduce(values)
        comm = comm.shrink()[0] if job == "shrink" else comm.grow()
    comm.all_reduce(values)
    note("recovered")
    time.sleep(0.2)  # An interpreter that exits would take a core from the ranks that have yet to finish.


def on_gloo() -> None:
    import torch
    import torch.distributed as dist

    # Gloo would find the dead attempt's addresses in the store, so each attempt gets a prefix of its own.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    if attempt == "0":
        dist.all_reduce(torch.ones(1000))
        die_if_rank_1(rank)
    dist.all_reduce(torch.ones(1000))
    note("recovered")
    time.sleep(0.2)


if len(sys.argv) == 1:
    for job, launcher in JOBS.items():
        output = subprocess.run(
            [sys.executable, "-m", *launcher, __file__, job], capture_output=True, text=True
        ).stdout
        events = [line.split() for line in output.splitlines()]
        recovered = [float(at) for event, at in events if event == "recovered"]
        assert events[0][0] == "killed" and len(recovered) == (3 if job == "shrink" else 4), output
        print(f"| {job} | {1000 * (max(recovered) - float(events[0][1])):,.1f} ms |", flush=True)
elif sys.argv[1] == "torchrun":
    on_gloo()
else:
    on_ringfold(sys.argv[1])
