"""Predicting the next token with our `GPT`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.checks import divisors
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution
from jsparse.data.batches import Batch, Examples, in_order
from jsparse.data.packing import PackedBatch
from jsparse.layers.linear import Linear
from jsparse.layers.parallel import TUNED_ROWS
from jsparse.layers.spec import LayerSpec
from jsparse.models.attention import LONGEST_WHOLE
from jsparse.models.footprint import Footprint
from jsparse.models.gpt import GPT
from jsparse.models.stacked_blocks import stacks_of
from jsparse.models.streamed_blocks import Streaming
from jsparse.names import dotted, named_leaves
from jsparse.tasks.task import Initializer, Roles, Task


class LanguageTask(Task):
    """`length` is the tokens in a row, if fewer than the model's context. With `max_segments`, rows are packed.

    The table rows of `tuned_tokens` are parameters of their own, which always train. `long_batches` gives the lengths
    of the batches that have longer rows, each with the share of its rows that it uses. With `skip_ignored`, the
    head leaves out the tokens that carry no loss.
    """

    shardable, user_built = True, False
    takes_log_probs = False
    """Whether the loss is made of `GPT.log_probs`, whose logits are float32."""

    def __init__(
        self,
        config: GPTConfig,
        length: int | None = None,
        max_segments: int | None = None,
        tuned_tokens: tuple[int, ...] = (),
        long_batches: Mapping[int, Fraction] | None = None,
        *,
        skip_ignored: bool = False,
    ) -> None:
        self.long_batches = long_batches or {}
        if jax.process_count() > 1:  # Each process has read its own rows, so none of them can be dropped.
            self.long_batches = dict.fromkeys(self.long_batches, Fraction(1))
        self.max_segments, self.tuned_tokens, self.skip_ignored = max_segments, tuned_tokens, skip_ignored
        self.config, self.tokens_in_row = config, length or config.block_size
        self.matmul_width, self.stacks = config.n_embd, stacks_of(config)
        self._kv_heads = math.gcd(*(kind.kv_heads for kind in config.kinds))
        self.most_shards = math.gcd(self._kv_heads, config.mlp_width, config.shared_expert_size)

    @property
    def weights(self) -> Mapping[str, Any]:
        return {}

    def check_shards(self, shards: int) -> None:
        if self.most_shards % shards:
            raise ValueError(
                f"`tensor_parallel` {shards} must divide the {self._kv_heads} key/value heads and the MLP's "
                f"width {self.config.mlp_width}; use one of {divisors(self.most_shards)}"
            )

    def check_chunk_size(self, chunk_size: int, shards: int) -> None:
        model, widths = self.config, []
        if model.n_experts:
            raise ValueError("a mixture of experts cannot train in chunks; give `method` window or `lora`")
        for kind in model.kinds:
            if shards == 1:
                widths += [model.n_embd, sum(kind.parts), kind.mlp_width * (1 + model.use_swiglu)]
                widths += [kind.mixed_width] if kind.recurrent else []
            else:  # No chunk may lie across two shards, and a shard holds a piece of each of q, k, v, gate and values.
                widths += [width // shards for width in (*kind.parts, kind.mlp_width)]
            if model.n_embd != kind.parts[0]:
                widths.append(model.n_embd)
        common = math.gcd(*widths)
        if common % chunk_size:
            where = (
                "the layers' widths" if shards == 1 else f"the widths on each of the `tensor_parallel` {shards} shards"
            )
            raise ValueError(
                f"`chunk_size` {chunk_size} does not divide {where} ({', '.join(map(str, sorted(set(widths))))}); "
                f"use one of {divisors(common)}"
            )

    def build(self, layers: LayerSpec, execution: Execution, **factories: Any) -> GPT:
        return GPT(
            self.config,
            dtype=None if execution.dtype == "auto" else execution.dtype,
            implementation=execution.backend,
            layers=layers,
            tuned_tokens=self.tuned_tokens,
            float32_logits=execution.float32_logits,
            trace_once=True,
            tile_mlp=execution.tile_mlp,
            offload_activations=execution.offload_activations,
            streaming=Streaming(execution.grad_accum, execution.offload_activations) if execution.offloads else None,
            rngs=nnx.Rngs(0),
            **factories,
        )

    def roles(self, model: GPT) -> Roles:
        names = named_leaves(nnx.state(model)).keys()
        paths = [path for path, module in nnx.iter_modules(model.blocks) if isinstance(module, Linear)]
        linear = {dotted("blocks", *path, name) for path in paths for name in ("weight", "bias")}
        return Roles(
            frozenset(name for name in names if name.startswith(("tok_emb.", "pos_emb.", "layer_emb.", "lm_head."))),
            # An embedding's gradient is a long sum, so it stays in float32, also where it is the head too.
            frozenset((linear | {"lm_head.weight"}) & names),
            model.dtype,
            jnp.dtype(jnp.bfloat16),
            self.most_shards,
            frozenset(name for name in names if name.endswith(TUNED_ROWS)),
        )

    def initializers(self, model: GPT) -> Iterator[Initializer]:
        """One program initialises a block, and runs for each of those shapes. One for all would compile too slowly."""

        def init(key: Any, layer: int) -> dict[str, Array]:
            return named_leaves(nnx.state(GPT(self.config, dtype=model.dtype, only_blocks=[layer], rngs=nnx.Rngs(key))))

        drawn_names = functools.cache(lambda layer: list(jax.eval_shape(lambda: init(0, layer))))

        def names(layer: int, *, inside: bool) -> list[str]:
            return [name for name in drawn_names(layer) if name.startswith("blocks.") == inside]

        def init_outside(key: Array, _: Array) -> list[Array]:
            return list(map(init(jax.random.split(key)[0], 0).__getitem__, names(0, inside=False)))

        @functools.cache
        def init_like(layer: int) -> Callable[[Array, Array], list[Array]]:
            def init_block(key: Array, index: Array) -> list[Array]:
                drawn = init(jax.random.fold_in(jax.random.split(key)[1], index), layer)
                return [drawn[name] for name in names(layer, inside=True)]

            return init_block

        yield Initializer(names(0, inside=False), init_outside, 0)
        shapes = [kind._replace(window=None, rotary=None) for kind in self.config.kinds]
        for index, first in enumerate(map(shapes.index, shapes)):
            own = [name.replace("blocks.0.", f"blocks.{index}.") for name in names(first, inside=True)]
            yield Initializer(own, init_like(first), index)

    def batch_shapes(self, rows: int) -> Batch | PackedBatch:
        tokens: Any = jax.ShapeDtypeStruct((rows, self.tokens_in_row), jnp.int32)
        return Batch(tokens, tokens) if self.max_segments is None else PackedBatch(tokens, tokens, tokens)

    def completed(self, batch: Any) -> Any:
        """Return a batch of the data, or of ordinary text, in the form of `batch_shapes`."""
        return batch

    def used_share(self, batch: Batch | PackedBatch) -> Fraction:
        return self.long_batches.get(batch.inputs.shape[-1], Fraction(1))

    def batches(self, held_out: Examples, batch_size: int, rows: slice) -> Iterator[Batch]:
        return in_order(held_out, batch_size, rows)

    def loss(
        self, model: GPT, batch: Batch | PackedBatch, keys: Array, *, remat: bool
    ) -> tuple[Array, dict[str, Array]]:
        return model.loss(batch.inputs, batch.targets, dropout_keys=keys, remat=remat, **self._options(batch)), {}

    def losses(self, model: GPT, batch: Batch | PackedBatch) -> tuple[Array, dict[str, Array]]:
        losses, hits = model.token_losses(batch.inputs, batch.targets, **self._options(batch))
        return losses, {"token_accuracy": hits.sum(dtype=jnp.int32)}

    def real_tokens(self, batch: Batch | PackedBatch) -> Array:
        """Padding is what follows a row's last target."""
        return jax.lax.cummax(jnp.asarray(batch.targets), axis=1, reverse=True) >= 0

    def _options(self, batch: Any) -> dict[str, Any]:
        ids = getattr(batch, "segment_ids", None)
        return {"segment_ids": ids, "max_segments": self.max_segments, "skip_ignored": self.skip_ignored}

    def count(self, batch: Batch) -> Array:
        return jnp.sum(batch.targets >= 0, dtype=jnp.int32)

    def activation_bytes(self, model: GPT, rows: int, execution: Execution, inputs_kept: float) -> tuple[int, int]:
        passes = self._footprints(model, rows, execution, inputs_kept)
        return max(one.on_device() for one in passes), max(one.on_host() for one in passes)

    def loops_over_long_rows(self, model: GPT, execution: Execution) -> bool:
        long = [one for one in self._footprints(model, 1, execution, 1) if one.length > LONGEST_WHOLE]
        return execution.tile_mlp or any(one.attends_in_tiles(kind) for one in long for kind in self.config.kinds)

    def _footprints(self, model: GPT, rows: int, execution: Execution, inputs_kept: float) -> list[Footprint]:
        """Return one for each shape of a micro-batch."""
        shapes = [(math.ceil(rows * share), length) for length, share in self.long_batches.items()]
        others = self.max_segments, inputs_kept, model.float32_logits or self.takes_log_probs
        return [Footprint(model, execution, n, length, *others) for n, length in [(rows, self.tokens_in_row), *shapes]]
