"""Kernels by back end, and the choice between them."""
