"""LoRA's adapters as a folder that PEFT loads."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.atomic import write_json
from jsparse.config.model import GPTConfig
from jsparse.io.adapters import Adapted, Pair, pair_within
from jsparse.io.hub_model import ADAPTER_CONFIG
from jsparse.io.hub_names import Pieces, pieces_of, with_prefix
from jsparse.io.peft import ADAPTER_WEIGHTS, HEAD, PREFIX, ROWS, A, B
from jsparse.io.tensors import write_safetensors
from jsparse.layers.lora import ends_with
from jsparse.models.families import FAMILIES

_WRAPPED_PREFIX = "model.language_model."
"""Where Transformers builds the language model of an architecture that has a vision tower too."""


@dataclasses.dataclass(frozen=True)
class PeftLayout:
    """Where our parameters lie in the base that Transformers builds: a `config` of that `family`."""

    family: str
    config: GPTConfig
    has_towers: bool

    def pieces(self, name: str) -> Pieces:
        """Return the pieces of a parameter, with their whole names."""
        pieces = pieces_of(name, self.family, self.config)
        if name.startswith(f"{HEAD}."):
            return pieces._replace(names=[name])
        names = [_WRAPPED_PREFIX + one if self.has_towers else with_prefix(one, self.family) for one in pieces.names]
        return pieces._replace(names=names)

    def modules(self, name: str) -> list[str]:
        return [theirs.rpartition(".")[0] for theirs in self.pieces(name).names]


def write_adapter(
    folder: Path,
    model: Adapted,
    changed: Mapping[str, Sequence[int] | None],
    layout: PeftLayout,
    base: Mapping[str, str | None],
    convert: Callable[[str, np.ndarray], np.ndarray],
) -> int:
    """Write PEFT's two files into `folder`, and return the number of weights in them.

    `changed` names the frozen weights that are not the base's, each with its ids if only those rows of a table differ.
    `base` are the settings that name the base, and `convert` gives each tensor its type.
    """
    pairs = dict(_pairs_by_module(model, layout))
    # A fused module has the sum of its parts' ranks. All are padded to that, since servers read one rank and one alpha.
    rank = max((len(pair.a) for pair in pairs.values()), default=1)
    tensors = {}
    for module, (_, a, b) in pairs.items():
        tensors[f"{module}.{A}"] = np.pad(a, ((0, rank - len(a)), (0, 0)))
        tensors[f"{module}.{B}"] = np.pad(b, ((0, 0), (0, rank - len(a))))
    alpha = round(model.scale * rank, 9)
    everything = {module for name in model.frozen for module in layout.modules(name)}
    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True, **base}
    settings |= {"r": rank, "lora_alpha": int(alpha) if alpha % 1 == 0 else alpha, "lora_dropout": 0.0, "bias": "none"}
    settings["target_modules"] = sorted(pairs) if layout.has_towers else _shortest_names(pairs, everything)
    settings["fan_in_fan_out"] = FAMILIES[layout.family].transposed
    others, more_settings = _besides_pairs(model, changed, layout, pairs)
    tensors = {PREFIX + name: convert(name, tensor) for name, tensor in (tensors | others).items()}
    write_safetensors(folder / ADAPTER_WEIGHTS, tensors, {"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, settings | more_settings, sort_keys=True)
    return sum(tensor.size for tensor in tensors.values())


def _pairs_by_module(model: Adapted, layout: PeftLayout) -> Iterator[tuple[str, Pair]]:
    """Yield one pair for each of their modules that has any, with the rows of `b` in their order."""
    for name, pairs in model.pairs.items():
        pieces = layout.pieces(name)
        bounds = itertools.pairwise([0, *pieces.starts, model.frozen.shapes[name][0]])
        for module, rows in zip(layout.modules(name), bounds, strict=True):
            pair = pair_within(pairs, range(*rows))
            if pair is not None:
                yield module, pair._replace(b=Pieces([module], [], False, pieces.heads).split(pair.b)[module])


def _shortest_names(modules: Collection[str], everything: Collection[str]) -> list[str]:
    """Name each of `modules` by the shortest end of its name that no other one of `everything` has."""
    others = set(everything).difference(modules)

    def shortest(module: str) -> str:
        parts = module.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next(end for end in ends if not any(ends_with(other, end) for other in others))

    return sorted(set(map(shortest, modules)))


def _besides_pairs(
    model: Adapted, changed: Mapping[str, Sequence[int] | None], layout: PeftLayout, adapted: Collection[str]
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the tensors and the settings for the `changed` weights. `adapted` are the modules that have a pair."""
    tensors, settings, saved = {}, dict[str, Any](), set[str]()
    for name, ids in changed.items():
        if ids is not None:
            (table,) = layout.modules(name)
            tensors[f"{table}.{ROWS}"] = model.frozen[name][list(ids)]
            settings.setdefault("trainable_token_indices", {})[table] = list(ids)
        elif name.endswith(".weight"):
            saved.update(layout.modules(name))
    for name in model.frozen:
        if changed.get(name, ()) is None or saved.intersection(layout.modules(name)):
            for theirs, tensor in layout.pieces(name).split(model.frozen[name]).items():
                module, _, kind = theirs.rpartition(".")
                tensors[f"{module}.base_layer.{kind}" if module in adapted else theirs] = tensor
                if kind == "bias" and module not in saved:
                    settings["bias"] = "all"
    if layout.config.weight_tying and changed.get("tok_emb.weight", ()) is None:
        tensors[f"{HEAD}.weight"] = model.frozen["tok_emb.weight"]  # PEFT wants a copy, though it ties the two again.
        saved.add(HEAD)
        settings["ensure_weight_tying"] = True
    return tensors, settings | ({"modules_to_save": sorted(saved)} if saved else {})
