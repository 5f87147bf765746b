"""Text that does not repeat and needs no download: the source files of the installed packages."""

import collections
import contextlib
import hashlib
import json
import sysconfig
from pathlib import Path

SUFFIXES = {"python": (".py",), "c++": (".h", ".hpp", ".cuh", ".cc", ".cpp", ".cu")}
MAX_FILE_BYTES = 100_000  # Larger files are mostly generated tables.
MAX_BYTES = 200_000_000
VARIED_FILES, VARIED_BYTES = 40, 40_000_000


def gather_sources(language: str, out: Path, *, varied: bool = False) -> Path:
    """Write each distinct file once to `out` as JSON Lines, in an order that has nothing to do with its package.

    `varied` takes only a few files of each folder, as generators fill some with near copies, and less in all.
    """
    folders = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib", "include")}
    paths = {path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES[language]}
    by_hash = {}
    for path in sorted(paths):  # Or chance would say in whose folder a file with copies counts.
        with contextlib.suppress(OSError, UnicodeError):
            if 0 < path.stat().st_size <= MAX_FILE_BYTES:
                by_hash[hashlib.sha256(path.read_text("utf-8").encode()).digest()] = path
    taken: collections.Counter[Path] = collections.Counter()
    with out.open("w") as file:
        for _, path in sorted(by_hash.items()):
            taken[path.parent] += 1
            if not varied or taken[path.parent] <= VARIED_FILES:
                file.write(json.dumps({"text": path.read_text("utf-8")}) + "\n")
            if file.tell() > (VARIED_BYTES if varied else MAX_BYTES):
                break
    return out
