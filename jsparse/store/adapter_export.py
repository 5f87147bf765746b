"""A model that has LoRA's adapters as a PEFT adapter of its base."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.io.adapters import Adapted
from jsparse.io.delta import Base
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_export import export_folder
from jsparse.io.hub_model import published_as, with_commit
from jsparse.io.hub_names import EXPERT_LAYERS
from jsparse.io.parameters import abstract_model
from jsparse.io.peft_export import PeftLayout, write_adapter
from jsparse.layers.parallel import row_parts
from jsparse.printable import Log
from jsparse.store import bases
from jsparse.store.model_source import ModelSource
from jsparse.store.sources import HubSource, open_base, open_source


def export_adapter(
    source: ModelSource,
    path: Path,
    base: Base,
    other_files: Mapping[str, bytes],
    convert: Callable[[str, np.ndarray], np.ndarray],
    log: Log,
) -> int:
    """Write the folder, and return its number of weights."""
    config, model = source.described_model(), source.adapted_to_export(log)
    _refuse_experts(source, config, model.pairs)
    try:
        origin = open_source(base.name)
    except ValueError as error:
        raise ValueError(f"{source} needs its base, which `base` can point to ({error})") from None
    changed = _changes(model, base, config)
    if whole := sorted(changed.keys() & {*model.pairs, *row_parts(abstract_model(config, "float32"))}):
        raise ValueError(
            f"{source} is no PEFT adapter of {base.name}, as even without its LoRA pairs its {whole[0]} differs from "
            "that model's; give `format` hf"
        )
    _refuse_experts(source, config, changed)
    if origin.kind != "hub":
        log(f"PEFT needs the base as a Hugging Face folder, so export {base.name} too")
    if origin.model is not None and origin.model.vocab_size != config.vocab_size:
        log(f"call resize_token_embeddings({config.vocab_size}) on the base before PEFT loads this adapter")
    layout = PeftLayout(hub_settings(config)["model_type"], config, isinstance(origin, HubSource) and origin.has_towers)
    if layout.has_towers:
        log("the adapter fits the base with its vision tower, so load that with the class that its config.json names")
    base = base._replace(name=with_commit(base.name))
    name, revision = published_as(base.name)
    named = {"base_model_name_or_path": name or bases.shareable(base).name, "revision": revision}
    with export_folder(path, other_files) as folder:
        written = write_adapter(folder, model, changed, layout, named, convert)
        bases.write_base(folder, bases.shareable(base))
    bases.remember(base)
    return written


def _refuse_experts(source: ModelSource, config: GPTConfig, trained: Iterable[str]) -> None:
    if config.n_experts and any(name.rpartition(".")[0].endswith(EXPERT_LAYERS) for name in trained):
        raise ValueError(f"{source} has trained experts, which a PEFT export cannot hold; give `format` hf or delta")


def _changes(model: Adapted, base: Base, config: GPTConfig) -> dict[str, Sequence[int] | None]:
    """Name the frozen weights that differ from the base's, with the ids of the rows where those are few of a table."""
    unknown = [name for name in model.frozen if name not in model.in_base]
    if not unknown:
        return {}
    origin = open_base(base, config)
    before, shapes = origin.unpadded_weights(config), origin.own_weights().shapes
    was_untied = "lm_head.weight" in before and "lm_head.weight" not in shapes  # PEFT would give the head the rows too.
    changes: dict[str, Sequence[int] | None] = {}
    for name in unknown:
        tensor, original = model.frozen[name], before[name]
        # A run may hold in bfloat16 what never trained.
        rows = np.flatnonzero((tensor != original.astype(tensor.dtype)).reshape(len(tensor), -1).any(axis=1))
        by_rows = name.removesuffix(".weight") in config.tables and not was_untied
        if shapes.get(name) != tensor.shape:
            changes[name] = None
        elif len(rows):
            changes[name] = rows.tolist() if by_rows and 2 * len(rows) < len(tensor) else None
    return changes
