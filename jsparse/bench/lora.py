"""LoRA through our own model and step: the baseline of the fine-tuning benchmarks, and not a feature."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.chunks.gradient import chunk_layers
from jsparse.chunks.tap import Tap
from jsparse.models.gpt import GPT
from jsparse.ops.linear import linear


class Adapter(Tap):
    """Adds `x A.T B.T`, with `B` zero at first. Each of a fused layer's `parts` has its own pair, as in PEFT."""

    def __init__(self, in_features: int, parts: tuple[int, ...], rank: int, rngs: nnx.Rngs) -> None:
        bound, self.parts = in_features**-0.5, parts
        self.down = nnx.Param(
            jax.random.uniform(rngs.params(), (rank * len(parts), in_features), "float32", -bound, bound)
        )
        self.up = nnx.Param(jnp.zeros((sum(parts), rank), jnp.float32))

    def __call__(self, x: Array, weight: Array, bias: Array | None) -> Array:
        ends = [sum(self.parts[:i]) for i in range(1, len(self.parts))]
        up = jax.scipy.linalg.block_diag(*jnp.split(self.up[...], ends))
        return linear(x, weight, bias) + linear(linear(x, self.down[...], None), up, None)


def add_adapters(model: GPT, rngs: nnx.Rngs, *, rank: int) -> None:
    """On every linear layer of the blocks, for `Trainer(adapt=...)` on one shard."""
    for module, layer in chunk_layers(model):
        parts = getattr(module, "parts", (layer.out_features,))
        module.tap = nnx.data(Adapter(layer.in_features, parts, rank, rngs))
