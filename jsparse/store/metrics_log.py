"""`metrics.jsonl`, and its copy for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jsparse.atomic import atomic_write
from jsparse.store.folder import METRICS, TENSORBOARD

Row = dict[str, Any]


def read_rows(run: Path) -> list[Row]:
    """The rows of a run, without a line that a kill or a full disk cut short."""
    rows = []
    for line in (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            if isinstance((row := json.loads(line))["step"], int):
                _line(row)  # A number that is not finite could not be written again.
                rows.append(row)
    return rows


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise ValueError("`tensorboard` needs that package; install jsparse with its tensorboard extra") from None


@contextlib.contextmanager
def metrics_log(run: Path, start: int, *, tensorboard: bool) -> Iterator[Callable[[Row], None]]:
    """A function that logs a row. Rows after step `start` are dropped first, as those steps will be taken again."""
    rows = [row for row in read_rows(run) if start and row["step"] <= start]
    with atomic_write(run / METRICS) as file:
        file.writelines(map(_line, rows))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((run / METRICS).open("ab", buffering=0))
        mirror = stack.enter_context(_board(run / TENSORBOARD)) if tensorboard else lambda row: None
        for row in rows:
            mirror(row)

        def write(row: Row) -> None:
            line = _line(row)
            try:
                while line:
                    line = line[log.write(line) :]
            except OSError as error:
                raise OSError(f"could not write {log.name} ({error.strerror}); make room and add `resume`") from error
            mirror(row)

        yield write


@contextlib.contextmanager
def _board(folder: Path) -> Iterator[Callable[[Row], None]]:
    """A new event file in place of the earlier ones, so that each step shows once there too."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for earlier in folder.glob("events.out.tfevents.*.jsparse"):
        earlier.unlink()
    writer = EventFileWriter(str(folder.resolve()), max_queue_size=1000, flush_secs=10, filename_suffix=".jsparse")

    def write(row: Row) -> None:
        values = [{"tag": name, "simple_value": v} for name, v in row.items() if name != "step" and v is not None]
        writer.add_event(Event(wall_time=time.time(), step=row["step"], summary={"value": values}))

    with contextlib.closing(writer):
        yield write


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
