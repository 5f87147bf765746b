"""The decoder and its layers, and the MLP."""
