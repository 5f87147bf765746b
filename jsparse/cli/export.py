"""`jsparse export`."""

import dataclasses
import signal
import sys
from pathlib import Path

import tyro

from jsparse.cli.flags import Step
from jsparse.cli.spelling import note
from jsparse.printable import printable
from jsparse.runs.export import Format
from jsparse.runs.folder import read_record
from jsparse.runs.language_model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the weights of a run's checkpoint, for Transformers or for jsparse's train, eval and sample."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    out: Path
    """The file to write, or for hf the folder. An earlier export of that name is replaced."""
    format: Format | None = None
    """safetensors also holds the settings and the tokenizer, hf is a Hugging Face folder, and delta holds only what
    changed since --init_from. Default: as --out ends, and safetensors if it has no ending."""
    step: Step = None
    base: str | None = None
    """For a delta: where the weights that the run began from are now, if they have moved."""


def run(options: Options) -> None:
    read_record(options.run.expanduser())  # A misspelt folder is not looked for on the hub.
    model = LanguageModel(options.run, step=options.step, log=note)
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Removes the partial file.
    try:
        done = model.export(options.out, options.format, base=options.base)
    except ValueError as error:
        raise ValueError(str(error).replace("`path`", "`out`")) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    count = f"{done.written:,} of {done.weights:,}" if done.format == "delta" else f"{done.weights:,}"
    print(printable(f"{done.path}: {count} weights of step {model.step:,}, as {done.format}"))
