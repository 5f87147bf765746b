"""`jsparse VERB ...`: finds the verb's module, parses its flags, and turns bad input into one line."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import jsparse

Options = TypeVar("Options")

# Each module has a dataclass `Options` and a function `run(options)`. Only the chosen one is imported.
VERBS = {
    "train": ("train", "Train a language model on text files."),
    "eval": ("evaluate", "Give a run's loss and perplexity on a text."),
    "sample": ("sample", "Write text with a run's model."),
    "prepare": ("prepare", "Turn text into token files."),
    "export": ("export", "Write a run's weights to one file."),
    "bench train": ("bench_train", "Time the train step, dense and chunk-sparse."),
    "bench csr": ("bench_csr", "Time the CSR layer beside a dense one."),
    "bench prepare": ("bench_prepare", "Time the preparation of a large text."),
    "info": ("info", "Show versions, devices and back ends."),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line. Bad input ends in one line on standard error and exit status 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    for verb, (name, _) in VERBS.items():
        length = len(verb.split())
        if words[:length] == verb.split():
            module = importlib.import_module(f"jsparse.cli.{name}")
            return run_command(module.Options, module.run, words[length:], prog=f"jsparse {verb}")
    if words == ["--version"]:
        print(jsparse.__version__)
    elif set(words) <= {"bench", "-h", "--help"}:
        print("usage: jsparse VERB [--help] ...\n")
        print("\n".join(f"  {verb:<16}{summary}" for verb, (_, summary) in VERBS.items()))
    else:
        _refuse("jsparse", f"unknown command {' '.join(words[:2])!r}; choose from: {', '.join(VERBS)}")


def run_command(
    options: type[Options], run: Callable[[Options], None], argv: Sequence[str] | None, *, prog: str
) -> None:
    """Parse `argv` into the dataclass `options`, and call `run` with it."""
    from jsparse.cli.flags import parse

    try:
        run(parse(options, sys.argv[1:] if argv is None else argv, prog=prog))
    except (ValueError, OSError) as error:
        _refuse(prog, str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _refuse(prog: str, message: str) -> NoReturn:
    print(f"{prog}: error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(2)
