"""Pallas kernels lowered to Mosaic GPU, for Hopper cards. Import them through `jsparse.kernels.dispatch` only."""
