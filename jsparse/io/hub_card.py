"""A model's card, which is its README.md: YAML metadata between two lines of dashes, and then Markdown."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CARD = "README.md"
HUB = "https://huggingface.co"

_LICENCE_ID = re.compile(r"[\w.+ -]{1,100}")
_ADDRESS = re.compile(r"https?://[\w.-]+(/[\w./%#?=&+~-]*)?", re.ASCII)
_FILE_BESIDE = re.compile(r"\w[\w.-]*", re.ASCII)


def read_metadata(card: Path) -> dict[str, Any]:
    """Return the metadata of a card, in which every scalar is text. It is empty if the card has none."""
    import yaml

    text = card.read_text("utf-8-sig", errors="replace")
    header = re.match(r"\s*---[ \t]*\n(.*?)^---", text, re.DOTALL | re.MULTILINE)
    try:
        metadata = header and yaml.load(header[1].expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"the metadata in its {CARD} is not YAML") from None
    return metadata if isinstance(metadata, dict) else {}


def licence_of(metadata: Mapping[str, Any], files_at: str | None) -> dict[str, Any]:
    """Return the entries that state the licence, if they are names and web addresses, and so no markup or path.

    A link to a file beside the card is kept only if `files_at` gives the address of those files.
    """
    given, name, link = (metadata.get(key) for key in ("license", "license_name", "license_link"))
    ids = [id_ for id_ in (given if isinstance(given, list) else [given]) if _is(_LICENCE_ID, id_)]
    if not ids:
        return {}
    licence = {"license": ids if len(ids) > 1 else ids[0]}
    if _is(_LICENCE_ID, name):
        licence["license_name"] = name
    if _is(_ADDRESS, link):
        licence["license_link"] = link
    elif files_at and isinstance(link, str) and _is(_FILE_BESIDE, link.removeprefix("./")):
        licence["license_link"] = f"{files_at}/{link.removeprefix('./')}"
    return licence


def card_text(metadata: Mapping[str, Any], paragraphs: list[str]) -> bytes:
    """Return the content of a card."""
    import yaml

    header = f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False)}---"
    return ("\n\n".join([header, *paragraphs]) + "\n").encode()


def code(text: str) -> str:
    """Return Markdown that shows `text` as it is, also in a table. What could end the span or the cell is escaped."""
    return "`" + re.sub(r"[`|]|[^ -~\w]", lambda found: f"\\u{ord(found[0]):04x}", text) + "`"


def _is(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None
