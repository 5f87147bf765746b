"""Finding and loading a tokenizer of any kind."""

import base64
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tiktoken
import tiktoken.registry
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

from jsparse import migrations
from jsparse.data import downloads, hub
from jsparse.data.records.values import check_whole
from jsparse.data.tokenizers import hub_tokenizer
from jsparse.data.tokenizers.base import SAVED_FILE, Tokenizer
from jsparse.data.tokenizers.kinds import ByteTokenizer, HuggingFaceTokenizer, TiktokenTokenizer

GPT2_FILE = "gpt2/vocab.json"
GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
GPT2_URL = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/encoder.json"
HUB_URL = "https://huggingface.co"


def _gpt2_arguments() -> dict[str, Any]:
    """Return the arguments of GPT-2's `tiktoken.Encoding`, from `$JSPARSE_DATA_DIR`, the cache, OpenAI or the hub."""
    hub = (os.environ.get("HF_ENDPOINT") or HUB_URL).rstrip("/")
    urls = GPT2_URL, f"{hub}/openai-community/gpt2/resolve/main/vocab.json"
    local = downloads.local_copy(GPT2_FILE)
    content = local.read_bytes() if local else downloads.fetch(GPT2_FILE, GPT2_SHA256, urls)
    try:
        ids = json.loads(content)
        special = {ENDOFTEXT: ids.pop(ENDOFTEXT)}
        # GPT-2 numbers its tokens in the order of their merges, so the list of merges adds nothing.
        ranks = hub_tokenizer.ranks_of(ids)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{local} is not GPT-2's vocabulary; copy it again from openai-community/gpt2") from None
    return {"pat_str": r50k_pat_str, "mergeable_ranks": ranks, "special_tokens": special}


def _encoding_arguments(name: str) -> dict[str, Any]:
    """Return arguments of `tiktoken.Encoding` for one of `tiktoken.list_encoding_names()`."""
    downloads.check_online()  # tiktoken's loader cannot be held to its cache.
    tiktoken.list_encoding_names()  # Fills the table of constructors.
    try:
        arguments = (tiktoken.registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (ValueError, OSError) as error:
        raise downloads.Unavailable(str(error)) from error
    return {key: arguments[key] for key in ("pat_str", "mergeable_ranks", "special_tokens")}


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Tokenizer:
    """Load `bytes`, a tiktoken encoding, a `tokenizer.json` or its folder, a saved tokenizer, or a hub name.

    The first that fits is taken; write `./gpt2` for a folder of that name.
    """
    if name_or_path == "bytes":
        return ByteTokenizer()
    names = tiktoken.list_encoding_names()
    if isinstance(name_or_path, str) and name_or_path in names:
        return _load_encoding(name_or_path)
    path = Path(name_or_path).expanduser()
    for file in (path / SAVED_FILE, path / hub_tokenizer.TOKENIZER, path):
        if file.is_file():
            return _load_file(file)
    cause = ""
    if isinstance(name_or_path, str) and not name_or_path.endswith(".json") and hub.is_hub_name(name_or_path):
        try:
            file = _download(name_or_path)
        except ValueError as error:
            cause = f" ({error})"
        else:
            return _load_file(file)
    raise ValueError(
        f"`tokenizer` {name_or_path} is not a tokenizer{cause}; "
        f"give a hub name, a tokenizer.json, a folder that holds one, or one of: bytes, {', '.join(names)}"
    )


def _download(source: str) -> Path:
    """Return a model's `tokenizer.json`, with the settings of the same commit beside it."""
    name, _, revision = source.partition("@")
    file = hub.download(name, hub_tokenizer.TOKENIZER, revision or None, pinned=False)
    if file is None:
        switch = hub.offline_switch()
        where = f"the Hugging Face cache, and {switch} is set" if switch else "a model of that name on the hub"
        raise ValueError(f"there is no {hub_tokenizer.TOKENIZER} in {where}")
    for beside in hub_tokenizer.SETTINGS_FILES:
        hub.download(name, beside, file.parent.name)
    with suppress(ValueError):  # Only an export needs it, and that looks again.
        hub.download(name, hub_tokenizer.SENTENCEPIECE, file.parent.name)
    return file


def _load_encoding(name: str) -> Tokenizer:
    cached = downloads.cache_folder() / "tokenizers" / name
    try:
        if name == "gpt2":
            return TiktokenTokenizer(name, **_gpt2_arguments())
        with suppress(ValueError, OSError):
            return _load_file(cached / SAVED_FILE)
        tokenizer = TiktokenTokenizer(name, **_encoding_arguments(name))
    except downloads.Unavailable as error:
        raise downloads.Unavailable(
            f"`tokenizer` {name} is not in the cache and could not be downloaded ({error}); "
            "go online once, or give a tokenizer.json or `tokenizer` bytes"
        ) from error
    with suppress(OSError):
        tokenizer.save(cached)
    return tokenizer


def _load_file(path: Path) -> Tokenizer:
    content = hub_tokenizer.read_json(path)
    settings = None if "kind" in content else hub_tokenizer.read_settings(path.parent)
    with migrations.reporting_damage(path, "copy it again", "is damaged or is not a tokenizer"):
        if settings:
            tokenizer, template = _from_hub(_name_of(path), content, settings), settings.chat_template
            tokenizer.options = settings.options
            if path.name == hub_tokenizer.TOKENIZER:
                tokenizer.sentencepiece = hub_tokenizer.read_sentencepiece(path.parent)
        else:
            content = migrations.TOKENIZER.upgraded(content, path)
            tokenizer, template = _restore(content), content.get("chat_template")
            tokenizer.options = dict(content.get("options", {}))
            if "sentencepiece" in content:
                tokenizer.sentencepiece = base64.b64decode(content["sentencepiece"], validate=True)
            tokenizer = tokenizer.with_generation(content.get("generation", {}))
        check_whole(tokenizer.name + ("" if template is None else template))
        return tokenizer.with_template(template)


def _from_hub(name: str, content: dict[str, Any], settings: hub_tokenizer.Settings) -> Tokenizer:
    """Build a tokenizer. Unedited files that `hub_files` made give the original kind, and so its fingerprint."""
    if settings.origin and not hub_tokenizer.missing_tokens(content, settings.added_tokens):
        with suppress(ValueError):
            special = {token["content"]: token["id"] for token in content["added_tokens"]}
            ranks = hub_tokenizer.ranks_of({t: i for t, i in content["model"]["vocab"].items() if t not in special})
            definition = {"pat_str": r50k_pat_str, "mergeable_ranks": ranks, "special_tokens": special}
            origin = ByteTokenizer() if settings.origin == "bytes" else TiktokenTokenizer(settings.origin, **definition)
            if (origin._hub_content(), origin.named_tokens) == (content, settings.named_tokens):
                return origin
    return HuggingFaceTokenizer(name, content, settings.named_tokens, settings.added_tokens)


def _name_of(path: Path) -> str:
    """Return the file's name, its folder's if that says more, or the model's if it lies in Hugging Face's cache."""
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+/[^/]+$", path.absolute().as_posix()):
        return cached[1].replace("--", "/")
    return path.absolute().parent.name if path.name == hub_tokenizer.TOKENIZER else path.name


def _restore(saved: dict[str, Any]) -> Tokenizer:
    match saved["kind"]:
        case "bytes":
            return ByteTokenizer()
        case "huggingface":
            named = saved.get("named_tokens", {}) | {"eos_token": saved["end_token"]}
            return HuggingFaceTokenizer(saved["name"], saved["tokenizer"], named, saved.get("added_tokens", ()))
        case "tiktoken":
            ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
            return TiktokenTokenizer(
                saved["name"], pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens=saved["special_tokens"]
            )
    raise ValueError(f"unknown kind {saved['kind']!r}")
