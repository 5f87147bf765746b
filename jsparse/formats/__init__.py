"""File formats for matrices and weights."""
