"""`jsparse VERB ...`: finds the verb's module, parses its flags, and turns bad input into one line."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jsparse
from jsparse.training.printable import printable

# Each module has a dataclass `Options` and a function `run(options)`, and may have its own `parse_options`.
# Only the chosen one is imported.
VERBS = {
    "train": ("train", "Train a language model on text files."),
    "eval": ("evaluate", "Give a run's loss and perplexity on a text."),
    "sample": ("sample", "Write text with a run's model."),
    "prepare": ("prepare", "Turn text into token files."),
    "export": ("export", "Write a run's weights to one file."),
    "bench train": ("bench_train", "Time the train step, dense and chunk-sparse."),
    "bench csr": ("bench_csr", "Time the CSR layer beside a dense one."),
    "bench parallel": ("bench_parallel", "Count the bytes that a sharded step exchanges and holds."),
    "bench prepare": ("bench_prepare", "Time the preparation of a large text."),
    "info": ("info", "Show versions, devices and back ends."),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    words = list(sys.argv[1:] if argv is None else argv)
    for verb, (name, _) in VERBS.items():
        length = len(verb.split())
        if words[:length] == verb.split():
            from jsparse.cli.flags import parse

            module, prog = importlib.import_module(f"jsparse.cli.{name}"), f"jsparse {verb}"
            with one_line_errors(prog):
                read = getattr(module, "parse_options", functools.partial(parse, module.Options))
                return module.run(read(words[length:], prog=prog))
    if words == ["--version"]:
        print(jsparse.__version__)
    elif set(words) <= {"bench", "-h", "--help"}:
        print("usage: jsparse VERB [--help] ...\n")
        print("\n".join(f"  {verb:<16}{summary}" for verb, (_, summary) in VERBS.items()))
    else:
        _refuse("jsparse", f"unknown command {' '.join(words[:2])!r}; choose from: {', '.join(VERBS)}")


@contextlib.contextmanager
def one_line_errors(prog: str) -> Iterator[None]:
    """Turn bad input into one line on standard error and exit status 2."""
    try:
        yield
    except (ValueError, OSError) as error:
        _refuse(prog, str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _refuse(prog: str, message: str) -> NoReturn:
    print(f"{prog}: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(2)
