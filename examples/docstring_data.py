"""Write instruction data from Python code: given a function, say in one line what it does.

python examples/docstring_data.py docstrings.jsonl [FOLDER]

It reads Python's own library, or the code in FOLDER.
"""

import ast
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

MAX_CHARACTERS = 190


def records(source: bytes) -> Iterator[dict[str, str]]:
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef) or len(node.body) == 1:
            continue
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        if summary:
            node.body = node.body[1:]
            code = ast.unparse(node)
            if len(code) + len(summary) <= MAX_CHARACTERS:
                yield {"prompt": f"{code}\n\nWhat does it do?\n", "completion": summary}


def main(out: str = "docstrings.jsonl", folder: str = sysconfig.get_path("stdlib")) -> None:
    library = Path(folder)
    skipped = {"site-packages", "test", "tests", "idle_test", "lib2to3"}
    files = sorted(path for path in library.rglob("*.py") if skipped.isdisjoint(path.relative_to(library).parts))
    # The end of the data is held out. Shuffling whole files, and keeping an answer once, keeps it unseen.
    random.Random(0).shuffle(files)
    unique = {record["completion"]: record for path in files for record in records(path.read_bytes())}
    Path(out).write_text("".join(json.dumps(record) + "\n" for record in unique.values()))
    print(f"{len(unique):,} records in {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
