"""What is stored: a run's folder and checkpoints, the sources of a model, and exports."""
