"""Chunks of rows: their layout, their selection, and the pool of their gradients."""
