"""Chunk kernels for NVIDIA GPUs; `kernels/xla/chunk.py` describes the arguments."""

from jsparse.kernels.triton.chunk_dw import accumulate_dw
from jsparse.kernels.triton.chunk_dx import sparse_dx
from jsparse.kernels.triton.chunk_map import map_active

__all__ = ["accumulate_dw", "map_active", "sparse_dx"]
