"""Training that outlives its ranks, and ends with the very bits of a run that lost none.

Run it with no arguments. It starts four ranks twice. In the second job three of them are killed, rank 0
among them, and the launcher replaces each. A replacement fetches the weights from a survivor.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np

import ringfold

STEPS = 30
FEATURES = 1000
KILLS = {2: 7, 0: 15, 3: 29}
"""The step in which a rank's first process is killed."""


@dataclass
class State:
    step: int = 0
    weights: np.ndarray = field(default_factory=lambda: np.zeros(FEATURES, np.float32))


def train(comm: ringfold.Communicator) -> State:
    """The recovery loop. A replacement enters it like any other rank, with the state of step 0."""
    state = State()
    must_grow = False
    while True:
        with contextlib.suppress(ringfold.RankLost):
            if must_grow:
                comm = comm.grow()  # It waits for the replacements.
            comm.newcomers()  # From now on a replacement waits for `grow`, however long a step takes.
            # Every rank that finished a step has the same weights for it, so the most advanced will do.
            steps = comm.all_gather(state.step)
            state = comm.broadcast_object(state, root=steps.index(max(steps)))
            while state.step < STEPS:
                state = take_step(comm, state)
        if comm.agree_on_step(state.step) == STEPS:
            return state
        must_grow = True


def take_step(comm: ringfold.Communicator, state: State) -> State:
    """One step of least squares. It leaves `state` alone, so a step that fails can be taken again."""
    inputs = np.random.default_rng([state.step, comm.rank]).standard_normal((16, FEATURES), np.float32)
    errors = (inputs * (state.weights - 1)).sum(1, keepdims=True)
    gradient = (inputs * errors).mean(0)
    if (
        "disturbed" in sys.argv
        and os.environ["RINGFOLD_RESTARTS"] == "0"
        and KILLS.get(comm.rank) == state.step
    ):
        os.kill(os.getpid(), signal.SIGKILL)
    comm.all_reduce(gradient, op="mean")
    return State(state.step + 1, state.weights - np.float32(0.02) * gradient)


def run_job(kind: str) -> list[str]:
    """The digest of each rank's final weights."""
    launcher = [sys.executable, "-m", "ringfold", "run", "-n", "4", "--max-restarts", str(len(KILLS)), "--"]
    job = subprocess.run(
        [*launcher, sys.executable, __file__, kind], stdout=subprocess.PIPE, text=True, check=True
    )
    return job.stdout.split()


if __name__ == "__main__" and len(sys.argv) > 1:
    weights = train(ringfold.Communicator()).weights
    assert weights.mean() > 0.1
    sys.stdout.write(hashlib.sha256(weights.tobytes()).hexdigest() + "\n")
elif __name__ == "__main__":
    calm, disturbed = run_job("calm"), run_job("disturbed")
    assert len(calm) == 4 and len(set(calm)) == 1 and disturbed == calm
    print(
        f"{len(KILLS)} ranks were killed and replaced, and all four ended with the same weights: {calm[0][:16]}"
    )
