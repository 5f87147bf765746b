"""The rows of Parquet files, and of the Arrow files in which `datasets` saves a data set."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

BATCH_ROWS = 256

_JSON = "extension<arrow.json>"


def read_parquet(path: Path, *_: object) -> Iterator[tuple[str, Any]]:
    from pyarrow import parquet  # A slow import, which other data is spared.

    def batches(file: Any) -> Iterable[Any]:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        return table.iter_batches(BATCH_ROWS, use_threads=False)

    return _rows(path, "Parquet", batches)


def read_arrow(path: Path, *_: object) -> Iterator[tuple[str, Any]]:
    from pyarrow import ipc

    def batches(file: Any) -> Iterable[Any]:
        if not file.peek(6).startswith(b"ARROW1"):
            return ipc.open_stream(file)
        indexed = ipc.open_file(file)
        return map(indexed.get_batch, range(indexed.num_record_batches))

    return _rows(path, "Arrow", batches)


def _rows(path: Path, kind: str, batches: Callable[[Any], Iterable[Any]]) -> Iterator[tuple[str, Any]]:
    import pyarrow

    number = 0
    with path.open("rb") as file:
        try:
            for batch in batches(file):
                batch.validate(full=True)
                encoded = {field.name: field.type for field in batch.schema if _JSON in str(field.type)}
                for start in range(0, len(batch), BATCH_ROWS):
                    for row in batch.slice(start, BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                        row |= {name: _decoded(row[name], type_) for name, type_ in encoded.items()}
                        yield f"{path}, row {(number := number + 1)}", row
        except MemoryError:
            raise ValueError(f"{path} is damaged, or has a batch too large for this machine; copy it again") from None
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged or is not {kind} ({' '.join(str(error).split())[:200]}); "
                "copy it again, or fetch it with git lfs pull"
            ) from None


def _decoded(value: Any, type_: Any) -> Any:
    """`value` with its parts of Arrow's JSON type parsed. `datasets` keeps uneven objects in that type."""
    if isinstance(value, str) and str(type_) == _JSON:
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, type_.value_type) for item in value]
    if isinstance(value, dict) and hasattr(type_, "fields"):
        return {field.name: _decoded(value[field.name], field.type) for field in type_.fields}
    return value
