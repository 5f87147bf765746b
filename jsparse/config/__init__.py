"""Settings as plain dataclasses, and recipes as data. No JAX."""
