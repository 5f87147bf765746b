"""What a block remembers of earlier tokens, whatever its kind."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jsparse.config.blocks import BlockKind
from jsparse.config.model import GPTConfig
from jsparse.models.attention import KeysValues, Seen
from jsparse.models.delta_net import Recurrence, RecurrentSlots
from jsparse.models.slots import Slots

Stored = KeysValues | Recurrence | None
"""A block that borrows keys and values stores nothing."""
Past = Seen | Recurrence | RecurrentSlots


def empty_past(config: GPTConfig, kind: BlockKind, shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
    """`shape` is the number of sequences, and then the axes of their tokens."""
    if kind.borrows:
        return None
    if kind.recurrent:
        return Recurrence.empty(config, shape[0], dtype)
    return KeysValues(*(jnp.zeros((*shape, kind.kv_heads, kind.head_size), dtype) for _ in range(2)))


def in_slots(stored: Stored, slot: Array, real: Array | None) -> Past | None:
    """Give each row of a batch its `slot` of `stored`, which is to take the row's first `real` tokens, or all."""
    if stored is None:
        return None
    return RecurrentSlots(*stored, slot, real) if isinstance(stored, Recurrence) else Slots(*stored, slot)


def out_of_slots(past: Past | None) -> Stored:
    if past is None:
        return None
    return Recurrence(*past[:2]) if isinstance(past, RecurrentSlots) else KeysValues(*past[:2])
