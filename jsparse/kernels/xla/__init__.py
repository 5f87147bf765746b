"""Kernels in plain JAX. They cover every operation on every device."""
