"""The version of each stored format, and the steps that bring an older file up to it.

A reader passes a file's JSON through `Format.upgraded`, and then knows the present version alone. To change a format,
add a step to its entry at the end of this file: that raises its version by one.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Content = dict[str, Any]


class UnknownVersion(ValueError):
    """A later release wrote the file, which is not damaged."""


class Format:
    """A kind of stored file. The first of its `steps` turns version 1 into version 2, and so on."""

    def __init__(self, *steps: Callable[[Content], Content]) -> None:
        self._steps = steps
        self.version = len(steps) + 1

    def upgraded(self, content: Content, path: Path) -> Content:
        """Return the JSON `content` of the file at `path` as the present version holds it, without its `version`."""
        version = content["version"]
        if type(version) is not int:
            raise TypeError("its version is not a whole number")
        if not 1 <= version <= self.version:
            raise UnknownVersion(
                f"{path} has version {version}, and this jsparse reads up to {self.version}; upgrade jsparse"
            )
        content = {key: value for key, value in content.items() if key != "version"}
        for step in self._steps[version - 1 :]:
            content = step(content)
        return content


@contextlib.contextmanager
def reporting_damage(path: Path, advice: str, verdict: str = "is damaged") -> Iterator[None]:
    """Turn whatever malformed JSON raises inside the block into one error that names `path`."""
    try:
        yield
    except UnknownVersion:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} {verdict} ({cause}); {advice}") from None


class Reading(NamedTuple):
    """The rules by which a release read data files. `store.earlier_tokens` follows them to make a run's tokens anew."""

    reads_tables: bool
    """Whether CSV, Parquet and Arrow files held records. Otherwise only JSON did."""
    known_fields: frozenset[str] | None
    """The only fields of a record that were read, with a text winning over token ids. `None` stands for all."""
    unread_marks: tuple[str, ...]
    """The keys of a chat's turn that now decide its loss, and were ignored."""


_FIRST_READING = Reading(
    reads_tables=False,
    known_fields=frozenset(
        {"text", "tokens", "input_ids", "labels", "attention_mask", "prompt", "completion", "system", "tools"}
    ),
    unread_marks=("loss_weight", "train", "trainable", "training", "loss", "loss_mask", "masked"),
)
_SECOND_READING = Reading(reads_tables=True, known_fields=None, unread_marks=("loss_weight",))


def _with_defaults(**defaults: Any) -> Callable[[Content], Content]:
    """Return a step for a version that added keys."""
    return lambda content: defaults | content


def _unchanged(content: Content) -> Content:
    """This is the step for a version that only allowed more, so that older releases would refuse its files."""
    return content


def _run_record_2_to_3(record: Content) -> Content:
    """Write down as settings the rules that version 2 followed unasked."""
    settings = record["settings"]
    rules = {"val_split": "position", "prompt_format": "plain", "whole_chats": True}
    rules["special_tokens_as_text"] = not settings.get("parse_special_tokens")
    settings = rules | settings
    if settings.get("dtype") == "float32" and settings.get("precision") != "fp8":
        # Frozen matrices were held in bfloat16 whatever the type of the activations.
        settings["resting_precision"] = "fp8" if settings.get("resting_precision") == "fp8" else "bf16"
    # The second release, which added `columns`, also resumed runs of the first and then stored them as its own.
    readings = (_SECOND_READING, _FIRST_READING) if "columns" in settings else (_FIRST_READING,)
    return record | {"settings": settings, "earlier_readings": readings}


def _run_record_3_to_4(record: Content) -> Content:
    """Name the method. Version 3 spelt dense training and LoRA as chunks of which all are active."""
    settings = record["settings"]
    method = settings.get("method", "chunks")
    if settings.get("lora"):
        method = "lora"
    elif method == "chunks" and settings.get("active_fraction", 1) >= 0.999:
        method = "full"
    return record | {"settings": settings | {"method": method}}


RUN_RECORD = Format(
    _with_defaults(objects=[], model_fingerprint=""),
    _run_record_2_to_3,
    _run_record_3_to_4,
)
BASE_RECORD = Format(_with_defaults(step=None, types={}))
CHECKPOINT = Format(_unchanged)
WEIGHTS = Format(_unchanged, _unchanged)
DELTA = Format(_unchanged, _unchanged)
CHECKSUMS = Format()
COSTS = Format()
REFERENCE = Format()
HUB_EXPORT = Format()
TOKENIZER = Format(_unchanged, _unchanged, _unchanged)
TOKEN_FILES = Format(
    _with_defaults(answers=False, chat_template=None),
    _with_defaults(records_sha256=None, file_starts=[0], absent_columns=[], named_files={}),
)
