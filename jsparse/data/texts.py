"""The texts of some files, for a program that wants them as strings."""

import os
from collections.abc import Iterator

from jsparse.config.data import SourceConfig
from jsparse.data.records.documents import DocumentReader
from jsparse.data.sources.files import find_sources
from jsparse.data.tally import Tally


def read_documents(
    path: str | os.PathLike[str], *, encoding: str | None = None, text_field: str = "text"
) -> Iterator[str]:
    """The documents of a file, folder or glob, one at a time.

    A plain text is one document, and so is a record of JSON or a table. A literal `<|endoftext|>` parts documents,
    and blank ones are left out. `encoding` is that of files that are not UTF-8 and have no byte-order mark.
    """
    sources = find_sources([path], "read", "path")
    if sources.tokens:
        raise ValueError(f"{sources.tokens[0]} holds token ids, not text; give a file of text")
    for document in DocumentReader(sources.texts, SourceConfig(encoding=encoding, text_field=text_field), Tally()):
        if not isinstance(document.content, Iterator):
            what = "token ids" if isinstance(document.content, list) else "an instruction"
            raise ValueError(f"{document.place} holds {what}, not text; give a file of text")
        yield "".join(document.content)
