"""Where each of `GPT`'s parameters lies in a Hugging Face checkpoint."""

import itertools
from typing import NamedTuple

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.io.tensors import stacked
from jsparse.models.families import FAMILIES

# torch.compile, FSDP and activation checkpointing wrap a module, and leave their own name in its tensors' names.
_WRAPPERS = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
EXPERT_LAYERS = "mlp.c_fc", "mlp.c_proj"
"""The layers of a block that hold its experts, if the model has any."""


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
    experts: int = 0
    """Above 0, theirs is `[experts, in, out]`, or `[experts, out]` for a bias."""
    interleaved: int = 1
    """The parts that take turns along `out` there, such as the gate and the values."""
    apart: bool = False
    """Whether each expert has tensors of its own, which all have one shape."""

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if self.experts:
            return {self.names[0]: (self.experts, *ours[1:], ours[0] // self.experts)}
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
        if self.experts:
            by_row, columns = np.moveaxis(pieces[0], -1, 1), pieces[0].shape[1:-1]
            by_part = by_row.reshape(self.experts, -1, self.interleaved, *columns).swapaxes(1, 2)
            return stacked(self.experts, by_part.__getitem__).reshape(-1, *columns)
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return np.ascontiguousarray(whole.T) if self.transposed else self._regrouped(whole, self.heads, 3)

    def split(self, ours: np.ndarray) -> dict[str, np.ndarray]:
        if self.experts:
            by_part = ours.reshape(self.experts, self.interleaved, -1, *ours.shape[1:])
            theirs = stacked(self.experts, np.moveaxis(by_part, (1, 2), (-1, -2)).__getitem__)
            return {self.names[0]: theirs.reshape(self.experts, *ours.shape[1:], -1)}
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
    if config.n_experts and layer in EXPERT_LAYERS:
        if family.names_each_expert:
            names = [name.format(expert) for expert in range(config.n_experts) for name in names]
            height = config.mlp_width if layer == "mlp.c_fc" else config.n_embd
            return Pieces(names, list(range(height, height * len(names), height)), False, apart=True)
        name = names[0].removesuffix(".weight").replace(".bias", "_bias")
        return Pieces([name], [], False, experts=config.n_experts, interleaved=2 if layer == "mlp.c_fc" else 1)
    starts = _starts(layer, config, int(name.split(".")[1])) if len(names) > 1 else []
    heads = config.n_head if family.qkv_by_head and layer == "attn.c_attn" else 1
    transposed = family.transposed and ".c_" in layer and kind == "weight"
    return Pieces(names, starts, transposed, heads)


def _starts(layer: str, config: GPTConfig, index: int) -> list[int]:
    """Return the row at which each part but the first begins, in a fused `layer` of the block `index`."""
    block = config.kind(index)
    halves = {"mlp.c_fc": block.mlp_width, "attn.steering": config.linear_value_heads}
    halves["mlp.shared.c_fc"] = config.shared_expert_size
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
