"""The tokens of a stored run whose data files a new run would read otherwise.

A migration says by which rules the run may have read them. Its tokens are found in the cache or made again under those
rules, and the run keeps them in its folder from then on.
"""

import dataclasses
import fnmatch
import hashlib
import json
import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from jsparse.config.data import CHAT_FIELDS, SIDES, DataConfig
from jsparse.data import in_memory
from jsparse.data.chat.template import MISTRAL_THINK
from jsparse.data.loader import with_chosen_template
from jsparse.data.readers.decoding import read_text
from jsparse.data.readers.documents import DocumentReader
from jsparse.data.readers.formats import READERS, suffix
from jsparse.data.records.columns import Columns
from jsparse.data.records.messages import REASONING_KEYS
from jsparse.data.records.values import from_json
from jsparse.data.report import Report
from jsparse.data.sources import hub_datasets, paths
from jsparse.data.sources.files import token_sources
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.data.tokens import token_files
from jsparse.data.tokens.prepare import cache_entry, prepare
from jsparse.migrations import Reading

_JSON = (".jsonl", ".ndjson", ".json")
_TEXTS = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")
_FORMATS = [(".parquet",), (".arrow",), (".jsonl", ".ndjson"), (".csv", ".tsv"), (".json",), (".txt",)]
_DESCRIPTION = re.compile(r"readme\..*|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|\..*", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)

_NEW_FIELDS = ("context", "response", "system_prompt", "system_message", "kto_tag", *SIDES)


def earlier_tokens(source: DataConfig, readings: Sequence[Reading]) -> Generator[dict[str, Path], None, None]:
    """Yield prepared folders for `data` and `val_data` under each of the `readings`. They last until the next yield."""
    if not readings:
        return
    tokenizer = with_chosen_template(load_tokenizer(source.tokenizer), source)
    if MISTRAL_THINK in (tokenizer.chat_template or ""):  # Under such a template the releases may have lost reasoning.
        readings = [*readings, *(r._replace(unread_marks=r.unread_marks + REASONING_KEYS) for r in readings)]
    for find in (_cached, _prepared_anew):
        for reading in readings:
            with suppress(ValueError, OSError), tempfile.TemporaryDirectory(dir=in_memory.own_folder()) as scratch:
                sides = _files_of_sides(source, reading)
                yield {side: find(sides[side], source, tokenizer, reading, Path(scratch, side)) for side in sides}


def _files_of_sides(source: DataConfig, reading: Reading) -> dict[str, list[Path]]:
    train, validation = (_files(patterns, reading) for patterns in (source.data, source.val_data))
    held_out = set(map(in_memory.identity, validation))
    train = [file for file in train if in_memory.identity(file) not in held_out] or train
    return {side: files for side, files in (("data", train), ("val_data", validation)) if files}


def _files(patterns: Sequence[str], reading: Reading) -> list[Path]:
    """A folder gave all its texts and JSON Lines, and its tables only if it had neither."""
    files: list[Path] = []
    for pattern in patterns:
        files += _files_on_hub(pattern) if hub_datasets.is_address(pattern) else []
        for path in paths.expand([pattern]):
            if token_sources(path):
                continue
            found = paths.files_below(path) if path.is_dir() else []
            texts = [file for file in found if suffix(file) in _TEXTS] if path.is_dir() else [path]
            if reading.reads_tables and all(_DESCRIPTION.fullmatch(file.name) for file in texts):
                texts = [path / table for table in _tables([file.relative_to(path) for file in found])] or texts
            files += texts
    return paths.distinct(files)


def _files_on_hub(address: str) -> list[Path]:
    dataset = hub_datasets.HubDataset(address)
    names, path = dataset.names, dataset.path
    matches = [path] if path in names else fnmatch.filter(names, path.replace("**/", "*"))
    if matches:
        return dataset.fetch(list(map(PurePosixPath, matches)))
    inside = [name.relative_to(path) for name in map(PurePosixPath, names) if name.is_relative_to(path)]
    return dataset.fetch([PurePosixPath(path, file) for file in _tables(inside)])


def _tables(files: Sequence[PurePath]) -> list[PurePath]:
    for endings in _FORMATS:
        if found := [file for file in files if suffix(file) in endings and not _DESCRIPTION.fullmatch(file.name)]:
            return [file for file in found if _TRAIN.search(str(file))] or found
    return []


def _cached(files: Sequence[Path], source: DataConfig, tokenizer: Tokenizer, reading: Reading, _: Path) -> Path:
    """Return the entry of the cache in which the release put the tokens of `files`."""
    are_json = [suffix(path) in _JSON for path in files]
    template = [tokenizer.chat_template or tokenizer.plain_template, tokenizer.named_tokens]
    settings = [2, tokenizer.fingerprint, source.encoding, source.text_field, *(template if any(are_json) else [])]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path, is_json in zip(files, are_json, strict=True):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + bytes([is_json]))
    readers = [suffix(path) if suffix(path) in READERS else None for path in files]
    if reading.reads_tables and (any(readers) or source.parse_special_tokens or source.encoding):
        choices = [source.renamed, source.parse_special_tokens, source.skip_bad_records]
        digest.update(json.dumps([2, readers, template, choices], sort_keys=True).encode())
    entry = cache_entry(digest.hexdigest())
    if not token_files.is_prepared(entry):
        raise FileNotFoundError(entry)
    return entry


def _prepared_anew(
    files: Sequence[Path], source: DataConfig, tokenizer: Tokenizer, reading: Reading, scratch: Path
) -> Path:
    """Tokenize copies of `files`, in UTF-8, that hold only what the release read in them."""
    scratch.mkdir()
    rewritten = []
    for number, path in enumerate(files):
        own = dataclasses.replace(source, encoding=None if _is_utf8_beyond_ascii(path) else source.encoding)
        is_text = suffix(path) not in READERS and _reads_as_text(path, own)
        rewritten.append(scratch / f"{number}{suffix(path) if is_text else '.jsonl'}")
        lines = (f"{json.dumps(record, default=str)}\n" for record in _records(path, own, reading))
        with rewritten[-1].open("w", encoding="utf-8-sig") as file:
            file.writelines(read_text(path, own.encoding) if is_text else lines)
    config = dataclasses.replace(source, columns=(), text_field="text", skip_bad_records=True)
    return prepare(rewritten, config, tokenizer, scratch / "tokens").path


def _is_utf8_beyond_ascii(path: Path) -> bool:
    """Such a file was read as UTF-8, whatever `encoding` said."""
    with suppress(ValueError):
        return sum(not piece.isascii() for piece in read_text(path)) > 0
    return False


def _reads_as_text(path: Path, source: DataConfig) -> bool:
    with suppress(ValueError):
        next(iter(DocumentReader([path], source, Report())), None)
        return True
    return False


def _records(path: Path, source: DataConfig, reading: Reading) -> Iterator[Any]:
    """Yield the records of a file. One that the release did not know as records, such as a table, is one text."""
    columns, found = Columns(dataclasses.replace(source, ignore_fields=_NEW_FIELDS)), False
    if suffix(path) in (READERS if reading.reads_tables else _JSON):
        with suppress(ValueError):
            for _, record in READERS[suffix(path)](path, source.encoding, columns, Report()):
                found = True
                if isinstance(record, dict):
                    fields = {name: value for name, value in columns.split(record)[0].items() if value is not None}
                    yield _fields_read(fields, reading)
                elif not isinstance(record, ValueError):
                    yield record
    if not found and suffix(path) not in _JSON:
        yield {"text": "".join(read_text(path, source.encoding))}


def _fields_read(fields: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A text won over Alpaca's fields, and whatever a record's form had no place for was passed over."""
    if reading.known_fields is not None:
        known = {*reading.known_fields, *CHAT_FIELDS} - ({"tokens", "input_ids"} if "text" in fields else set())
        fields = {name: value for name, value in fields.items() if name in known}
    chat = next((name for name in CHAT_FIELDS if fields.get(name, "") != ""), None)
    is_chat = chat is not None and (isinstance(fields[chat], list) or "text" not in fields)
    is_pair = not is_chat and "prompt" in fields and "completion" in fields
    unread = set() if str(fields.get("label")).strip().lower() in ("true", "false") else {"label"}
    if is_chat or is_pair:
        unread |= {"input", "history", "text", "instruction"}
        unread |= {"tools", "functions"} if is_pair and isinstance(fields["prompt"], str) else set()
    elif "text" in fields:
        unread |= {"instruction", "output", "prompt", "completion", "label", *CHAT_FIELDS}
    fields = {name: value for name, value in fields.items() if name not in unread}
    chat_fields = [str(chat)] if is_chat else []
    for name in ["completion", "prompt"] if is_pair else chat_fields:
        turns = fields[name] if is_pair else from_json(fields[name])
        if isinstance(turns, list):
            fields[name] = [_without(from_json(turn), reading.unread_marks) for turn in turns]
            first = fields[name][0] if turns and isinstance(fields[name][0], dict) else {}
            if str(first.get("role", first.get("from"))).strip().lower() == "system":
                fields.pop("system", None)
    has_number = any(isinstance(fields.get(name), int | float) for name in ("completion", "output"))
    return {} if has_number and not is_chat else fields


def _without(turn: Any, marks: Sequence[str]) -> Any:
    """Drop these keys of a turn, and the parts of its content that are of such a type."""
    if not isinstance(turn, dict):
        return turn
    if isinstance(parts := turn.get("content"), list):
        turn = turn | {
            "content": [part for part in parts if not (isinstance(part, dict) and part.get("type") in marks)]
        }
    return {key: value for key, value in turn.items() if key not in marks}
