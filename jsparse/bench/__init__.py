"""Benchmarks of the real code paths."""
