"""Where each of `GPT`'s parameters lies in a Hugging Face checkpoint."""

import itertools
from typing import NamedTuple

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.models.families import FAMILIES


class Source(NamedTuple):
    names: list[str]
    """Without the optional prefix. Ours is these, row after row."""
    starts: list[int]
    """The row of ours at which each but the first begins."""
    transposed: bool
    """Whether theirs is `[in, out]`."""

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = [(stop - start, *ours[1:]) for start, stop in itertools.pairwise([0, *self.starts, ours[0]])]
        return {name: shape[::-1] if self.transposed else shape for name, shape in zip(self.names, shapes, strict=True)}

    def joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return np.ascontiguousarray(whole.T) if self.transposed else whole

    def pieces(self, ours: np.ndarray) -> dict[str, np.ndarray]:
        pieces = [np.ascontiguousarray(ours.T)] if self.transposed else np.split(ours, self.starts)
        return dict(zip(self.names, pieces, strict=True))


def source_of(name: str, model_type: str, config: GPTConfig) -> Source:
    family, path = FAMILIES[model_type], name.split(".")
    block, path = (f"{family.blocks}.{path[1]}.", path[2:]) if path[0] == "blocks" else ("", path)
    layer, kind = ".".join(path[:-1]), path[-1]
    names = [f"{block}{theirs}.{kind}" for theirs in family.layers[layer]]
    queries, keys = config.n_embd, config.kv_heads * config.head_size
    starts = [] if len(names) == 1 else [config.mlp_width] if layer == "mlp.c_fc" else [queries, queries + keys]
    return Source(names, starts, transposed=family.transposed and ".c_" in layer and kind == "weight")


def with_prefix(name: str, model_type: str) -> str:
    family = FAMILIES[model_type]
    return name if name.rpartition(".")[0] in family.layers["lm_head"] else f"{family.prefix}.{name}"


def without_prefix(name: str, model_type: str) -> str:
    return name.removeprefix(f"{FAMILIES[model_type].prefix}.")
