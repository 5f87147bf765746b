"""Gated DeltaNet, which takes the place of attention in some blocks. It is split by head under tensor parallelism."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jsparse.config.model import GPTConfig
from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.xla.short_convolution import Part, heads_after
from jsparse.layers.linear import Linear, takes_fp8_input
from jsparse.layers.parallel import row_parallel
from jsparse.models.norm import Norm
from jsparse.models.segments import Segments
from jsparse.ops.delta_rule import gated_delta_rule
from jsparse.ops.fp8 import quantize_by_token, unquantized
from jsparse.ops.short_convolution import convolved_heads
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split, SplitModule


class Recurrence(NamedTuple):
    """What a layer remembers of each sequence, however long that is."""

    state: Array
    """`[batch, value heads, key size, value size]`, at least in float32."""
    recent: Array
    """`[batch, taps - 1, channels]`: the convolution's last inputs."""

    @classmethod
    def empty(cls, config: GPTConfig, batch: int, dtype: DTypeLike, shards: int = 1) -> Self:
        heads, channels = config.linear_value_heads // shards, sum(config.linear_widths) // shards
        recent = jnp.zeros((batch, config.linear_conv_size - 1, channels), dtype)
        return cls(jnp.zeros((batch, heads, config.linear_key_dim, config.linear_value_dim), sum_dtype(recent)), recent)


class RecurrentSlots(NamedTuple):
    """A `Recurrence` for each slot of a cache. No two rows of a batch may have the same slot."""

    state: Array
    recent: Array
    slot: Array
    """int32 `[batch]`: the slot of each row. A row whose slot is past the last is idle, and writes nothing."""
    real: Array | None
    """int32 `[batch]`: how many of each row's tokens are remembered. The others are padding. `None` means all."""

    def read(self, is_new: Array) -> Recurrence:
        """Return what the rows' slots hold. A row that `is_new` forgets the slot's last text."""
        held = (part.at[self.slot].get(mode="clip") for part in (self.state, self.recent))
        return Recurrence(*(jax.vmap(jnp.where, (0, None, 0))(is_new, 0, part) for part in held))

    def written(self, rows: Recurrence) -> Self:
        state, recent = (part.at[self.slot].set(new, mode="drop") for part, new in zip(self[:2], rows, strict=True))
        return self._replace(state=state, recent=recent)


class DeltaNet(SplitModule):
    """The rows of `c_qkv` are all of q, then k, then v, each head by head. `c_gate` gives the gate on the output.

    The rows of `steering` give how much each head writes, and then its step. Its state decays by `exp(-rate * step)`.
    """

    def __init__(
        self, config: GPTConfig, *, axis: Axis, implementation: str | None, linear: Callable[..., Any], rngs: nnx.Rngs
    ) -> None:
        width, heads, parts = config.n_embd, config.linear_value_heads, config.linear_widths
        linear, values = functools.partial(linear, use_bias=False, rngs=rngs), parts[2]
        self.c_qkv = linear(width, sum(parts), split=Split(0, parts), name="attn.c_qkv")
        self.c_gate = linear(width, values, split=Split(0, (values,)), name="attn.c_gate")
        self.c_out = linear(values, width, split=Split(1, (values,)), name="attn.c_out")
        # This one is tiny and steers the whole memory, so it is neither quantised nor adapted.
        self.steering = Linear(width, 2 * heads, use_bias=False, split=Split(0, (heads, heads)), rngs=rngs)
        taps, bound = (sum(parts), 1, config.linear_conv_size), config.linear_conv_size**-0.5
        self.conv = nnx.Param(jax.random.uniform(rngs.params(), taps, jnp.float32, -bound, bound))
        self.log_rate = nnx.Param(jnp.log(jax.random.uniform(rngs.params(), (heads,), jnp.float32, 1, 16)))
        self.step_bias = nnx.Param(jax.random.uniform(rngs.params(), (heads,), jnp.float32, -7, -2))
        self.norm = Norm(
            config.linear_value_dim, centred=False, eps=config.norm_eps, axis=axis, implementation=implementation
        )
        self.config, self.axis, self.implementation = config, axis, implementation

    def splits(self) -> dict[str, Split]:
        by_head = Split(0, (self.config.linear_value_heads,))
        return {"conv": Split(0, self.config.linear_widths), "log_rate": by_head, "step_bias": by_head}

    @property
    def projection(self) -> Any:
        """A layer that reads the input."""
        return self.c_qkv

    def __call__(
        self,
        x: Any,
        positions: Array,
        keys: Array | None,
        past: Recurrence | RecurrentSlots | None,
        segments: Segments | None = None,
        total: ArrayLike | None = None,
    ) -> tuple[Array, Recurrence | RecurrentSlots | None]:
        """It takes the arguments of `Attention`. With `segments`, each sequence begins with an empty memory."""
        x = self.axis.enter(x)
        inputs = self.c_qkv(x), self.c_gate(x), self.steering(unquantized(x))
        mixed: Any
        if isinstance(past, RecurrentSlots):
            mixed, rows = self._mix(inputs, past.read(positions[:, 0] == 0), None, past.real)
            past = past.written(rows)
        elif past is not None:
            mixed, past = self._mix(inputs, past, segments)
        else:
            # The backward pass mixes again, or it would keep many times as much as the projections.
            mixed = jax.checkpoint(lambda inputs: self._mix(inputs, None, segments)[0])(inputs)
        if takes_fp8_input(self.c_out, mixed):
            mixed = quantize_by_token(mixed, self.implementation)
        return row_parallel(self.c_out, mixed, self.axis), past

    @jax.named_scope("attention")
    def _mix(
        self, inputs: tuple[Array, ...], past: Recurrence | None, segments: Segments | None, real: Array | None = None
    ) -> tuple[Array, Any]:
        qkv, output_gate, steering = inputs
        config, dtype, wide = self.config, qkv.dtype, sum_dtype(qkv)
        (q, k, v), recent = self._heads(qkv, None if past is None else past.recent, segments, real)
        q, k = (part.repeat(config.linear_value_heads // config.linear_key_heads, axis=2) for part in (q, k))

        writes, steps = jnp.split(steering.astype(wide), 2, axis=-1)
        beta = jax.nn.sigmoid(writes)
        log_decay = -jnp.exp(self.log_rate[...].astype(wide)) * jax.nn.softplus(steps + self.step_bias[...])
        if real is not None:
            is_real = (jnp.arange(q.shape[1]) < real[:, None])[..., None]
            beta, log_decay = jnp.where(is_real, beta, 0), jnp.where(is_real, log_decay, 0)
        begins = None if segments is None else segments.positions == 0
        state = (past or Recurrence.empty(config, len(qkv), dtype, self.axis.size)).state
        y, state = gated_delta_rule(q, k, v, log_decay, beta, state, begins, self.implementation)
        mixed = self.norm(y).reshape(output_gate.shape) * jax.nn.silu(output_gate.astype(wide))
        return mixed.astype(dtype), None if recent is None else Recurrence(state, recent)

    def _heads(
        self, x: Array, recent: Array | None, segments: Segments | None, real: Array | None
    ) -> tuple[list[Array], Array | None]:
        """Make q, k and v of `x` `[batch, tokens, channels]`. With `recent`, return the last inputs too."""
        config, taps, places = self.config, self.conv[:, 0].T, None if segments is None else segments.positions
        keys = functools.partial(Part, config.linear_key_heads // self.axis.size, config.linear_key_dim)
        values = Part(config.linear_value_heads // self.axis.size, config.linear_value_dim, None)
        parts = keys(config.linear_key_dim**-0.5), keys(1), values
        if recent is None:
            return convolved_heads(x, taps, places, parts, self.implementation), None
        history = jnp.concatenate([recent, x], axis=1)
        qkv = heads_after(history, taps, places, parts)
        if real is None:
            return qkv, history[:, x.shape[1] :]
        last = real[:, None] + jnp.arange(recent.shape[1])
        return qkv, jnp.take_along_axis(history, last[..., None], axis=1, mode="clip")
