"""What the trainer is given: a model with its loss."""
