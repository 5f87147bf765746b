"""What trains: all weights, adapters, chunks of rows or a window of columns. `base.py` has the interface."""
