"""The language model: a decoder-only Transformer on `ChunkLinear`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jsparse.config.model import GPTConfig
from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.linear import Linear, takes_fp8_input
from jsparse.layers.parallel import VocabularyTable, column_parallel, row_parallel
from jsparse.layers.spec import DEFAULT_LAYERS, LayerSpec
from jsparse.models.attention import Attention
from jsparse.models.delta_net import DeltaNet
from jsparse.models.dropout import dropout, fold_each
from jsparse.models.experts import Experts
from jsparse.models.layer_inputs import LayerInputBranch, LayerInputs
from jsparse.models.norm import Norm, configured_norm
from jsparse.models.optional_blocks import ConvolutionGate, SlotMemory, SparseAutoencoder
from jsparse.models.past import Past, empty_past
from jsparse.models.recomputation import in_tiles, recomputed_from_host
from jsparse.models.segments import Segments
from jsparse.models.stacked_blocks import scan_blocks, unstacked_blocks
from jsparse.models.streamed_blocks import Streaming
from jsparse.ops.activations import geglu, gelu, soft_cap, swiglu, tanh_gelu
from jsparse.ops.cross_entropy import cross_entropy, head_logits, log_probs, token_losses
from jsparse.ops.fp8 import quantize_activation
from jsparse.ops.fp8_activations import Activation, fp8_activation
from jsparse.ops.fused import fuses_gelu, hidden_and_gelu, through_gelu
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split

LinearFactory = Callable[..., Any]

_ACTIVATIONS: dict[str, Any] = {"erf": gelu, "tanh": tanh_gelu}
_GATED_ACTIVATIONS: dict[str, Any] = {
    "silu": swiglu,
    "erf": functools.partial(geglu, gelu),
    "tanh": functools.partial(geglu, tanh_gelu),
}


class Cache(NamedTuple):
    """What the model remembers of the first `length` tokens of each sequence."""

    length: Array
    """A scalar, or `[batch]` where `attention` holds `Slots`."""
    attention: list[Past | None]
    extras: dict[str, Any]


class FeedForward(nnx.Module):
    """With SwiGLU, the rows of `c_fc` are the gate and then the values."""

    def __init__(
        self,
        config: GPTConfig,
        hidden: int,
        axis: Axis,
        implementation: str | None,
        linear: LinearFactory,
        rngs: nnx.Rngs,
    ) -> None:
        width, parts, use_bias = config.n_embd, (hidden,) * (1 + config.use_swiglu), config.has_bias("mlp")
        self.c_fc = linear(width, sum(parts), use_bias=use_bias, split=Split(0, parts), name="mlp.c_fc", rngs=rngs)
        self.c_proj = linear(hidden, width, use_bias=use_bias, split=Split(1, parts[:1]), name="mlp.c_proj", rngs=rngs)
        self.gated, self.axis, self.implementation = config.use_swiglu, axis, implementation
        self.curve = "silu" if config.use_swiglu and config.gate_activation == "silu" else config.gelu

    def __call__(self, x: Any) -> Array:
        if takes_fp8_input(self.c_fc, x) and takes_fp8_input(self.c_proj, x):
            return self._in_fp8(x)
        hidden = column_parallel(self.c_fc, x, self.axis)
        if self._may_fuse_gelu and fuses_gelu(x, hidden):
            return self._with_fused_gelu(x, hidden)
        with jax.named_scope("activation"):
            activated = (_GATED_ACTIVATIONS if self.gated else _ACTIVATIONS)[self.curve](hidden)
        return row_parallel(self.c_proj, activated, self.axis)

    def _in_fp8(self, x: Any) -> Array:
        """One kernel activates and quantises, and another does so for the gradient."""
        hidden = self.c_fc(dataclasses.replace(quantize_activation(self.axis.enter(x)), quantizes_gradient=True))
        kind = Activation(self.curve, self.gated, keeps_result=self.c_proj.keeps_input)
        with jax.named_scope("activation"):
            activated: Any = fp8_activation(hidden, kind, self.implementation)
        return row_parallel(self.c_proj, activated, self.axis)

    @property
    def _may_fuse_gelu(self) -> bool:
        dense = isinstance(self.c_fc, Linear) and isinstance(self.c_proj, Linear)
        plain_gelu = self.curve == "erf" and not self.gated
        return dense and self.c_fc.fusable and plain_gelu and self.implementation in (None, "mosaic")

    def _with_fused_gelu(self, x: Array, hidden: Array) -> Array:
        """The GELU is fused into the first layer's matmul, and its gradient into the second layer's dX."""
        hidden, activated = hidden_and_gelu(hidden, x, self.c_fc.matrix, self.c_fc.bias_value)
        if not self.c_proj.exact_dx:
            return row_parallel(self.c_proj, activated, self.axis)
        y = row_parallel(self.c_proj, jax.lax.stop_gradient(activated), self.axis)
        return through_gelu(y, hidden, self.c_proj.matrix)


class Block(nnx.Module):
    """`ln1` and `ln2` take the inputs of the two branches, and `post_ln1` and `post_ln2` their outputs."""

    def __init__(
        self,
        config: GPTConfig,
        layer: int,
        axis: Axis,
        implementation: str | None,
        linear: LinearFactory,
        mlp_linear: LinearFactory,
        rngs: nnx.Rngs,
        *,
        tile_mlp: bool = False,
    ) -> None:
        before, after = config.norm_placement != "post", config.norm_placement != "pre"
        self.ln1, self.ln2, self.post_ln1, self.post_ln2 = (
            configured_norm(config, implementation) if present else None for present in (before, before, after, after)
        )
        self.kind = config.kind(layer)
        mixer: Any = DeltaNet if self.kind.recurrent else functools.partial(Attention, layer=layer)
        self.attn = mixer(config, axis=axis, implementation=implementation, linear=linear, rngs=rngs)

        def mlp(hidden: int, linear: LinearFactory) -> Any:
            return FeedForward(config, hidden, axis, implementation, linear, rngs)

        self.mlp = (
            Experts(config, axis, implementation, mlp_linear, mlp, rngs)
            if config.n_experts
            else mlp(self.kind.mlp_width, mlp_linear)
        )
        self.dropout_rate, self.parallel, self.tile_mlp = config.dropout, config.parallel_residual, tile_mlp
        self.multiplier, gate = config.residual_multiplier, _ACTIVATIONS[config.gelu]
        self.branch = LayerInputBranch(config, gate, implementation, rngs) if config.layer_input_dim else None
        self.scale = nnx.Param(jnp.ones(1, jnp.float32)) if config.scale_blocks else None

    def __call__(
        self,
        x: Array,
        positions: Array,
        keys: Array | None,
        past: Past | None,
        segments: Segments | None = None,
        total: ArrayLike | None = None,
        layer_input: Array | None = None,
    ) -> tuple[Array, Past | None]:
        """`keys` is `[batch, 2]`, for the attention's dropout and the MLP's.

        A block that borrows keys and values takes as its `past` what their lender has returned for the same tokens.
        """
        attention_keys, mlp_keys = (None, None) if keys is None else (keys[:, 0], keys[:, 1])
        normed, x = _fork(self.ln1, x, self.attn.projection)
        attended, past = self.attn(normed, positions, attention_keys, past, segments, total)
        attended = _scaled(_fork(self.post_ln1, attended)[0], self.multiplier)
        x, parts = x if self.parallel else x + attended, (self.ln2, self.mlp, self.post_ln2)
        fed, x = (in_tiles(lambda *tile: _fed(*tile)[0], parts, x), x) if self.tile_mlp else _fed(parts, x)
        x, fed = x + attended if self.parallel else x, _scaled(fed, self.multiplier)
        x = x + dropout(fed, self.dropout_rate, mlp_keys)
        if self.branch is not None and layer_input is not None:
            x = x + self.branch(x, layer_input)
        return x if self.scale is None else (x * self.scale[...]).astype(x.dtype), past


class GPT(nnx.Module):
    """`model(tokens)` gives logits. The blocks' matrices train in chunks, and everything else densely.

    Parameters are float32. `dtype` is the type of the activations and matmuls: by default bfloat16 on an accelerator
    and float32 on a CPU. `implementation` is the back end of the norms, the GELU and the loss; `None` takes the best on
    the device. `linear(in_features, out_features, use_bias=..., rngs=...)` builds the blocks' linear layers in place of
    `ChunkLinear`, and `mlp_linear` those of the MLPs alone.

    The trainer gives the rest. `layers` says what the linear layers are built as. The table rows of `tuned_tokens` are
    parameters of their own. With `float32_logits`, `loss` keeps its logits in float32, as all other methods do. With
    `trace_once`, blocks that are alike share one trace, which NNX allows only for a model that is merged under `jit`.
    `only_blocks` builds just these blocks, for work on a model a part at a time. `tile_mlp` and `offload_activations`
    are the settings of those names, and `streaming` serves stacks that are offloaded.
    """

    def __init__(
        self,
        config: GPTConfig,
        *,
        dtype: DTypeLike | None = None,
        implementation: str | None = None,
        linear: LinearFactory | None = None,
        mlp_linear: LinearFactory | None = None,
        layers: LayerSpec = DEFAULT_LAYERS,
        tuned_tokens: tuple[int, ...] = (),
        float32_logits: bool = False,
        trace_once: bool = False,
        tile_mlp: bool = False,
        offload_activations: bool = False,
        streaming: Streaming | None = None,
        only_blocks: Sequence[int] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if config.n_experts and (linear or mlp_linear):
            raise ValueError("linear and mlp_linear cannot build the layers of a mixture of experts; leave them out")
        self.config, self.axis, self.implementation = config, layers.shards, implementation
        self.float32_logits, self.trace_once = float32_logits, trace_once
        self.offload_activations, self.streaming = offload_activations, streaming
        self.dtype = jnp.dtype(default_dtype() if dtype is None else dtype)
        width = config.n_embd
        table = functools.partial(
            VocabularyTable,
            rows=config.padded_vocab_size,
            axis=self.axis,
            weight_format=layers.format,
            tuned_ids=tuned_tokens,
        )

        def embeddings(rows: int) -> Array:
            # As a head, a table of unit normals would start with logits of size sqrt(width).
            return (0.02 if config.weight_tying else 1) * jax.random.normal(rngs.params(), (rows, width), jnp.float32)

        self.tok_emb = table(embeddings(config.vocab_size), None)
        self.pos_emb = None if config.use_rope else nnx.Dict(weight=nnx.Param(embeddings(config.positions)))
        if config.layer_input_dim:
            shape = config.vocab_size, config.n_layer * config.layer_input_dim
            rows = config.layer_input_dim**-0.5 * jax.random.normal(rngs.params(), shape, jnp.float32)
            self.layer_emb = table(rows, None, tuned_ids=())
            self.layer_inputs = LayerInputs(config, implementation, rngs)
        factories = _factory(linear, layers), _factory(mlp_linear or linear, layers)
        built = range(config.n_layer) if only_blocks is None else only_blocks
        self.stacks, stood_for = layers.stacks, range(layers.stacks.period, layers.stacks.blocks)
        block = functools.partial(Block, config, tile_mlp=tile_mlp)
        self.blocks: Any = nnx.List(
            [None if i in stood_for else block(i, self.axis, implementation, *factories, rngs) for i in built]
        )

        def optional(block: Callable[..., Any], size: int | None) -> Any:
            return block(width, size, layers=layers, rngs=rngs) if size else None

        self.conv = optional(ConvolutionGate, config.causal_window_size)
        self.sae = optional(SparseAutoencoder, config.sae_k)
        self.memory = optional(SlotMemory, config.ntm_memory_slots)
        self.ln_f = configured_norm(config, implementation)
        self.bridge = layers.dense_linear(width, width, rngs=rngs) if config.use_bridge else None
        if not config.weight_tying:
            head = Linear(width, config.vocab_size, use_bias=config.use_head_bias, rngs=rngs)
            self.lm_head = table(head.weight[...], head.bias_value)

    def __call__(
        self, tokens: ArrayLike, *, dropout_keys: Array | None = None, segment_ids: ArrayLike | None = None
    ) -> Array:
        """Map ids `[batch, tokens]` to float32 logits `[batch, tokens, vocab_size]`.

        `dropout_keys` `[batch]` turn dropout on.
        Each run of equal `segment_ids` `[batch, tokens]` is a sequence that sees no other, with positions from 0.
        """
        segments = None if segment_ids is None else Segments.from_ids(segment_ids, np.shape(tokens))
        return self.logits(self._hidden(tokens, dropout_keys, segments=segments)[0])

    def loss(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        dropout_keys: Array | None = None,
        remat: bool = False,
        segment_ids: ArrayLike | None = None,
        max_segments: int | None = None,
        skip_ignored: bool = False,
    ) -> Array:
        """Sum the cross-entropy over the `targets` `[batch, tokens]` that are not negative.

        `remat` recomputes each block in the backward pass instead of keeping its activations. `max_segments` promises
        that no row has more runs of `segment_ids`, which lets attention skip what lies between them.
        `skip_ignored` leaves the negative targets out of the head, which is faster if they are many.
        """
        segments = None if segment_ids is None else Segments.from_ids(segment_ids, np.shape(tokens), max_segments)
        hidden, _ = self._hidden(tokens, dropout_keys, remat=remat, segments=segments)
        precision = {"fp8": self._head.format.fp8_matmul, "float32_logits": self.float32_logits}
        return self._scored(cross_entropy, hidden, targets, skip_ignored=skip_ignored, **precision)

    def log_probs(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        dropout_keys: Array | None = None,
        remat: bool = False,
        segment_ids: ArrayLike | None = None,
        max_segments: int | None = None,
        skip_ignored: bool = False,
    ) -> Array:
        """Return the log-probabilities `[batch, tokens]` whose negative sum is `loss`, for a loss of another kind."""
        segments = None if segment_ids is None else Segments.from_ids(segment_ids, np.shape(tokens), max_segments)
        hidden, _ = self._hidden(tokens, dropout_keys, remat=remat, segments=segments)
        found = self._scored(log_probs, hidden, targets, skip_ignored=skip_ignored, fp8=self._head.format.fp8_matmul)
        return found.reshape(np.shape(targets))

    def token_losses(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        max_segments: int | None = None,
        skip_ignored: bool = False,
    ) -> tuple[Array, Array]:
        """Return the terms `[batch, tokens]` of `loss` without dropout, and which targets are the likeliest token."""
        segments = None if segment_ids is None else Segments.from_ids(segment_ids, np.shape(tokens), max_segments)
        hidden, _ = self._hidden(tokens, None, segments=segments)
        losses, hits = self._scored(token_losses, hidden, targets, skip_ignored=skip_ignored)
        return losses.reshape(np.shape(targets)), hits.reshape(np.shape(targets))

    def _scored(self, function: Callable[..., Any], hidden: Array, targets: ArrayLike, **options: Any) -> Any:
        return jax.named_call(function, name="head")(
            self.axis.enter(hidden.reshape(-1, hidden.shape[-1])),
            self._head.weight[...],
            self._head.masked_bias(),
            jnp.ravel(targets),
            axis_name=self.axis.name,
            implementation=self.implementation,
            softcap=self.config.logit_softcap,
            patch=self._head.patch(),
            **options,
        )

    def empty_cache(self, batch: int) -> Cache:
        shape = batch, self.config.block_size
        attention: list[Past | None] = [empty_past(self.config, kind, shape, self.dtype) for kind in self.config.kinds]
        return self._no_cache(batch)._replace(attention=attention)

    def extend(self, tokens: ArrayLike, cache: Cache, *, total: ArrayLike | None = None) -> tuple[Array, Cache]:
        """Return the logits `[batch, vocab_size]` after `tokens`, which follow those in `cache`, up to `block_size`.

        With LongRoPE, every token's angles depend on the length of the whole text. `total` gives that, if it is read in
        pieces. A cache must be filled anew once the text outgrows `rope_original_positions`.
        """
        hidden, cache = self._hidden(tokens, None, cache, total=total)
        last = hidden[:, -1]
        if len(last) == 1 and last.dtype.itemsize < 4:  # For a single row, XLA would copy the whole head to float32.
            return self.logits(jax.lax.optimization_barrier(jnp.tile(last, (2, 1))))[:1], cache
        return self.logits(last), cache

    def _hidden(
        self,
        tokens: ArrayLike,
        keys: Array | None,
        cache: Cache | None = None,
        *,
        remat: bool = False,
        segments: Segments | None = None,
        total: ArrayLike | None = None,
    ) -> tuple[Array, Cache]:
        # A row whose segments are counted may hold both answers of a pair, each as long as the context.
        tokens = self._checked(tokens, contexts=1 if segments is None or segments.offsets is None else 2)
        batch, length = tokens.shape
        scanned = self.stacks.blocks if cache is None else 0
        cache = self._no_cache(batch) if cache is None else cache
        positions = jnp.expand_dims(cache.length, -1) + jnp.arange(length, dtype=jnp.int32)
        x = self.before_blocks(tokens, cache, segments)
        if keys is not None:
            keys = fold_each(keys, jnp.arange(2 * len(self.blocks))).reshape(batch, -1, 2)

        run = self._runner(remat=remat, scanned=False)
        run_scanned = self._runner(remat=remat and self.streaming is None, scanned=True)  # Streaming recomputes.
        attention, own_inputs = list(cache.attention), self.inputs_of_blocks(tokens, x)
        if scanned:
            x = scan_blocks(
                lambda block, x, keys, segments: run_scanned(block, x, positions, keys, None, segments, total)[0],
                self.blocks,
                self.stacks,
                x,
                keys,
                segments,
                self.streaming,
            )
        blocks = self.blocks if scanned else unstacked_blocks(self.blocks, self.stacks)
        for i in range(scanned, len(blocks)):
            block, block_keys = blocks[i], None if keys is None else keys[:, i]
            past, own = attention[self.config.kv_layer(i)], own_inputs[i]
            x, attention[i] = run(block, x, positions, block_keys, past, segments, total, own)
        x, extras = self.after_blocks(x, cache, segments)
        return x, Cache(cache.length + length, attention, extras)

    def _runner(self, *, remat: bool, scanned: bool) -> Callable[..., Any]:
        """Return the function that calls a block."""
        run: Callable[..., Any] = Block.__call__
        if remat:
            run = recomputed_from_host(run, scanned=scanned) if self.offload_activations else nnx.remat(run)
        # It is a new function, so that no trace outlives what it has read of the target.
        return nnx.jit(functools.partial(run)) if self.trace_once else run

    def before_blocks(self, tokens: Array, cache: Cache, segments: Segments | None) -> Array:
        """Return the first block's input `[batch, tokens, width]`."""
        x, length = self.tok_emb.embed(tokens, self.dtype), tokens.shape[1]
        if self.config.scale_embeddings:
            x *= self.config.n_embd**0.5
        x = _scaled(x, self.config.embedding_multiplier)
        if self.pos_emb is not None and segments is not None:
            x += self.pos_emb["weight"][...][segments.positions].astype(self.dtype)
        elif self.pos_emb is not None and jnp.ndim(cache.length):
            positions = cache.length[:, None] + jnp.arange(length)
            x += self.pos_emb["weight"][...].at[positions].get(mode="clip").astype(self.dtype)
        elif self.pos_emb is not None:
            x += jax.lax.dynamic_slice_in_dim(self.pos_emb["weight"][...], cache.length, length).astype(self.dtype)
        return x

    def inputs_of_blocks(self, tokens: Array, x: Array) -> Sequence[Array | None]:
        """Return each block's per-layer embedding `[batch, tokens, size]`, if any. `x` is the first block's input."""
        if not self.config.layer_input_dim:
            return [None] * self.config.n_layer
        return jnp.unstack(self.layer_inputs(x, self.layer_emb.embed(tokens, self.dtype)))

    def after_blocks(self, x: Array, cache: Cache, segments: Segments | None) -> tuple[Array, dict[str, Any]]:
        """Return the head's input from the last block's output, and what the optional blocks remember."""
        extras = {}
        for name, extra in self._extras.items():
            x, extras[name] = extra(x, cache.extras[name], None if segments is None else segments.positions)
        x = self.ln_f(x)
        return _scaled(x if self.bridge is None else self.bridge(x), 1 / self.config.logit_divisor), extras

    def empty_extras(self, batch: int) -> dict[str, Any]:
        """Return what the optional blocks remember before the first token."""
        return {name: extra.start(batch, self.dtype) for name, extra in self._extras.items()}

    def _no_cache(self, batch: int) -> Cache:
        return Cache(jnp.int32(0), [None] * len(self.blocks), self.empty_extras(batch))

    def logits(self, hidden: Array) -> Array:
        """Apply the head. The logits are float32, since bfloat16 cannot tell large ones apart."""
        head = self._head
        logits = head_logits(hidden, head.weight[...], head.masked_bias(), head.patch(), sum_dtype(hidden))
        return soft_cap(logits[..., : self.config.vocab_size], self.config.logit_softcap)

    @property
    def _head(self) -> VocabularyTable:
        return self.tok_emb if self.config.weight_tying else self.lm_head

    @property
    def _extras(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("conv", "sae", "memory") if getattr(self, name) is not None}

    def _checked(self, tokens: ArrayLike, contexts: int) -> Array:
        array, config = jnp.asarray(tokens), self.config
        if (
            array.ndim != 2
            or not jnp.issubdtype(array.dtype, jnp.integer)
            or not 0 < array.shape[1] <= contexts * config.block_size
        ):
            raise ValueError(
                f"tokens must be integers [batch, 1 to {config.block_size}], not {array.dtype}{list(array.shape)}"
            )
        if not isinstance(tokens, jax.core.Tracer) and not 0 <= np.min(tokens) <= np.max(tokens) < config.vocab_size:
            raise ValueError(f"tokens must lie in [0, {config.vocab_size}), not {np.min(tokens)} to {np.max(tokens)}")
        return array


def default_dtype() -> DTypeLike:
    return jnp.float32 if dispatch.target()[0] == "cpu" else jnp.bfloat16


def _factory(custom: LinearFactory | None, layers: LayerSpec) -> LinearFactory:
    """Only our own layers can be split among shards."""
    return layers.block_linear if custom is None else lambda *sizes, split, name, **options: custom(*sizes, **options)


def _scaled(x: Array, factor: float) -> Array:
    """Multiply in float32, since bfloat16 would round the factor itself."""
    return x if factor == 1 else (x.astype(sum_dtype(x)) * factor).astype(x.dtype)


def _fed(parts: tuple[Norm | None, Any, Norm | None], x: Array) -> tuple[Array, Array]:
    """Return the result of an MLP between its norms, and `x` as the first of them passes it on."""
    before, mlp, after = parts
    normed, x = _fork(before, x, mlp.c_fc)
    return _fork(after, mlp(normed))[0], x


def _fork(norm: Norm | None, x: Array, reader: Any = None) -> tuple[Any, Array]:
    return (x, x) if norm is None else norm.fork(x, fp8=takes_fp8_input(reader, x))
