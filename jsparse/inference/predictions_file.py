"""The file of predictions, in JSON Lines. It replaces nothing but an earlier file of predictions."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.data.sources import paths
from jsparse.inference.scoring import Prediction

# JSON allows these as they are, but terminals obey them, or readers take them for the end of a line.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@contextlib.contextmanager
def predictions_writer(path: Path, data: Sequence[str]) -> Iterator[Callable[[Sequence[Prediction]], None]]:
    """Yield a function that writes the file, which appears when the block ends. A bad `path` is refused at once."""
    check_path(path, data)
    with atomic_write(path) as file:
        yield lambda predictions: file.writelines(map(_line, predictions))


def check_path(path: Path, data: Sequence[str]) -> None:
    """Refuse a file that is part of `data` or would become so, and one that holds anything but predictions."""
    target = path.resolve()
    for pattern in data:
        is_within = any(target.is_relative_to(source.resolve()) for source in _existing(pattern))
        if is_within or path.absolute().match(str(Path(pattern).expanduser().absolute())):
            raise ValueError(f"`predictions` {path} is among the data {pattern}; give a file elsewhere")
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise ValueError(f"`predictions` is written as JSON Lines; give a file that ends in .jsonl, not {path}")
    if path.exists() and not (path.is_file() and _holds_only_predictions(path)):
        raise ValueError(f"`predictions` {path} exists, and holds something else; give a new file")


def _existing(pattern: str) -> list[Path]:
    """A run's data may have gone since, if the run has kept its tokens."""
    with contextlib.suppress(ValueError):
        return paths.expand([pattern])
    return []


def _holds_only_predictions(path: Path) -> bool:
    with contextlib.suppress(ValueError, TypeError, RecursionError), path.open("rb") as file:
        return all(tuple(json.loads(line)) == Prediction._fields for line in file)
    return False


def _line(prediction: Prediction) -> bytes:
    text = json.dumps(prediction._asdict(), ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
