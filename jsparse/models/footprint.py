"""The most that a model holds for a micro-batch in training, beside its weights and their gradients.

The counts are of numbers in the activations' type, and follow the buffers that XLA assigns for an H100.
"""

import dataclasses
import math

from jsparse.config.blocks import BlockKind
from jsparse.config.training import Execution
from jsparse.kernels import ragged_attention
from jsparse.kernels.choice import grouped_backend_name
from jsparse.layers.formats import PLAIN
from jsparse.models import attention, recomputation
from jsparse.models.experts import held_by_experts
from jsparse.models.gpt import GPT
from jsparse.ops.attention import takes_heads
from jsparse.ops.delta_rule import CHUNK
from jsparse.ops.token_tiles import count_tiles

_SMALL_ARRAYS = 1.04
"""The counts leave out workspaces, statistics and the gaps between buffers."""
_EXPERTS = 1.4
"""Their count leaves out short-lived arrays too."""


@dataclasses.dataclass(frozen=True)
class Footprint:
    """A pass of `model` over `rows` of `length` tokens, which hold up to `segments` records if they are packed.

    `inputs_kept` is the share of a linear layer's input that dW needs.
    """

    model: GPT
    execution: Execution
    rows: int
    length: int
    segments: int | None
    inputs_kept: float
    float32_logits: bool

    def on_device(self) -> int:
        """Count the bytes at the peak, which comes in the head or as the last block goes backward."""
        config, execution, kinds = self.model.config, self.execution, self.model.config.kinds
        if execution.recomputes:
            waiting: float = config.n_layer * (3 * config.layer_input_dim + self._inputs_on_device)
            waiting += sum(2 * kind.kv_heads * kind.head_size for kind in kinds if kind.lends)
            working = max(self._kept(kind) + self._passing(kind) for kind in set(kinds))
        else:
            waiting, working = sum(map(self._kept, kinds)), max(map(self._passing, set(kinds)))
        passing = self._tokens * working + self._copied_weights + self._streamed
        passing = max(passing, self._head)
        numbers = self._tokens_in_pass * waiting + self._experts + passing
        return int(_SMALL_ARRAYS * numbers * self.model.dtype.itemsize)

    def on_host(self) -> int:
        """Count the bytes of the blocks' inputs that wait on the host."""
        config = self.model.config
        offloaded = config.n_layer * (config.n_embd - self._inputs_on_device)
        return self._tokens_in_pass * offloaded * self.model.dtype.itemsize

    def attends_in_tiles(self, kind: BlockKind) -> bool:
        """Tell whether the attention of these blocks is a loop over tiles of queries."""
        if self._kernel(kind) == "cudnn":
            return self.segments is not None and self.length > attention.LONGEST_WHOLE
        config = self.model.config
        special = attention.always_tiled(config.attention_softcap, kind.window, config.attention_sinks, kind.head_size)
        tiled = self.length > attention.LONGEST_WHOLE or (special and not config.attention_dropout)
        return tiled and self._kernel(kind) == "xla"

    @property
    def _tokens(self) -> int:
        return self.rows * self.length

    @property
    def _tokens_in_pass(self) -> int:
        """Offloaded blocks take the micro-batches in turn, and the rest of the model takes them all at once."""
        return self._tokens * self.execution.grad_accum // self.execution.passes

    @property
    def _streamed(self) -> int:
        """Count the whole pass's input and gradients beside a micro-batch's, and the input that is under way."""
        arrays = 3 * (self._tokens_in_pass > self._tokens) + self.execution.offload_activations
        return self.execution.offloads * arrays * self._tokens_in_pass * self.model.config.n_embd

    @property
    def _shards(self) -> int:
        return self.model.axis.size

    @property
    def _float32(self) -> float:
        return 4 / self.model.dtype.itemsize

    @property
    def _inputs_on_device(self) -> int:
        return 0 if self.execution.offload_activations else self.model.config.n_embd

    @property
    def _mlp_share(self) -> float:
        """The share of the tokens that an MLP runs on at a time."""
        return 1 / math.ceil(self._tokens / recomputation.MLP_TILE) if self.execution.tile_mlp else 1

    @property
    def _tiles_mlp(self) -> bool:
        """Whether the MLP keeps nothing between its tiles. A single tile saves a recomputed block nothing."""
        return self._mlp_share < 1 or (self.execution.tile_mlp and not self.execution.recomputes)

    def _kernel(self, kind: BlockKind) -> str:
        """Name what mixes the tokens of these blocks."""
        config, dtype = self.model.config, self.model.dtype
        if kind.recurrent:
            return "delta rule"
        if config.attention_dropout or config.attention_softcap:
            return "xla"
        seen = 0 if self.segments else min(self.length, kind.window or self.length)
        if takes_heads(kind.head_size, dtype, seen, self.model.implementation):
            return "own"
        if config.attention_sinks or not attention.suits_cudnn(self.length, kind.head_size, dtype):
            return "xla"
        return "ragged" if ragged_attention.takes_rows(self.length, self.segments or 0) else "cudnn"

    def _kept(self, kind: BlockKind) -> float:
        """Count for a token what a block keeps: each norm's input and output, q, k, v and the attention's result."""
        config, share = self.model.config, self.inputs_kept
        width, mixed, keys = config.n_embd, kind.mixed_width, 0 if kind.borrows else kind.kv_heads * kind.head_size
        whole, split = 2 * (1 + share) * width, sum(kind.parts) + mixed + share * mixed
        if config.norm_placement == "sandwich":
            whole += 2 * width
        if config.layer_input_dim:
            whole += width + 4 * config.layer_input_dim
        if config.attention_gate or kind.recurrent:  # The result is kept before its gate too.
            split += mixed
        if not kind.recurrent:
            split += config.use_qk_norm * (mixed + keys) + config.use_v_norm * keys
        if self._kernel(kind) == "xla" and self.attends_in_tiles(kind):
            split += 2 * keys * (self._float32 - 1)
        elif self.attends_in_tiles(kind):  # cuDNN's result is kept tile by tile too.
            split += mixed
        elif self._kernel(kind) == "xla":  # The probabilities in float32, and as they are rounded or dropped.
            split += config.n_head * self.length * (self._float32 + (self._float32 > 1 or config.attention_dropout > 0))
        return whole + (split + (0 if self._tiles_mlp else self._kept_by_mlp(kind))) / self._shards

    def _kept_by_mlp(self, kind: BlockKind) -> float:
        """Count two arrays of its width, and a window's copy. GeGLU keeps its values too."""
        window = self.inputs_kept if self.inputs_kept < 1 else 0
        return (2 + window + (self.model.config.gate_activation == "gelu")) * kind.mlp_width

    def _passing(self, kind: BlockKind) -> float:
        """Count for a token the gradients and workspaces that a block holds while it goes backward."""
        config, kernel = self.model.config, self._kernel(kind)
        in_int8 = self.model.tok_emb.format.scales_rows  # Its matmuls write 32 bits, and its inputs are rotated.
        mlp = (11 if in_int8 else 3) * kind.mlp_width + (self._kept_by_mlp(kind) if self._tiles_mlp else 0)
        mlp, mixer = self._mlp_share * mlp, (8.0 if in_int8 else 6.0) * kind.mixed_width
        if kind.recurrent:  # It computes each chunk's state and matrices again.
            keys, values = config.linear_key_dim, config.linear_value_dim
            wide = 2 * keys * values / CHUNK + 8 * CHUNK + 5 * (keys + values)
            mixer += config.linear_value_heads * wide * self._float32
        elif kernel == "ragged":
            mixer += (self.segments or 0) * kind.mixed_width * self._float32
        elif kernel == "xla":
            seen = min(self.length, attention.QUERY_TILE + (kind.window or self.length)) / self.length
            scores = attention.QUERY_TILE * seen if self.attends_in_tiles(kind) else self.length
            mixer += 3 * config.n_head * scores * self._float32
        elif kernel == "cudnn" and self.segments:  # The mask, and in some versions of JAX its gradient.
            mixer += 2 * self._shards * (attention.FUSED_QUERY_TILE if self.attends_in_tiles(kind) else self.length)
        return 2 * config.n_embd + max(mlp, mixer) / self._shards

    @property
    def _copied_weights(self) -> float:
        """A block's matrices are copied when they are cut out of a stack, widened, or turned for an 8-bit matmul."""
        config, weight_format = self.model.config, self.model.tok_emb.format
        if not (self.model.stacks.blocks or weight_format != PLAIN):
            return 0
        experts = config.n_experts * max(self.model.stacks.period, 1) if config.n_experts else 1
        widths = (sum(k.parts) + k.mixed_width + (2 + config.use_swiglu) * k.mlp_width * experts for k in config.kinds)
        return config.n_embd * max(widths) / self._shards

    @property
    def _experts(self) -> float:
        once = self.execution.recomputes or self.execution.tile_mlp
        tokens = math.ceil(self._tokens * self._mlp_share)
        config, share = self.model.config, self.inputs_kept
        widths = config.n_embd, config.mlp_width // self._shards
        backend = grouped_backend_name(self.model.dtype, widths, self.model.implementation)
        return _EXPERTS * held_by_experts(config, tokens, self._shards, backend, remat=once, inputs_kept=share)

    @property
    def _head(self) -> float:
        """Count a tile of logits, the hidden states and their gradients, and the head's 8-bit copy."""
        config, itemsize = self.model.config, self.model.dtype.itemsize
        row, size = config.padded_vocab_size // self._shards, 4 if self.float32_logits else itemsize
        in_place = size == itemsize and self._shards == 1
        tokens = self._tokens_in_pass
        logits = tokens * row / count_tiles(tokens, row * size) * (size / itemsize + (not in_place))
        copy = (row * config.n_embd + logits) / itemsize if self.model.tok_emb.format.fp8_matmul else 0
        return logits + copy + 5 * tokens * config.n_embd
