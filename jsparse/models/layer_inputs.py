"""Gemma 4's per-layer embeddings: each block gets a small input of its own for each token, and gates it in.

Their matrices are small. Like the norms they are neither quantised nor adapted, and every shard runs all of them.
"""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.config.model import GPTConfig
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.linear import Linear
from jsparse.models.norm import configured_norm


class LayerInputs(nnx.Module):
    """Mixes a token's row of the per-layer table with a projection of its embedding."""

    def __init__(self, config: GPTConfig, implementation: str | None, rngs: nnx.Rngs) -> None:
        self.size = config.layer_input_dim
        self.project = Linear(config.n_embd, config.n_layer * self.size, use_bias=False, rngs=rngs)
        self.norm = configured_norm(config, implementation, self.size)

    def __call__(self, embedded: Array, rows: Array) -> Array:
        """Map `[batch, tokens, width]` and `[batch, tokens, blocks * size]` to `[blocks, batch, tokens, size]`."""
        shape, wide = (*rows.shape[:2], -1, self.size), sum_dtype(embedded)
        projected = (self.project(embedded).astype(wide) * embedded.shape[-1] ** -0.5).astype(embedded.dtype)
        mixed = self.norm(projected.reshape(shape)) + rows.reshape(shape).astype(wide) * self.size**0.5
        return jnp.moveaxis((mixed * 0.5**0.5).astype(embedded.dtype), 2, 0)


class LayerInputBranch(nnx.Module):
    """A block's third residual branch, `norm(project(activation(gate(x)) * layer_input))`."""

    def __init__(
        self, config: GPTConfig, activation: Callable[[Array], Array], implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.gate = Linear(config.n_embd, config.layer_input_dim, use_bias=False, rngs=rngs)
        self.project = Linear(config.layer_input_dim, config.n_embd, use_bias=False, rngs=rngs)
        self.norm, self.activation = configured_norm(config, implementation), activation

    def __call__(self, x: Array, layer_input: Array) -> Array:
        return self.norm(self.project(self.activation(self.gate(x)) * layer_input))
