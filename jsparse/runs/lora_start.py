"""What a LoRA run begins from: the weights that it freezes, and its source's own adapters if that has any."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jsparse.config.methods import LoRA
from jsparse.config.run import RunConfig
from jsparse.io.adapters import NO_TENSORS, Adapted, Pair, adapter_shapes, merged, only, pair_within, pairs_in
from jsparse.io.delta import Base
from jsparse.io.parameters import abstract_model
from jsparse.io.tensors import Tensors, rounded_stochastically
from jsparse.layers.lora import LoRASpec, initial_adapters
from jsparse.models.lora_targets import lora_spec, target_of
from jsparse.printable import Log
from jsparse.store.model_source import ModelSource

Parts = Mapping[str, Sequence[range]]
"""The rows of the parts of each matrix, such as q, k and v."""


class LoRAStart(NamedTuple):
    config: RunConfig
    """It has the rank, the alpha and the targets of the source's adapters, unless others were given."""
    frozen: ModelSource
    adapters: Tensors
    """The first values of the adapters that do not begin anew."""
    in_base: Tensors
    """The frozen weights that are those of the run's base, so that no checkpoint needs them."""


class _UnderAdapters(ModelSource):
    """A source without the adapters that a run goes on with. The run has the same base as they have."""

    def __init__(self, source: ModelSource, frozen: Tensors) -> None:
        super().__init__(source.name)
        self.kind, self.model, self._source, self._frozen = source.kind, source.model, source, frozen

    def own_weights(self) -> Tensors:
        return self._frozen

    def as_base(self) -> Base:
        base = None
        with contextlib.suppress(ValueError):  # A run that holds all its weights does without its record.
            base = self._source.tuned_from()
        return base or self._source.as_base()

    def log_notes(self, log: Log | None) -> None:
        self._source.log_notes(log)


def lora_start(config: RunConfig, source: ModelSource, fixed: Collection[str], log: Log) -> LoRAStart:
    """Return the start of the LoRA run `config`, which is the model in `source`. The `fixed` settings stay."""
    assert isinstance(config.method, LoRA)
    adapted = source.adapted()
    if adapted is None:
        weights = source.unpadded_weights(config.model)
        return LoRAStart(config, source, NO_TENSORS, NO_TENSORS if source.kind == "delta" else weights)

    plain = abstract_model(config.model, "float32")
    parts = LoRASpec(1).adapted_weights(plain)
    live = {name: _live_pairs(pairs, parts.get(name, ())) for name, pairs in adapted.pairs.items()}
    method = _like_adapters(config.method, live, parts, adapted.scale, fixed)
    held = lora_spec(method).adapted_weights(plain)

    def goes_on(name: str) -> bool:
        fits = (rows in held.get(name, ()) and len(pair.a) <= method.lora for rows, pair in live[name].items())
        return name in parts and all(fits)

    going_on = {name: live[name] for name in live if live[name] and goes_on(name)}
    others = {name: pairs for name, pairs in adapted.pairs.items() if not goes_on(name)}
    # A run that holds all its weights does not say which of them are the base's.
    was_merged = bool(adapted.in_base) and not adapted.in_base.issuperset(parts)
    if was_merged or others.keys() & parts.keys():
        log(
            "note: what this run's adapters cannot hold of its source, such as DoRA, a higher rank or other targets, "
            "is merged into the matrices, so its result is a whole model and no PEFT adapter"
        )
    frozen = _UnderAdapters(source, _with_merged(adapted, others, config))
    in_base = only(frozen.unpadded_weights(config.model), adapted.in_base - others.keys())
    adapters = _first_adapters(going_on, held, method.lora, adapted.scale / method.scale, config.init.seed)
    return LoRAStart(dataclasses.replace(config, method=method), frozen, adapters, in_base)


def _live_pairs(pairs: Sequence[Pair], parts: Sequence[range]) -> dict[range, Pair]:
    """Return the pair that acts on each part, for those that have one."""
    found = {rows: pair_within(pairs, rows) for rows in parts}
    return {rows: pair for rows, pair in found.items() if pair is not None}


def _like_adapters(
    method: LoRA, live: Mapping[str, Mapping[range, Pair]], parts: Parts, scale: float, fixed: Collection[str]
) -> LoRA:
    """Return `method` with the settings that just hold the `live` pairs."""
    ranks = [len(pair.a) for pairs in live.values() for pair in pairs.values()]
    if not ranks:
        return method
    rank = method.lora if "lora" in fixed else max(ranks)

    def targets(wanted: Mapping[str, Collection[range]]) -> list[str]:
        places = [(name, parts[name].index(rows) - len(parts[name])) for name in wanted for rows in wanted[name]]
        return sorted({target_of(name.removesuffix(".weight"), part) for name, part in places})

    alpha = None if scale == 1 else round(scale * rank, 9)
    named = () if targets(live) == targets(parts) else tuple(targets(live))
    return dataclasses.replace(
        method,
        lora=rank,
        lora_alpha=method.lora_alpha if "lora_alpha" in fixed else alpha,
        lora_targets=method.lora_targets if "lora_targets" in fixed else named,
    )


def _with_merged(adapted: Adapted, others: Mapping[str, Sequence[Pair]], config: RunConfig) -> Tensors:
    """Return the frozen weights with the `others` added. Rounding such a matrix to the nearest would undo its pairs."""

    def read(name: str) -> np.ndarray:
        tensor = adapted.frozen[name]
        tensor = merged(tensor, others[name], adapted.scale) if name in others else tensor
        is_rounded = name.startswith("blocks.") and tensor.ndim == 2 and config.execution.dtype != "float32"
        return rounded_stochastically(name, tensor) if is_rounded and tensor.dtype == np.float32 else tensor

    changed = adapted.frozen.keys() - (adapted.in_base - others.keys())
    return adapted.frozen.replaced({name: adapted.frozen.shapes[name] for name in sorted(changed)}, read)


def _first_adapters(
    live: Mapping[str, Mapping[range, Pair]], held: Parts, rank: int, factor: float, seed: int
) -> Tensors:
    """Lay the `live` pairs out as parameters, with `B` times `factor`. What they leave free begins as in a new run."""
    layouts = {
        name: adapter_shapes(name, next(iter(pairs.values())).a.shape[1], held[name], rank)
        for name, pairs in live.items()
    }
    shapes = {name: shape for layout in layouts.values() for name, shape in layout.items()}
    params = initial_adapters(shapes, seed % 2**32)
    for name, pairs in live.items():
        for rows, own in zip(held[name], pairs_in(params, name, held[name]), strict=True):
            if rows in pairs:  # `own` holds views of the parameters.
                used = len(pairs[rows].a)
                own.a[:used], own.b[:, :used] = pairs[rows].a, factor * pairs[rows].b
    return Tensors(shapes, params.__getitem__)
