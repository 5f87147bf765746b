"""A run's folder: its record, checkpoints, metrics and plots, and the models that are read from it."""
