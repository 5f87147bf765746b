"""`chunked_adam` in a plain optax loop, without Flax: the hidden layer's chunks take turns.

python examples/optax_loop.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse import chunk_linear, chunked_adam

CHUNKS, CHUNK_SIZE = 4, 16
Params = dict[str, Array]

optimizer = optax.chain(optax.clip_by_global_norm(1.0), chunked_adam(0.02, chunk_size=CHUNK_SIZE, weight_decay=0.01))


def loss(params: Params, active: Array, x: Array) -> Array:
    """Return the mean squared error in fitting `sin(x0) x1`, for `x` `[batch, 2]`."""
    hidden = chunk_linear(x, params["weight"], params["bias"], active, chunk_size=CHUNK_SIZE)
    return jnp.square(jax.nn.relu(hidden) @ params["readout"] - jnp.sin(x[:, 0]) * x[:, 1]).mean()


@jax.jit
def step(params: Params, state: optax.OptState, index: int, x: Array) -> tuple[optax.Params, optax.OptState, Array]:
    active = jnp.arange(CHUNKS) == index % CHUNKS
    value, grads = jax.value_and_grad(loss)(params, active, x)
    masks = {"weight": active, "bias": active, "readout": None}  # None: this leaf trains in every step.
    updates, state = optimizer.update(grads, state, params, active=masks)
    return optax.apply_updates(params, updates), state, value


def main(steps: int = 400) -> tuple[float, float]:
    rng, hidden = np.random.default_rng(0), CHUNKS * CHUNK_SIZE
    params = jax.device_put(
        {"weight": rng.normal(size=(hidden, 2)), "bias": np.zeros(hidden), "readout": np.zeros(hidden)}
    )
    state, losses = optimizer.init(params), []
    for index in range(steps):
        params, state, value = step(params, state, index, rng.normal(size=(256, 2)))
        losses.append(float(value))
    print(f"loss {losses[0]:.3f} at the start, {losses[-1]:.3f} at the end")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
