"""The files of a Hugging Face tokenizer: the settings beside `tokenizer.json`, and byte-pair ranks in its form."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jsparse.data.chat.template import MAX_TEMPLATE_CHARACTERS, with_tool_template
from jsparse.data.readers.decoding import read_whole

TOKENIZER, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
TOKEN_MAP, TOOL_TEMPLATE = "special_tokens_map.json", "additional_chat_templates/tool_use.jinja"
SETTINGS_FILES = (CONFIG, TOKEN_MAP, TEMPLATE, TOOL_TEMPLATE)
SENTENCEPIECE = "tokenizer.model"
MAX_JSON_CHARACTERS, MAX_SENTENCEPIECE_BYTES = 1 << 27, 1 << 25

_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ORIGIN, _ADDED, _EXTRA = "jsparse_origin", "added_tokens_decoder", "extra_special_tokens"
_LFS_POINTER = "version https://git-lfs"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "response_schema", "response_template")
_CLASS, _PREFIX_SPACE, _GPT2_CLASS = "tokenizer_class", "add_prefix_space", "GPT2Tokenizer"

# A visible byte is spelled as itself, and the other bytes, in order, as the characters from 256 on.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNSPELL = dict(enumerate(sorted(set(range(256)) - _VISIBLE), start=256))
_SPELL = {byte: character for character, byte in _UNSPELL.items()}


class Settings(NamedTuple):
    """What lies beside a `tokenizer.json`. `origin` names the tokenizer of another kind that it was made from."""

    named_tokens: dict[str, str]
    chat_template: str | None
    origin: str | None = None
    added_tokens: Sequence[Mapping[str, Any]] = ()
    options: Mapping[str, Any] = {}
    """The settings that change no id, and are only handed on to exports."""


def read_json(path: Path) -> dict[str, Any]:
    text = read_whole(path, MAX_JSON_CHARACTERS)
    if text.startswith(_LFS_POINTER):
        raise ValueError(f"{path} is only a Git LFS pointer; fetch the file with git lfs pull")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is not JSON ({error}); copy it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged, as it holds no JSON object; copy it again")
    return content


def read_settings(folder: Path) -> Settings:
    """Read them as Transformers does: the map of tokens wins, but only if the config lists no added tokens."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if _ADDED not in config and (folder / TOKEN_MAP).is_file():
        config |= read_json(folder / TOKEN_MAP)
    options: dict[str, Any] = {key: config[key] for key in _OPTIONS if config.get(key)}
    if isinstance(config.get(_PREFIX_SPACE), bool):
        options[_PREFIX_SPACE] = config[_PREFIX_SPACE]
    if config.get(_CLASS) == _GPT2_CLASS:
        options[_CLASS] = _GPT2_CLASS
    config = {key: value for key, value in config.items() if value}
    named = {name: config[name] for name in _NAMES if name in config}
    named |= {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str | dict)}
    if isinstance(config.get(_EXTRA), dict):
        named |= config[_EXTRA]
    given = config.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    templates = {str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)}
    for name, file in (("default", TEMPLATE), ("tool_use", TOOL_TEMPLATE)):
        if (folder / file).is_file():
            templates[name] = read_whole(folder / file, MAX_TEMPLATE_CHARACTERS)
    template, for_tools = templates.get("default"), templates.get("tool_use")
    if isinstance(template, str) and isinstance(for_tools, str):
        template = with_tool_template(template, for_tools)
    named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    for name, value in (named | {"chat_template": template or "", _ORIGIN: config.get(_ORIGIN, "")}).items():
        if not isinstance(value, str):
            raise ValueError(f"{folder / CONFIG} is damaged, as its {name} is not text; copy it again")
    return Settings(named, template or None, config.get(_ORIGIN), _added_tokens(config, folder / CONFIG), options)


def read_sentencepiece(folder: Path) -> bytes | None:
    """Return the `tokenizer.model` in `folder`, if it has one."""
    path = folder / SENTENCEPIECE
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_SENTENCEPIECE_BYTES:
        raise ValueError(f"its {SENTENCEPIECE} is over the limit of {MAX_SENTENCEPIECE_BYTES:,} bytes")
    content = path.read_bytes()
    return None if content.startswith(_LFS_POINTER.encode()) else content


def with_added(content: dict[str, Any], tokens: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return `content` with these added tokens and their flags. One that it lacks takes the next free id."""
    added, ids = {token["content"]: token for token in content.get("added_tokens") or ()}, content["model"]["vocab"]
    tokens = missing_tokens(content, tokens)
    if not tokens:
        return content
    ids = ids if isinstance(ids, dict) else {piece: id_ for id_, (piece, _) in enumerate(ids)}
    ids = ids | {spelling: token["id"] for spelling, token in added.items()}
    free = itertools.count(max(ids.values(), default=-1) + 1)
    for token in tokens:
        added[token["content"]] = {"id": ids[token["content"]] if token["content"] in ids else next(free), **token}
    return content | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}


def missing_tokens(content: dict[str, Any], tokens: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return those of `tokens` that `content` lacks, or has with other flags."""
    added = {token["content"]: token for token in content.get("added_tokens") or ()}
    return [token for token in tokens if not token.items() <= added.get(token["content"], {}).items()]


def _added_tokens(config: Mapping[str, Any], path: Path) -> list[dict[str, Any]]:
    """Return the config's added tokens in the order of their ids, with every flag."""
    tokens = []
    try:
        for _, entry in sorted((int(id_), entry) for id_, entry in config.get(_ADDED, {}).items()):
            defaults = dict.fromkeys(_FLAGS, False) | {"normalized": not entry.get("special")}
            tokens.append({"content": entry["content"] + ""} | {f: bool(entry.get(f, defaults[f])) for f in _FLAGS})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is damaged, as its {_ADDED} is not tokens by id; copy it again") from None
    return tokens


def files(
    content: dict[str, Any], settings: Settings, sentencepiece: bytes | None, model_type: str | None
) -> dict[str, bytes]:
    """Return the files by name. The config repeats the template and the added tokens for Ollama and llama.cpp."""
    custom = {name: token for name, token in settings.named_tokens.items() if name not in _NAMES}
    added = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in content.get("added_tokens") or ()
    }
    config = {
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **settings.options,
        _CLASS: _class_name(content, settings, model_type),
        **{name: token for name, token in settings.named_tokens.items() if name in _NAMES},
        **({_EXTRA: custom} if custom else {}),
        **({_ORIGIN: settings.origin} if settings.origin else {}),
        **({"chat_template": settings.chat_template} if settings.chat_template else {}),
        _ADDED: added,
    }
    pre_tokenizer = content.get("pre_tokenizer") or {}
    if _PREFIX_SPACE in pre_tokenizer:  # Transformers lets the config overrule it.
        config[_PREFIX_SPACE] = pre_tokenizer[_PREFIX_SPACE]
    texts = {TOKENIZER: json.dumps(content), CONFIG: json.dumps(config, indent=2), TEMPLATE: settings.chat_template}
    written = {name: text.encode() for name, text in texts.items() if text is not None}
    return written if sentencepiece is None else written | {SENTENCEPIECE: sentencepiece}


def _class_name(content: dict[str, Any], settings: Settings, model_type: str | None) -> str:
    """Return the general class, as that of a family would replace parts of `tokenizer.json` with its own.

    Phi-4 is the exception, for llama.cpp tells it from Phi-3 by its class alone.
    """
    byte_level = (
        settings.options.get(_CLASS) == _GPT2_CLASS or (content.get("decoder") or {}).get("type") == "ByteLevel"
    )
    return _GPT2_CLASS if model_type == "phi3" and byte_level else "PreTrainedTokenizerFast"


def ranks_of(vocabulary: Mapping[str, int]) -> dict[bytes, int]:
    """Return a byte-level vocabulary, with the bytes that its tokens spell."""
    return {token.translate(_UNSPELL).encode("latin-1"): rank for token, rank in vocabulary.items()}


def byte_level(ranks: Mapping[bytes, int], special: Mapping[str, int]) -> dict[str, Any]:
    """Return a `tokenizer.json` that cuts words as GPT-2 does, and merges their bytes as tiktoken does."""

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(_SPELL)

    ordered = sorted(ranks, key=ranks.__getitem__)
    merges = [list(map(spell, _last_merge(token, ranks))) for token in ordered if len(token) > 1]
    words = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id_, "content": token, **flags} for token, id_ in special.items()],
        "pre_tokenizer": words,
        "decoder": words,
        "model": {"type": "BPE", "vocab": {spell(t): ranks[t] for t in ordered} | dict(special), "merges": merges},
    }


def _last_merge(token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """Return the two parts from which `token` comes about. No text can reach it by another pair."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pairs = [(ranks[a + b], i) for i, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]
        if not pairs:
            raise ValueError(f"no merge gives its token {token!r}")
        i = min(pairs)[1]
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts
