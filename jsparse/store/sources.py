"""What a source says about its model. This reads no weights, and needs no JAX.

A source is a run folder, an export, a delta, a Hugging Face folder or a hub name. Every function takes `base`, the
place of a delta's base if that has moved.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jsparse.config.model import GPTConfig
from jsparse.config.settings import flatten
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.io.delta import Delta, read_delta
from jsparse.io.hub_files import CONFIG, TOKENIZER, is_hub_name
from jsparse.io.hub_weights import HubModel
from jsparse.io.weights import Header, read_header
from jsparse.store import base_places, carried_tokenizer
from jsparse.store.absolute_paths import differences
from jsparse.store.folder import RECORD, is_run, read_record

PRETRAINED_BLOCK_SIZE = 1024

# The weights mean the same under any of these. Learned positions fix the context by their shape.
_FREE = ("dropout", "attention_dropout", "block_size", "max_positions", "model_type")
_PROBE = "It's 1984: the quick brown fox naps,\n  and Zoë doesn't."


class Description(NamedTuple):
    model: GPTConfig
    tokenizer: str | None
    """What to give `load_tokenizer`; `None` for a Hugging Face model that comes without one."""
    tokenizer_fingerprint: str | None
    """`None` where the weights were not trained by jsparse."""
    pretrained: bool
    """A Hugging Face model or a delta."""


def kind_of(source: str | Path) -> Literal["run", "hub", "delta", "export"]:
    path = Path(source).expanduser()
    if not str(source):
        raise ValueError("the model's name is empty; give a run, an export, a Hugging Face folder or a hub name")
    if is_hub_name(str(source)):
        return "hub"
    if not path.is_dir():
        return "export" if read_delta(path) is None else "delta"
    if is_run(path):
        return "run"
    if (path / CONFIG).is_file() or any(path.glob("adapter_config.json")):
        return "hub"
    raise ValueError(
        f"{source} is not a run or a Hugging Face model, as it has no {RECORD} and no {CONFIG}; "
        "give the folder that a run was trained into, or a folder that Transformers saved"
    )


def describe(source: str | Path, base: str | None = None) -> Description | None:
    """`None` for a file of bare weights, such as `.nfv1`."""
    path, kind = Path(source).expanduser(), kind_of(source)
    if base is not None and kind != "delta":
        raise ValueError(f"`base` has no effect, as {source} is not a delta; drop it")
    if kind == "run":
        if "model" in (record := read_record(path)).objects:
            raise ValueError(
                f"{source} holds a model of your own class; "
                "the call that trained it puts its weights into that model, with `resume`"
            )
        return Description(record.config.model, str(path.resolve()), record.tokenizer_fingerprint, pretrained=False)
    if kind == "hub":
        hub = HubModel(source)
        context, folder = hub.config.block_size, hub.tokenizer_folder()
        model = dataclasses.replace(hub.config, block_size=min(context, PRETRAINED_BLOCK_SIZE), max_positions=context)
        return Description(model, None if folder is None else str(folder), None, pretrained=True)
    delta = read_delta(path)
    if (header := read_header(path) if delta is None else delta.header) is None:
        return None
    tokenizer = _carried(path, header, delta, base)
    return Description(header.model, tokenizer, header.tokenizer_fingerprint, pretrained=delta is not None)


def base_of(delta: Delta, base: str | None) -> str:
    """Where the delta's base is."""
    name = base_places.find(delta) if base is None else base
    try:
        if kind_of(name) == "hub":
            HubModel(name)
        elif kind_of(name) == "delta":
            raise ValueError(f"{name} is a delta itself")
    except ValueError as error:
        raise ValueError(f"{delta.file.path} needs its base, which `base` can point to ({error})") from None
    return name


def tokenizer_name(source: str | Path, description: Description, given: str | None) -> str:
    """What to give `load_tokenizer`, where `given` is the one that the user named."""
    if (name := given or description.tokenizer) is None:
        raise ValueError(f"{source} has no {TOKENIZER}; give its tokenizer with `tokenizer`")
    return name


def fitted(
    model: GPTConfig, source: str | Path, tokenizer: Tokenizer, base: str | None = None, *, grow: bool = False
) -> GPTConfig:
    """`model` with the vocabulary of `source`, which may have ids that its tokenizer lacks.

    With `grow` it takes in all of the tokenizer's ids. Refuses settings under which the weights of `source` would be
    another model.
    """
    if (description := describe(source, base)) is None:
        if grow:
            raise ValueError(f"{source} does not say what model it holds; leave out `grow_embeddings`")
        return model
    check_tokenizer(source, description, tokenizer, grow=grow)
    model = dataclasses.replace(model, vocab_size=description.model.vocab_size)
    fixed = {name: value for name, value in flatten(model).items() if name not in _FREE}
    if changed := differences(fixed, flatten(description.model)):
        raise ValueError(f"`init_from` {source} does not fit {changed}; leave that out")
    return dataclasses.replace(model, vocab_size=max(model.vocab_size, tokenizer.vocab_size)) if grow else model


def check_tokenizer(source: str | Path, description: Description, tokenizer: Tokenizer, *, grow: bool = False) -> None:
    """Another template or end token is fine, as is GPT-2's vocabulary in another library.

    So are added tokens past the model's ids, until one is used.
    """
    if description.tokenizer is not None and description.tokenizer_fingerprint != tokenizer.fingerprint:
        own = load_tokenizer(description.tokenizer)
        if (
            own.fingerprint != tokenizer.fingerprint
            and own.encode(_PROBE).tolist() != tokenizer.encode(_PROBE).tolist()
        ):
            raise ValueError(f"{source} was trained with another `tokenizer`; leave that out")
    if tokenizer.vocab_size <= (rows := description.model.vocab_size):
        return
    if not tokenizer.added_ids.issuperset(tokenizer.ids[tokenizer.ids >= rows].tolist()):
        raise ValueError(
            f"{source} has {rows:,} token ids, and its tokenizer {tokenizer.vocab_size:,}; "
            "give the `tokenizer` that it was trained with"
        )
    if not grow:
        tokenizer.check_rows([*tokenizer.separator, *tokenizer.opening], rows, f"every text for {source}")


def generation_of(source: str | Path, base: str | None = None) -> Mapping[str, Any]:
    """The model's `generation_config.json`. What jsparse stores has it with its tokenizer."""
    if kind_of(source) == "hub":
        return HubModel(source).generation()
    description = describe(source, base)
    return load_tokenizer(description.tokenizer).generation if description and description.tokenizer else {}


def _carried(path: Path, header: Header, delta: Delta | None, base: str | None) -> str:
    if header.saved_tokenizer is None:
        return header.tokenizer
    inherited = None
    if delta is not None and carried_tokenizer.is_partial(header):
        inherited = (described := describe(base_of(delta, base))) and described.tokenizer
    return carried_tokenizer.unpack(path, header, inherited or None)
