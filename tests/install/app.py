"""A program that uses the Python package. `scripts/install-test` runs it outside the checkout."""

import numpy as np

import ringfold

with ringfold.Communicator() as comm:
    indices = np.arange(100_000, dtype=np.int64)
    values = indices * (comm.rank + 1)
    comm.all_reduce(values, op="sum")
    assert np.array_equal(values, indices * (comm.size * (comm.size + 1) // 2))
    print(f"rank {comm.rank} of {comm.size} ends with {values[-1]}\n", end="")
