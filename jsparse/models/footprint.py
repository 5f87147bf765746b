"""How many numbers a model's blocks hold for each token in training, in units of an activation."""

import numpy as np

from jsparse.config.blocks import BlockKind
from jsparse.config.model import GPTConfig
from jsparse.models.attention import held_scores
from jsparse.ops.delta_rule import CHUNK


def held_by_blocks(
    config: GPTConfig, tokens: int, dtype: np.dtype, shards: int, *, remat: bool, inputs_kept: float
) -> float:
    """`tokens` is the length of a row, and `inputs_kept` the share of a linear layer's input that dW needs."""
    kinds = config.kinds
    scores = [config.n_head * held_scores(config, kind, tokens, dtype) / shards for kind in kinds]
    kept = [_kept(config, kind, shards, inputs_kept) + own for kind, own in zip(kinds, scores, strict=True)]
    passing = _recomputed_by_delta_net(config, dtype) / shards if config.linear_attention_layers else 0
    inputs = config.n_embd + 3 * config.layer_input_dim
    return passing + (config.n_layer * inputs + max(kept) if remat else sum(kept))


def _kept(config: GPTConfig, kind: BlockKind, shards: int, inputs_kept: float) -> float:
    """Count each norm's input and output; q, k, v and the attention's result; and two arrays of the MLP's width."""
    width, mixed = config.n_embd, kind.mixed_width
    whole, split = 2 * (1 + inputs_kept) * width, sum(kind.parts) + mixed + 2.0 * kind.mlp_width
    if inputs_kept < 1:  # The windows of the last two are copies.
        split += inputs_kept * (mixed + kind.mlp_width)
    if config.norm_placement == "sandwich":
        whole += 2 * width
    if config.layer_input_dim:
        whole += width + 4 * config.layer_input_dim
    keys = 0 if kind.borrows else kind.kv_heads * kind.head_size
    if config.use_qk_norm and not kind.recurrent:
        split += mixed + keys
    if config.use_v_norm and not kind.recurrent:
        split += keys
    if config.gate_activation == "gelu":  # GeGLU keeps its values too.
        split += kind.mlp_width
    return whole + split / shards


def _recomputed_by_delta_net(config: GPTConfig, dtype: np.dtype) -> float:
    """Count what one layer holds while it goes backward: each chunk's state and matrices, and their gradients."""
    keys, values = config.linear_key_dim, config.linear_value_dim
    wide = 2 * keys * values / CHUNK + 8 * CHUNK + 5 * (keys + values)
    return config.linear_value_heads * wide * 4 / dtype.itemsize
