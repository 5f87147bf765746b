"""Using a stored model: generation and evaluation."""
