"""Sparse weights: patterns, products, the layer, regrowth and matrix files."""
