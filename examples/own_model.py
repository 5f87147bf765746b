"""Chunk-sparse training of one's own NNX model: it learns to predict the next byte of this file.

python examples/own_model.py
"""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jsparse

CONTEXT, WIDTH, CHUNK_SIZE, BATCH = 4, 64, 16, 128


class Model(nnx.Module):
    """Only the `ChunkLinear` layers train in chunks. Flax's own layers train densely beside them."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, WIDTH // CONTEXT, rngs=rngs)
        self.up = jsparse.ChunkLinear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = jsparse.ChunkLinear(4 * WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, context: Array) -> Array:
        """Map bytes `[batch, CONTEXT]` to logits `[batch, 256]`."""
        x = self.embed(context).reshape(len(context), WIDTH)
        return self.head(self.norm(x + self.down(jax.nn.gelu(self.up(x)))))


def loss(model: Model, windows: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(windows[:, :-1]), windows[:, -1]).mean()


def main(steps: int = 300, warmup: int = 10) -> float:
    model = Model(nnx.Rngs(0))
    graph, params = nnx.split(model)
    selector = jsparse.Selector(jsparse.chunk_layout(model, CHUNK_SIZE))
    adam = jsparse.chunked_adam(1e-2, chunk_size=CHUNK_SIZE)

    @jax.jit(static_argnames="fraction", donate_argnums=0)
    def step(carry: tuple, windows: Array, index: int, fraction: float) -> tuple[tuple, Array]:
        params, state, scores = carry
        selection = selector.select(scores, jax.random.key(index), fraction)
        value, grads = jsparse.sparse_value_and_grad(loss)(nnx.merge(graph, params), selection, windows)
        scores = selector.observe(scores, selection.squared_norms(grads.pool), selection.active)
        updates, state = adam.update(grads, state, params, active=selection)
        return (jsparse.apply_sparse_updates(params, updates, selection), state, scores), value

    text = np.frombuffer(Path(__file__).read_bytes(), np.uint8).astype(np.int32)
    windows, rng = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1), np.random.default_rng(0)
    carry = params, adam.init(params), selector.init()
    for index in range(steps):
        # The first steps train every chunk, which gives each a score. Each fraction compiles once.
        carry, value = step(carry, rng.choice(windows, BATCH), index, 1.0 if index < warmup else 0.25)
    print(f"loss after {steps} steps: {value:.2f} nats a byte")
    return float(value)


if __name__ == "__main__":
    main()
