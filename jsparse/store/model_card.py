"""The card of an exported model: its base and that one's licence, and the settings and losses of its run.

A card is made to be published. It says nothing of the data, and names a model only if the hub has it.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, kinds
from jsparse.io.delta import Base
from jsparse.io.hub_card import HUB, card_text, code, licence_of
from jsparse.io.hub_model import ADAPTER_CONFIG, CONFIG, card_metadata, published_as
from jsparse.printable import Log
from jsparse.store import bases
from jsparse.store.measurements import format_measurement, measurement_name, measurements_among
from jsparse.store.metrics import read_rows
from jsparse.store.model_source import ModelSource

_TAG = "jsparse"
_ALWAYS_SHOWN = "batch_size", "block_size", "seed", "precision"
_PUBLIC_TEXT = "policy", "lora_targets"
"""The only settings of free text that are shown. Any other may hold a path, or words of the data."""


class _Origin(NamedTuple):
    """The model that an export derives from. It has a `name` only if it is on the hub."""

    name: str | None
    commit: str | None
    licence: dict[str, Any]


def model_card(source: ModelSource, base: Base | None, log: Log, *, is_adapter: bool = False) -> bytes:
    """Return the README.md for an export of `source`, which was tuned from `base`. A missing licence stops nothing."""
    config = source.record and source.record.config
    start = config.init.init_from if config else source.name
    if base is not None:
        start = base.name
    origin = None if start is None else _origin(start, log)
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    metadata |= {"pipeline_tag": "text-generation", "tags": [_TAG, "lora"] if is_adapter else [_TAG]}
    if origin is not None:
        # An adapter does not fit a model that its base was only tuned from.
        name = published_as(base.name)[0] if base and is_adapter else origin.name
        metadata |= ({"base_model": name} if name else {}) | origin.licence

    subject = "LoRA adapter" if is_adapter else "language model"
    done = "trained from scratch" if origin is None else "fine-tuned"
    if config is None:
        done = "exported"
    paragraphs = [f"# A {subject} {done} with jsparse"]
    if origin is not None:
        paragraphs.append(f"{_derivation(origin)} {_terms(origin.licence)}")
        began_from = (config and config.init.init_from) or source.name
        adapter, _ = published_as(began_from)
        if origin.name and adapter and adapter != origin.name:
            paragraphs.append(f"It also holds the adapter {_link(adapter)}, which has a licence of its own.")
        elif (Path(began_from) / ADAPTER_CONFIG).is_file():
            paragraphs.append("It also holds an adapter that was trained before, which may have a licence of its own.")
    if config is not None:
        assert source.step is not None
        paragraphs += ["## Training", f"The weights are those of step {source.step:,} of a run with these settings."]
        paragraphs.append(_table(["Setting", "Value"], list(_settings(config))))
        if losses := list(_losses(source.path, source.step)):
            paragraphs += ["## Results", _table(["Measure", "Before training", f"Step {source.step:,}"], losses)]
    return card_text(metadata, paragraphs)


def _origin(start: str, log: Log) -> _Origin:
    """Follow the runs that were tuned from one another back to the first model, and read its card."""
    first = list(bases.lineage(Base(start, "")))[-1].name
    name, commit = published_as(first)
    metadata: dict[str, Any] = {}
    if name is not None or (Path(first) / CONFIG).is_file():
        try:
            metadata = card_metadata(first)
        except (ValueError, OSError) as error:
            log(f"the model card names no licence, since that of {first} could not be read: {error}")
    licence = licence_of(metadata, name and f"{HUB}/{name}/blob/{commit or 'main'}")
    if name is None:
        with contextlib.suppress(KeyError, TypeError):  # Another program's card may give a path as the base.
            if _TAG in metadata["tags"] and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", metadata["base_model"]):
                name = metadata["base_model"]
    return _Origin(name, commit, licence)


def _derivation(origin: _Origin) -> str:
    if origin.name is None:
        return "It derives from a local model."
    commit = f", at revision {code(origin.commit)}" if origin.commit else ""
    return f"It derives from {_link(origin.name)}{commit}."


def _link(name: str) -> str:
    return f"[{code(name)}]({HUB}/{name})"


def _terms(licence: dict[str, Any]) -> str:
    if not licence:
        return "The licence of that model is not on record here, so look it up before you use or share this one."
    names = licence.get("license_name", licence["license"])
    shown = " and ".join(map(code, names if isinstance(names, list) else [names]))
    link = licence.get("license_link")
    return f"The licence of that model is {f'[{shown}]({link})' if link else shown}."


def _settings(config: RunConfig) -> Iterator[list[str]]:
    """Yield the method's and the optimizer's settings, and any other that shapes the result and was changed."""
    always = {*flatten(config.method), *flatten(config.optimizer), *_ALWAYS_SHOWN}
    never = {*flatten(config.model), *flatten(config.execution), *flatten(config.reporting)}
    defaults, types = flatten(RunConfig()), kinds(RunConfig)
    for name, value in flatten(config).items():
        matters = name in always or (name not in never and value != defaults[name])
        if matters and value not in (None, ()) and (name in _PUBLIC_TEXT or not _is_free_text(types[name])):
            parts = value if isinstance(value, tuple) else [value]
            yield [code(name), code(" ".join(f"{part:g}" if type(part) is float else str(part) for part in parts))]


def _is_free_text(kind: Any) -> bool:
    return kind is str or any(map(_is_free_text, get_args(kind)))


def _losses(run: Path, step: int) -> Iterator[list[str]]:
    rows = {row["step"]: row for row in read_rows(run)}
    for name in (*measurements_among(rows.get(0, {}) | rows.get(step, {})), "loss"):
        first = 1 if name == "loss" else 0  # A step's training loss is that of the weights before it.
        values = [rows.get(at, {}).get(name) for at in (first, step)]
        cells = [format_measurement(name, value) if isinstance(value, float) else "" for value in values]
        if any(cells):
            words = "training loss of one batch" if name == "loss" else measurement_name(name)
            yield [words[0].upper() + words[1:], *cells]


def _table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [titles, ["---"] * len(titles), *rows])
