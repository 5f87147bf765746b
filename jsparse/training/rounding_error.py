"""How far bfloat16 and 8 bits move a model's predictions. The model passes through one device a block at a time."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.config.model import GPTConfig
from jsparse.kernels import dispatch
from jsparse.layers.linear import ChunkLinear
from jsparse.models.attention import KeysValues
from jsparse.models.gpt import GPT, Block
from jsparse.models.segments import Segments
from jsparse.names import named_leaves, replace_leaves
from jsparse.ops.fp8 import encode_weight, weight_scale_for
from jsparse.parallel.axis import SINGLE

_TOKENS_AT_ONCE = 128


class Tokens(NamedTuple):
    """Rows of text, each array `[rows, length]`."""

    ids: np.ndarray
    segment_ids: np.ndarray
    real: np.ndarray
    """False for padding."""


class EightBits(NamedTuple):
    """What a run would round to 8 bits."""

    matmuls: bool
    weights: bool


class RoundingError(NamedTuple):
    """Each is the mean Kullback-Leibler divergence of a token's predictions, in nats."""

    activations: float
    """Of bfloat16 activations from float32 ones."""
    logits: float
    """Of bfloat16 logits from float32 ones."""
    eight_bits: float
    """Of 8 bits from bfloat16. It is zero if nothing would be rounded to them."""


def rounding_error(
    config: GPTConfig, weights: Mapping[str, np.ndarray], tokens: Tokens, eight_bits: EightBits, device: Any
) -> RoundingError:
    """Run the model in float32, in bfloat16 and in 8 bits side by side. Each weight is read once."""
    jit = functools.partial(
        jax.jit, static_argnums=0, compiler_options=dispatch.compiler_options(device.platform, tuned=False)
    )
    with jax.default_device(device):
        ends = tuple(_Part.of(functools.partial(_without_blocks, config, dtype)) for dtype in ("float32", "bfloat16"))
        outside = jax.device_put({name: weights[name] for name in ends[0].names}, device)
        streams = jit(_embedded)(ends, outside, tokens)
        streams += streams[1:] * any(eight_bits)
        through_block = jit(functools.partial(_through_block, config=config, eight_bits=eight_bits))
        kinds: dict[Any, _Part] = {}
        for layer in range(config.n_layer):
            if (kind := (config.window(layer), config.rotary(layer))) not in kinds:
                kinds[kind] = _Part.of(functools.partial(_block, config, layer))
            block = kinds[kind]
            own = {name: weights[f"blocks.{layer}.{name}"] for name in block.names}
            streams = through_block(block, own, jax.block_until_ready(streams), tokens)
        return RoundingError(*map(float, jit(_compared)(ends, outside, streams, tokens)))


@dataclasses.dataclass(frozen=True)
class _Part:
    """A module without its arrays. Blocks that are alike compare equal, and so share one compiled program."""

    graph: nnx.GraphDef
    state: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, build: Any) -> "_Part":
        return cls(*nnx.split(nnx.eval_shape(build)))

    @property
    def names(self) -> list[str]:
        return list(named_leaves(self.state))

    def bound(self, weights: Mapping[str, Array]) -> Any:
        """Vectors are float32, as they are in a run."""
        held = {name: w if w.ndim > 1 else w.astype(jnp.float32) for name, w in weights.items()}
        return nnx.merge(self.graph, replace_leaves(self.state, held), copy=True)


def _without_blocks(config: GPTConfig, dtype: str) -> GPT:
    one_block = dataclasses.replace(config, n_layer=1, full_attention_layers=(), no_rope_layers=())
    model = GPT(one_block, dtype=dtype, implementation="xla", rngs=nnx.Rngs(0))
    model.blocks = nnx.List([])
    return model


def _block(config: GPTConfig, layer: int) -> Block:
    return Block(config, layer, SINGLE, "xla", ChunkLinear, ChunkLinear, nnx.Rngs(0))


def _segments(tokens: Tokens) -> Segments:
    return Segments.from_ids(tokens.segment_ids, tokens.ids.shape)


def _exact_if_float32(x: Array) -> Any:
    """A context in which float32 matmuls are not rounded, as an accelerator would by default."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


def _embedded(ends: tuple[_Part, ...], weights: Mapping[str, Array], tokens: Tokens) -> list[Array]:
    models = [part.bound(weights) for part in ends]
    return [model.before_blocks(tokens.ids, model.empty_cache(len(tokens.ids)), _segments(tokens)) for model in models]


def _through_block(
    part: _Part,
    weights: Mapping[str, Array],
    streams: list[Array],
    tokens: Tokens,
    *,
    config: GPTConfig,
    eight_bits: EightBits,
) -> list[Array]:
    blocks = [part.bound(weights) for _ in streams]
    for block in blocks[2:]:
        _round_to_eight_bits(block, eight_bits)
    results = []
    for block, x in zip(blocks, streams, strict=True):
        # With a cache, attention is XLA's own. cuDNN's could not load while another thread uses the device.
        empty = jnp.zeros((*x.shape[:2], config.kv_heads, config.head_size), x.dtype)
        with _exact_if_float32(x):
            results.append(block(x, jnp.arange(x.shape[1]), None, KeysValues(empty, empty), _segments(tokens))[0])
    return results


def _round_to_eight_bits(block: Block, eight_bits: EightBits) -> None:
    for _, layer in list(nnx.iter_modules(block)):
        if isinstance(layer, ChunkLinear):
            layer.fp8 = eight_bits.matmuls
            if eight_bits.weights:
                scale = weight_scale_for(layer.weight[...])
                # Without the barrier XLA may drop a cast that is widened again.
                layer.weight = nnx.Param(lax.optimization_barrier(encode_weight(layer.weight[...], scale)))
                layer.weight_scale = nnx.data(nnx.Param(scale))


def _compared(
    ends: tuple[_Part, ...], weights: Mapping[str, Array], streams: list[Array], tokens: Tokens
) -> tuple[Array, ...]:
    wide, narrow = (part.bound(weights) for part in ends)
    hidden = []
    for model, x in zip((wide, narrow, narrow), streams, strict=False):
        with _exact_if_float32(x):
            final, _ = model.after_blocks(x, model.empty_cache(len(x)), _segments(tokens))
        hidden.append(final.reshape(-1, final.shape[-1]))

    def of_token(hidden: list[Array]) -> Array:
        with _exact_if_float32(hidden[0]):
            exact = wide.logits(hidden[0])
        usual = narrow.logits(hidden[1])
        rounded = lax.reduce_precision(usual, 8, 7)  # XLA may skip a cast to bfloat16 and back.
        in_eight_bits = narrow.logits(hidden[2]) if len(hidden) > 2 else usual
        return jnp.stack([_divergence(exact, usual), _divergence(usual, rounded), _divergence(usual, in_eight_bits)])

    divergences = lax.map(of_token, hidden, batch_size=_TOKENS_AT_ONCE)
    return tuple(jnp.mean(divergences, axis=0, where=tokens.real.reshape(-1, 1)))


def _divergence(logits: Array, others: Array) -> Array:
    log_p, log_q = jax.nn.log_softmax(logits), jax.nn.log_softmax(others)
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q))
