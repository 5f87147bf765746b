"""Where each of `GPT`'s parameters lies in a Hugging Face checkpoint."""

import itertools
from typing import NamedTuple

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.models.families import FAMILIES

# torch.compile, FSDP and activation checkpointing wrap a module, and leave their own name in its tensors' names.
_WRAPPERS = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"


class Pieces(NamedTuple):
    """The tensors of a Hugging Face checkpoint that make up one of our parameters."""

    names: list[str]
    """Their names, without the optional prefix. Our parameter is these tensors, row after row."""
    starts: list[int]
    """The row of our parameter at which each tensor but the first begins."""
    transposed: bool
    """Whether theirs is `[in, out]`."""
    heads: int = 1
    """Above 1, theirs holds q, k and v head by head."""

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = [(stop - start, *ours[1:]) for start, stop in itertools.pairwise([0, *self.starts, ours[0]])]
        return {name: shape[::-1] if self.transposed else shape for name, shape in zip(self.names, shapes, strict=True)}

    def rows_within(self, total: int, rows: slice) -> dict[str, slice]:
        """Return where `rows` of our `total` lie in their tensors, which must be neither transposed nor by head."""
        first, last, _ = rows.indices(total)
        bounds = itertools.pairwise([0, *self.starts, total])
        return {
            name: slice(max(first, start) - start, min(last, stop) - start)
            for name, (start, stop) in zip(self.names, bounds, strict=True)
            if first < stop and start < last
        }

    def joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return np.ascontiguousarray(whole.T) if self.transposed else self._regrouped(whole, self.heads, 3)

    def split(self, ours: np.ndarray) -> dict[str, np.ndarray]:
        whole = np.ascontiguousarray(ours.T) if self.transposed else self._regrouped(ours, 3, self.heads)
        return dict(zip(self.names, np.split(whole, self.starts), strict=True))

    def _regrouped(self, rows: np.ndarray, outer: int, inner: int) -> np.ndarray:
        return rows if self.heads == 1 else rows.reshape(outer, inner, -1).swapaxes(0, 1).reshape(rows.shape)


def pieces_of(name: str, model_type: str, config: GPTConfig) -> Pieces:
    family, path = FAMILIES[model_type], name.split(".")
    block, path = (f"{family.blocks}.{path[1]}.", path[2:]) if path[0] == "blocks" else ("", path)
    layer, kind = ".".join(path[:-1]), path[-1]
    if kind not in ("weight", "bias"):
        return Pieces([block + theirs for theirs in family.layers[".".join(path)]], [], False)
    names = [f"{block}{theirs}.{kind}" for theirs in family.layers[layer]]
    starts = _starts(layer, config, int(name.split(".")[1])) if len(names) > 1 else []
    heads = config.n_head if family.qkv_by_head and layer == "attn.c_attn" else 1
    transposed = family.transposed and ".c_" in layer and kind == "weight"
    return Pieces(names, starts, transposed, heads)


def _starts(layer: str, config: GPTConfig, index: int) -> list[int]:
    """Return the row at which each part but the first begins, in a fused `layer` of the block `index`."""
    block = config.kind(index)
    halves = {"mlp.c_fc": block.mlp_width, "attn.steering": config.linear_value_heads}
    return [halves[layer]] if layer in halves else list(itertools.accumulate(block.parts[:-1]))


def with_prefix(name: str, model_type: str) -> str:
    family = FAMILIES[model_type]
    return name if name.rpartition(".")[0] in family.layers["lm_head"] else f"{family.prefix}.{name}"


def unwrapped(name: str) -> str:
    """Return a tensor's name without the parts that PyTorch's wrappers have added."""
    name = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return name.removeprefix("module.")  # That of DistributedDataParallel.


def without_prefix(name: str, model_type: str) -> str | None:
    """Return `None` for a tensor that is no part of the language model."""
    family, name = FAMILIES[model_type], unwrapped(name)
    for prefix in family.wrapper.prefixes if family.wrapper else ():
        name = name.removeprefix(prefix)
    name = name.removeprefix(f"{family.prefix}.")
    return None if family.wrapper and name.startswith(family.wrapper.towers) else name
