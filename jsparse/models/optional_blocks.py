"""Small blocks that may follow the last Transformer block.

Each maps `x` `[batch, tokens, width]` and what it remembers of earlier tokens to its output and its new memory.
`start` gives that memory for a new sequence. In packed rows, one begins wherever `positions` `[batch, tokens]` are 0.
They train densely, and every tensor-parallel shard runs all of them.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.layers.spec import DEFAULT_LAYERS, LayerSpec


class ConvolutionGate(nnx.Module):
    """`x[t] * sigmoid(W c[t])`, where `c[t]` is the sum over `k < window` of `kernel[:, k] * x[t - k]`."""

    def __init__(self, width: int, window: int, *, layers: LayerSpec = DEFAULT_LAYERS, rngs: nnx.Rngs) -> None:
        bound = window**-0.5
        self.kernel = nnx.Param(jax.random.uniform(rngs.params(), (width, window), jnp.float32, -bound, bound))
        self.gate = layers.dense_linear(width, width, use_bias=False, rngs=rngs)

    def start(self, batch: int, dtype: jnp.dtype) -> Array:
        width, window = self.kernel.shape
        return jnp.zeros((batch, window - 1, width), dtype)

    def __call__(self, x: Array, earlier: Array, positions: Array | None = None) -> tuple[Array, Array]:
        history, tokens, back = jnp.concatenate([earlier, x], axis=1), x.shape[1], earlier.shape[1]
        taps = (self.kernel[:, k] * history[:, back - k : back - k + tokens] for k in range(back + 1))
        if positions is not None:
            taps = (jnp.where(positions[..., None] >= k, tap, 0) for k, tap in enumerate(taps))
        return x * jax.nn.sigmoid(self.gate(sum(taps, jnp.zeros((), x.dtype)).astype(x.dtype))), history[:, tokens:]


class SparseAutoencoder(nnx.Module):
    """`W_dec z`, where `z` keeps the `k` entries of `W_enc x[t]` with the largest magnitude."""

    def __init__(self, width: int, k: int, *, layers: LayerSpec = DEFAULT_LAYERS, rngs: nnx.Rngs) -> None:
        self.encode, self.decode = (layers.dense_linear(width, width, use_bias=False, rngs=rngs) for _ in range(2))
        self.k = k

    def start(self, batch: int, dtype: jnp.dtype) -> None:
        return None

    def __call__(self, x: Array, _: None, positions: Array | None = None) -> tuple[Array, None]:
        z = self.encode(x)
        _values, largest = lax.top_k(lax.stop_gradient(jnp.abs(z)), self.k)
        kept = jnp.put_along_axis(jnp.zeros_like(z, bool), largest, True, axis=-1, inplace=False)
        return self.decode(jnp.where(kept, z, 0)), None


class SlotMemory(nnx.Module):
    """A memory `M` `[slots, width]` that each token reads, then erases and writes for the tokens after it.

    a = softmax(W_read x[t])
    h = x[t] + a M, the output
    M = M * (1 - outer(a, sigmoid(W_erase h))) + outer(a, tanh(W_write h))
    """

    def __init__(self, width: int, slots: int, *, layers: LayerSpec = DEFAULT_LAYERS, rngs: nnx.Rngs) -> None:
        self.initial = nnx.Param(0.02 * jax.random.normal(rngs.params(), (slots, width), jnp.float32))
        self.read = layers.dense_linear(width, slots, use_bias=False, rngs=rngs)
        self.erase, self.write = (layers.dense_linear(width, width, use_bias=False, rngs=rngs) for _ in range(2))

    def start(self, batch: int, dtype: jnp.dtype) -> Array:
        initial = self.initial[...].astype(jnp.promote_types(dtype, jnp.float32))  # The type that `__call__` returns.
        return jnp.broadcast_to(initial, (batch, *self.initial.shape))

    def __call__(self, x: Array, memory: Array, positions: Array | None = None) -> tuple[Array, Array]:
        dtype = sum_dtype(x)
        # Cast once, outside the loop, so that the weights' gradients sum over the tokens in float32.
        erase, write = (layer.weight[...].astype(dtype) for layer in (self.erase, self.write))

        def step(memory: Array, token: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            x, a, position = token
            if position is not None:
                memory = jnp.where(position[:, None, None] == 0, first, memory)
            h = x + jnp.einsum("bs,bsd->bd", a, memory)
            erased, written = jax.nn.sigmoid(h @ erase.T), jnp.tanh(h @ write.T)
            return memory * (1 - a[..., None] * erased[:, None]) + a[..., None] * written[:, None], h

        first, wide = like_varying((memory.astype(dtype), x.astype(dtype).swapaxes(0, 1)))
        memory, h = lax.scan(
            step, first, (wide, jax.nn.softmax(self.read(wide)), None if positions is None else positions.T)
        )
        return h.swapaxes(0, 1).astype(x.dtype), memory
