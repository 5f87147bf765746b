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
from jsparse.io.tensors import read_ahead
from jsparse.kernels import dispatch
from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.linear import quantized_formats
from jsparse.layers.spec import LayerSpec
from jsparse.models.gpt import GPT, Block
from jsparse.models.past import empty_past
from jsparse.models.segments import Segments
from jsparse.names import named_leaves, replace_leaves
from jsparse.parallel.axis import SINGLE

_TOKENS_AT_ONCE = 128


class Tokens(NamedTuple):
    """Rows of text, each array `[rows, length]`."""

    ids: np.ndarray
    segment_ids: np.ndarray
    real: np.ndarray
    """False for padding."""


class RoundingError(NamedTuple):
    """Each is the mean Kullback-Leibler divergence of a token's predictions, in nats."""

    activations: float
    """The divergence of bfloat16 activations from float32 ones."""
    logits: float
    """That of bfloat16 logits from float32 ones."""
    eight_bits: float
    """That of 8 bits from bfloat16. It is zero if nothing would be rounded to them."""


def rounding_error(
    config: GPTConfig, weights: Mapping[str, np.ndarray], tokens: Tokens, weight_format: WeightFormat, device: Any
) -> RoundingError:
    """Run the model in float32, in bfloat16 and in `weight_format` side by side. Each weight is read once."""
    jit = functools.partial(
        jax.jit, static_argnums=0, compiler_options=dispatch.compiler_options(device.platform, tuned=False)
    )
    with jax.default_device(device):
        ends = tuple(_Part.of(functools.partial(_without_blocks, config, dtype)) for dtype in ("float32", "bfloat16"))
        outside = jax.device_put({name: weights[name] for name in ends[0].names}, device)
        streams, layer_inputs = jit(_embedded)(ends, outside, tokens)
        formats = [PLAIN, PLAIN]
        if weight_format != PLAIN:
            formats.append(weight_format)
            streams, layer_inputs = [*streams, streams[1]], [*layer_inputs, layer_inputs[1]]
        through_block = jit(functools.partial(_through_block, config=config))
        kinds = {
            kind: tuple(_Part.of(functools.partial(_block, config, config.kinds.index(kind), each)) for each in formats)
            for kind in dict.fromkeys(config.kinds)
        }
        names = [kinds[kind][0].names for kind in config.kinds]
        read = read_ahead(weights, [f"blocks.{layer}.{name}" for layer, own in enumerate(names) for name in own])
        lent: dict[int, list[Any]] = {}
        for layer, kind in enumerate(config.kinds):
            own = {name: next(read)[1] for name in names[layer]}
            pasts = lent.get(config.kv_layer(layer), [None] * len(formats))
            given = [(past, inputs[layer]) for past, inputs in zip(pasts, layer_inputs, strict=True)]
            streams, lent[layer] = through_block(kinds[kind], own, jax.block_until_ready(streams), given, tokens)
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
    return GPT(config, dtype=dtype, implementation="xla", only_blocks=(), rngs=nnx.Rngs(0))


def _block(config: GPTConfig, layer: int, weight_format: WeightFormat) -> Block:
    linear = LayerSpec(weight_format).block_linear
    return Block(config, layer, SINGLE, "xla", linear, linear, nnx.Rngs(0))


def _segments(tokens: Tokens) -> Segments:
    return Segments.from_ids(tokens.segment_ids, tokens.ids.shape)


def _exact_if_float32(x: Array) -> Any:
    """In this context float32 matmuls are not rounded, as an accelerator would by default."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


def _embedded(ends: tuple[_Part, ...], weights: Mapping[str, Array], tokens: Tokens) -> tuple[list[Any], list[Any]]:
    """Return for each of `ends` the first block's input, and each block's per-layer embedding."""
    streams, layer_inputs = [], []
    for model in (part.bound(weights) for part in ends):
        streams.append(model.before_blocks(tokens.ids, model.empty_cache(len(tokens.ids)), _segments(tokens)))
        with _exact_if_float32(streams[-1]):
            layer_inputs.append(model.inputs_of_blocks(tokens.ids, streams[-1]))
    return streams, layer_inputs


def _through_block(
    parts: tuple[_Part, ...],
    weights: Mapping[str, Array],
    streams: list[Array],
    given: list[tuple[Any, Array | None]],
    tokens: Tokens,
    *,
    config: GPTConfig,
) -> tuple[list[Array], list[Any]]:
    """Return the block's results, and what it lends. `given` is what it borrows, and its per-layer embedding."""
    results, lent = [], []
    for part, x, (borrowed, layer_input) in zip(parts, streams, given, strict=True):
        block = part.bound(_encoded(weights, part))
        # With a cache, attention is XLA's own. cuDNN's could not load while another thread uses the device.
        past = borrowed or empty_past(config, block.kind, x.shape[:2], x.dtype)
        with _exact_if_float32(x):
            y, past = block(x, jnp.arange(x.shape[1]), None, past, _segments(tokens), None, layer_input)
        results.append(y)
        lent.append(past if block.kind.lends else None)
    return results, lent


def _encoded(weights: Mapping[str, Array], part: _Part) -> dict[str, Array]:
    encoded = dict(weights)
    for name, weight_format in sorted(quantized_formats(nnx.merge(part.graph, part.state)).items()):
        scale = weight_format.scale_of(name)
        encoded[scale] = weight_format.choose_scale(weights[name])
        # Without the barrier XLA may drop a cast that is widened again.
        encoded[name] = lax.optimization_barrier(weight_format.encode(weights[name], encoded[scale]))
    return encoded


def _compared(
    ends: tuple[_Part, ...], weights: Mapping[str, Array], streams: list[Array], tokens: Tokens
) -> tuple[Array, ...]:
    wide, narrow = (part.bound(weights) for part in ends)
    hidden = []
    for model, x in zip((wide, narrow, narrow), streams, strict=False):
        with _exact_if_float32(x):
            final, _ = model.after_blocks(x, model.empty_cache(len(x)), _segments(tokens))
        hidden.append(_in_tiles(final.reshape(-1, final.shape[-1])))

    def of_tile(hidden: list[Array]) -> Array:
        with _exact_if_float32(hidden[0]):
            exact = wide.logits(hidden[0])
        usual = narrow.logits(hidden[1])
        rounded = lax.reduce_precision(usual, 8, 7)  # XLA may skip a cast to bfloat16 and back.
        in_eight_bits = narrow.logits(hidden[2]) if len(hidden) > 2 else usual
        pairs = (exact, usual), (usual, rounded), (usual, in_eight_bits)
        return jnp.stack([_divergence(*pair) for pair in pairs], axis=1)

    # Under `vmap`, the head would be widened once for each token.
    return tuple(jnp.mean(lax.map(of_tile, hidden), axis=(0, 1), where=_in_tiles(tokens.real.reshape(-1, 1))))


def _in_tiles(rows: Any) -> Array:
    """Cut `[tokens, width]` into tiles of tokens. Zeros fill the last."""
    return jnp.pad(rows, ((0, -len(rows) % _TOKENS_AT_ONCE), (0, 0))).reshape(-1, _TOKENS_AT_ONCE, rows.shape[1])


def _divergence(logits: Array, others: Array) -> Array:
    log_p, log_q = jax.nn.log_softmax(logits), jax.nn.log_softmax(others)
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)
