"""The rows of Parquet files, and of the Arrow files in which `datasets` saves a data set.

Only the columns that have a meaning are converted to Python values. Each of the others holds `UNREAD`.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.data.records.columns import Columns, folded
from jsparse.data.records.parsing import WATCHED
from jsparse.data.records.values import VerbatimFloat

BATCH_ROWS = 256
UNREAD = "(not read)"

_JSON = "extension<arrow.json>"
_INDEXED = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Table = tuple[list[str], Callable[[list[str]], Iterable[Any]]]
"""The names of all columns, and a function that gives the batches of some of them."""


def read_parquet(path: Path, encoding: str | None, columns: Columns, *_: object) -> Iterator[tuple[str, Any]]:
    from pyarrow import parquet  # Other data is spared this slow import.

    def open_table(file: Any) -> Table:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        return table.schema_arrow.names, lambda names: table.iter_batches(BATCH_ROWS, columns=names, use_threads=False)

    return _rows(path, "Parquet", open_table, columns)


def read_arrow(path: Path, encoding: str | None, columns: Columns, *_: object) -> Iterator[tuple[str, Any]]:
    from pyarrow import ipc

    def open_table(file: Any) -> Table:
        if file.peek(6).startswith(_INDEXED):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(file)
        return reader.schema.names, lambda names: (batch.select(names) for batch in batches)

    yield from _rows(path, "Arrow", open_table, columns)
    with path.open("rb") as file:
        file.seek(-len(_END_OF_STREAM), os.SEEK_END)
        if not file.read().endswith((_INDEXED, _END_OF_STREAM)):
            yield str(path), ValueError("it lacks the mark that ends an Arrow stream, so it is cut off; copy it again")


def _rows(path: Path, kind: str, open_table: Callable[[Any], Table], columns: Columns) -> Iterator[tuple[str, Any]]:
    import pyarrow

    number = 0
    with path.open("rb") as file:
        try:
            names, batches = open_table(file)
            watched = list(map(folded, names)) if columns.objective == "custom" else WATCHED
            wanted = [name for name in names if columns.meaning(name) or folded(name) in watched]
            unread = dict.fromkeys(names, UNREAD)
            for batch in batches(wanted):
                batch.validate(full=True)
                for start in range(0, len(batch), BATCH_ROWS):
                    part = batch.slice(start, BATCH_ROWS)
                    values = {name: _values(part[name]) for name in wanted}
                    for row in range(len(part)):
                        number += 1
                        yield f"{path}, row {number}", unread | {name: values[name][row] for name in wanted}
        except MemoryError:
            raise ValueError(f"{path} is damaged, or has a batch too large for this machine; copy it again") from None
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged or is not {kind} ({' '.join(str(error).split())[:200]}); "
                "copy it again, or fetch it with git lfs pull"
            ) from None


def _values(column: Any) -> list[Any]:
    """Return the values of a column, as JSON would hold them."""
    import pyarrow

    plain = _without_times(column.type)
    if plain != column.type:
        column = column.cast(plain)
    values = column.to_pylist(maps_as_pydicts="strict")
    if pyarrow.types.is_float32(plain):
        return [None if value is None else VerbatimFloat(str(np.float32(value))) for value in values]
    if pyarrow.types.is_decimal(plain):
        return [None if value is None else VerbatimFloat(str(value)) for value in values]
    return [_decoded(value, plain) for value in values] if _JSON in str(plain) else values


def _without_times(type_: Any) -> Any:
    """Return `type_` with text in the place of dates and times, not all of which Python can hold."""
    import pyarrow

    if pyarrow.types.is_temporal(type_):
        return pyarrow.string()
    if pyarrow.types.is_struct(type_):
        return pyarrow.struct([field.with_type(_without_times(field.type)) for field in type_.fields])
    if pyarrow.types.is_list(type_) or pyarrow.types.is_large_list(type_):
        make = pyarrow.list_ if pyarrow.types.is_list(type_) else pyarrow.large_list
        return make(type_.value_field.with_type(_without_times(type_.value_type)))
    return type_


def _decoded(value: Any, type_: Any) -> Any:
    """Return `value` with its parts of Arrow's JSON type parsed. `datasets` keeps uneven objects in that type."""
    if isinstance(value, str) and str(type_) == _JSON:
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, type_.value_type) for item in value]
    if isinstance(value, dict) and hasattr(type_, "fields"):
        return {field.name: _decoded(value[field.name], field.type) for field in type_.fields}
    return value
