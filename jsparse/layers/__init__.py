"""Linear layers: their weight formats, adapters and sharding, and the taps that take parts of their gradients."""
