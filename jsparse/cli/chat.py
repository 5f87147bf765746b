"""`jsparse chat`."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator

from jsparse.cli.sampling import Sampling, checked
from jsparse.cli.spelling import log_aside, note
from jsparse.printable import printable

_CHANNEL = re.compile(r"<\|channel\|>\w+<\|message\|>")
"""gpt-oss opens each part of an answer so. Its template takes only the text of the last part as an earlier turn."""


@dataclasses.dataclass(frozen=True)
class Options(Sampling):
    """Talk with a model. Each line is a turn; Ctrl-C cuts an answer short, and Ctrl-D ends the chat."""

    max_new_tokens: int = 1024
    """The most tokens in an answer."""


def run(options: Options) -> None:
    settings, messages = options.settings, options.opening
    model, first = options.open(), len(messages)
    context = model.model.config.positions
    room = context - min(options.max_new_tokens, context // 4)
    for turn, line in enumerate(_lines()):
        messages.append({"role": "user", "content": checked("the line", line)})
        held = len(messages)
        while len(messages) > first + 1 and len(model.tokenizer.encode_chat(messages)) > room:
            del messages[first : first + 2]
        if len(messages) < held:
            note(f"the oldest turns are left out, as the model's context is {context:,} tokens")
        pieces: list[str] = []

        def show(piece: str, pieces: list[str] = pieces) -> None:
            pieces.append(piece)
            print(printable(piece), end="", flush=True)

        try:
            model.chat(messages, stream=show, **settings | {"seed": options.seed + turn})
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        messages.append({"role": "assistant", "content": _CHANNEL.split("".join(pieces))[-1]})


def _lines() -> Iterator[str]:
    """Yield the lines of input that are not blank. A terminal gets a prompt and line editing."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        log_aside("Ctrl-C cuts an answer short, and Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if interactive else "")
            if line.strip():
                yield line
    if interactive:
        print()
