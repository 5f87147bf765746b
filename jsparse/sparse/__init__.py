"""Sparse weights: patterns, matmuls, layers, regrowth and matrix files."""
