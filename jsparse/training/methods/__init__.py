"""What trains: all weights, adapters, chunks of rows or a window of columns. `dense.py` has the interface."""
