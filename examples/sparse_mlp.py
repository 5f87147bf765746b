"""Train an MLP with 1% of its weights to copy a small dense one: with a fixed pattern, with SET and with RigL.

python examples/sparse_mlp.py
"""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jsparse import MLP, CSRLinear, prune_and_regrow

INPUTS, USEFUL_INPUTS, HIDDEN, OUTPUTS = 256, 16, 512, 32
BATCH, REGROW_EVERY = 128, 50


@jax.jit
def draw_batch(index: int) -> tuple[Array, Array]:
    """Draw inputs and targets. Only a few of the inputs matter, and a random pattern mostly misses them."""
    x = jax.random.normal(jax.random.fold_in(jax.random.key(0), index), (BATCH, INPUTS))
    first = jax.random.normal(jax.random.key(1), (USEFUL_INPUTS, 8)) / USEFUL_INPUTS**0.5
    second = jax.random.normal(jax.random.key(2), (8, OUTPUTS)) / 8**0.5
    return x, jnp.tanh(x[:, :USEFUL_INPUTS] @ first) @ second


def loss(model: MLP, x: Array, target: Array) -> Array:
    """Return the share of the targets' variance that the model leaves unexplained."""
    return jnp.mean((model(x) - target) ** 2) / jnp.var(target)


@nnx.jit
def step(model: MLP, optimizer: nnx.Optimizer, x: Array, target: Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, x, target))


def train(regrowth: str, steps: int, adam: optax.GradientTransformation) -> float:
    model = MLP([INPUTS, HIDDEN, OUTPUTS], linear=functools.partial(CSRLinear, density=0.01), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    fraction = optax.cosine_decay_schedule(0.3, steps * 3 // 4)  # The last quarter trains a pattern that stays.
    for index in range(1, steps + 1):
        batch = draw_batch(index)
        step(model, optimizer, *batch)
        if index % REGROW_EVERY == 0:
            share = float(fraction(index))
            if regrowth == "SET":
                prune_and_regrow(model, optimizer, share, key=jax.random.key(index))
            elif regrowth == "RigL":
                prune_and_regrow(model, optimizer, share, loss=loss, batch=batch)
    return float(nnx.jit(loss)(model, *draw_batch(0)))


def main(steps: int = 1000) -> dict[str, float]:
    adam = optax.adam(optax.cosine_decay_schedule(0.03, steps))
    losses = {}
    for regrowth in ("fixed", "SET", "RigL"):
        losses[regrowth] = train(regrowth, steps, adam)
        print(f"{regrowth:>5}: held-out loss {losses[regrowth]:.3f}")
    return losses


if __name__ == "__main__":
    main()
