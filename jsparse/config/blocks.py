"""The kinds of a model's blocks, and which of them share their keys and values."""

from typing import TYPE_CHECKING, NamedTuple

from jsparse.config.rotary import Rotary

if TYPE_CHECKING:
    from jsparse.config.model import GPTConfig


class BlockKind(NamedTuple):
    """All that sets a block apart from the model's others. Blocks of one kind are the same function."""

    recurrent: bool
    """Whether gated DeltaNet takes the place of attention."""
    head_size: int
    kv_heads: int
    parts: tuple[int, ...]
    """The rows of each matrix that is fused in the projection to q, k and v."""
    mixed_width: int
    """The width of all heads' results together."""
    mlp_width: int
    window: int | None = None
    rotary: Rotary | None = None
    lends: bool = False
    """Whether later blocks read its keys and values."""
    borrows: bool = False
    """Whether it reads those of an earlier block, and makes none."""


def block_kind(config: "GPTConfig", layer: int) -> BlockKind:
    if layer in config.linear_attention_layers:
        parts = config.linear_widths
        return BlockKind(True, config.linear_key_dim, config.linear_key_heads, parts, parts[2], config.mlp_width)
    window, lent = config.window(layer), lenders(config)
    size, borrows = config.head_size_of(layer), layer in lent
    kv_heads = config.kv_heads if window else config.full_kv_heads or config.kv_heads
    queries, keys = config.n_head * size, kv_heads * size
    own = () if borrows else (keys,) if config.keys_as_values and not window else (keys, keys)
    return BlockKind(
        recurrent=False,
        head_size=size,
        kv_heads=kv_heads,
        parts=(queries * (1 + config.attention_gate), *own),
        mixed_width=queries,
        mlp_width=config.mlp_width * (2 if borrows and config.double_shared_mlp else 1),
        window=window,
        rotary=config.rotary(layer),
        lends=layer in lent.values(),
        borrows=borrows,
    )


def lenders(config: "GPTConfig") -> dict[int, int]:
    """Return for each block that borrows keys and values the last one with the same window that makes its own."""
    if not config.shared_kv_layers:
        return {}
    first = config.n_layer - config.shared_kv_layers
    attending = [layer for layer in range(config.n_layer) if layer not in config.linear_attention_layers]
    last = {config.window(layer): layer for layer in attending if layer < first}
    if lonely := [layer for layer in attending if config.window(layer) not in last]:
        raise ValueError(f"`shared_kv_layers` takes in block {lonely[0]}, and no block before those has its window")
    return {layer: last[config.window(layer)] for layer in attending if layer >= first}
