"""Sample arrays, and their comparison bit for bit."""

import numpy as np


def sample(rank, count, dtype="f"):
    """Small numbers, so that their sums are exact in every type."""
    values = np.random.default_rng([rank, count]).integers(0, 3, (2, count))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def same(actual, expected):
    assert actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()
