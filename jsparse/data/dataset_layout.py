"""Which files of a data set hold its training records, as `datasets` and the hub lay them out."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from jsparse.data.containers import suffix

# A data set often comes in several formats, of which the first is taken.
_FORMATS = [(".parquet",), (".arrow",), (".jsonl", ".ndjson"), (".csv", ".tsv"), (".json",), (".txt",)]
_DESCRIPTION = re.compile(r"readme\..*|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|\..*", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def is_description(file: PurePath) -> bool:
    """Whether it is one of the files that lie beside the records."""
    return bool(_DESCRIPTION.fullmatch(file.name))


def training_files(files: Sequence[PurePath]) -> list[PurePath]:
    """Of `files`, which are relative to the data set: those of one format, and of the split `train` if it has one."""
    for endings in _FORMATS:
        if found := [file for file in files if suffix(file) in endings and not is_description(file)]:
            return [file for file in found if _TRAIN.search(str(file))] or found
    return []
