"""The parts of `scripts/gpu-check`. They run on Python 3.9, and need only its standard library."""
