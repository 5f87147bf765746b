"""Pallas kernels lowered to Triton. Import them through `jsparse.kernels.dispatch` only."""
