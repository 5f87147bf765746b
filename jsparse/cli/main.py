"""`jsparse VERB ...`: finds the verb's module, parses its flags, and turns bad input into one line."""

import atexit
import contextlib
import functools
import gc
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jsparse
from jsparse.cli.spelling import spelt

# Each verb's module has a dataclass `Options` and a function `run(options)`, but `train`, which serves three
# verbs, has `main(words, prog)`. Only the chosen one is imported.
VERBS = {
    "tune": ("train", "Fine-tune a pretrained model on text, instructions, chats or preferences."),
    "train": ("train", "Train a language model on text files."),
    "prune": ("train", "Make a model's matrices sparse, and train it to recover."),
    "eval": ("evaluate", "Give a model's loss on some data, and score the answers that it writes."),
    "compare": ("compare", "Show runs side by side, in a table and a plot."),
    "sample": ("sample", "Write text with a model."),
    "chat": ("chat", "Talk with a model in the terminal."),
    "preview": ("preview", "Show records as the model will see them."),
    "prepare": ("prepare", "Turn text into token files."),
    "export": ("export", "Write a run's weights to a file or a Hugging Face folder."),
    "bench train": ("bench_train", "Time the train step, dense and chunk-sparse."),
    "bench finetune": ("bench_finetune", "Time the fine-tuning step beside LoRA."),
    "bench quality": ("bench_quality", "Compare recipes by their loss at equal time."),
    "bench csr": ("bench_csr", "Time the CSR layer beside a dense one."),
    "info": ("info", "Show versions, devices and back ends."),
}

# What to advise when memory runs out. The other commands have no flag that helps.
LESS_MEMORY = {
    "jsparse tune": "add --remat, --grad_accum or --tile_mlp, or lower --batch_size or --active_fraction",
    "jsparse train": "lower --batch_size, or add --grad_accum, --remat, --optimizer_state compact or --tensor_parallel",
    "jsparse prune": "add --remat or --grad_accum, or lower --batch_size, --block_size or --density",
    "jsparse eval": "lower --batch_size or --block_size, or add --dtype bfloat16 or --tensor_parallel",
    "jsparse sample": "shorten --prompt, lower --max_new_tokens, or add --dtype bfloat16 or --device cpu",
    "jsparse chat": "lower --max_new_tokens, or add --dtype bfloat16 or --device cpu",
    "jsparse bench train": "give a smaller --shape, or fewer --modes",
    "jsparse bench finetune": "add --remat, or give a smaller --model, a lower --active_fraction or fewer --methods",
    "jsparse bench quality": "give a smaller --shape",
    "jsparse bench csr": "lower --tokens, --in_features, --out_features or --density",
    "train_shakespeare.py": "lower --batch_size, --block_size, --n_layer or --n_embd",
}
# XLA's errors begin with a status, and are ValueErrors on some paths. A full disk can be RESOURCE_EXHAUSTED too.
_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED: (?!.*(?i:no space|quota))|[A-Z_]+: .*(?i:out.of.memory|alloc\w*.failed|failed to allocate)",
    re.DOTALL,
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    if argv is None:  # Imports and tracing make millions of objects; seeking cycles would take a third of a start.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        sys.setswitchinterval(5e-4)  # Else threads that read weights would wait for the one that traces at every call.
    words = list(sys.argv[1:] if argv is None else argv)
    for verb, (name, _) in VERBS.items():
        length = len(verb.split())
        if words[:length] == verb.split():
            return _run_verb(f"jsparse {verb}", name, words[length:])
    if words == ["--version"]:
        print(jsparse.__version__)
    elif set(words) <= {"bench", "-h", "--help"}:
        print("usage: jsparse VERB [--help] ...\n")
        print("\n".join(f"  {verb:<16}{summary}" for verb, (_, summary) in VERBS.items()))
    else:
        _refuse("jsparse", f"unknown command {' '.join(words[:2])!r}; choose from: {', '.join(VERBS)}")


def _run_verb(prog: str, module_name: str, words: Sequence[str]) -> None:
    from jsparse.cli.flags import parse

    with one_line_errors(prog):
        module = importlib.import_module(f"jsparse.cli.{module_name}")
        if module_name == "train":
            module.main(words, prog)
        else:
            module.run(parse(module.Options, words, prog=prog))


@contextlib.contextmanager
def one_line_errors(prog: str) -> Iterator[None]:
    """Turn bad input, or a lack of memory, into one line on standard error and exit status 2."""
    # XLA logs pages before an error that it then raises. It reads this when JAX is imported.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    _quieten_orbax()
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As in `jsparse sample | head`. Python would complain again when it flushes at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.match(str(error)):
            detail = re.split(r"\n|\. See logs", str(error))[0][:200] or "on the host"
            _refuse(prog, f"out of memory ({detail}); {LESS_MEMORY.get(prog, 'free some, or use a larger machine')}")
        if isinstance(error, RuntimeError):
            raise
        _refuse(prog, str(error))
    except KeyboardInterrupt:
        sys.exit(130)


@functools.cache
def _quieten_orbax() -> None:
    """After a save has failed, each write that was under way logs or prints a traceback, up to the very exit."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


def _refuse(prog: str, message: str) -> NoReturn:
    print(f"{prog}: error: {spelt(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(2)
