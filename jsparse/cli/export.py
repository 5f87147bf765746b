"""`jsparse export`."""

import dataclasses
import signal
import sys
from pathlib import Path

import tyro

from jsparse.cli.flags import Step
from jsparse.cli.spelling import note
from jsparse.printable import printable
from jsparse.store.export import ExportType, Format, export
from jsparse.store.sources import open_source


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the weights of a run's checkpoint, for Transformers or for jsparse's train, eval and sample.

    A run that has diverged or not finished needs --step.
    """

    run: tyro.conf.Positional[Path]
    """The run's folder, or a delta or another export to convert."""
    out: Path
    """The Hugging Face folder to write, or a .safetensors or .delta file. An earlier export is replaced."""
    format: Format | None = None
    """safetensors also holds the settings and the tokenizer, hf is a Hugging Face folder, and delta holds only what
    changed since --init_from. Default: as --out ends, and hf if it has no ending."""
    step: Step = None
    dtype: ExportType | None = None
    """The type of all tensors. Default: for hf that of the base, and else whatever keeps every bit."""
    base: str | None = None
    """Where the weights that the run began from are now, if they have moved."""


def run(options: Options) -> None:
    source = options.run.expanduser()
    if not source.exists():  # A misspelt folder is not looked for on the hub.
        raise ValueError(f"{source} is not a run or an export, as it does not exist; give the `out` of jsparse tune")
    model = open_source(source, step=options.step)
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Removes the partial file.
    try:
        done = export(model, options.out.expanduser(), options.format, note, base=options.base, dtype=options.dtype)
    except ValueError as error:
        raise ValueError(str(error).replace("`path`", "`out`")) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    count = f"{done.written:,} of {done.weights:,}" if done.format == "delta" else f"{done.weights:,}"
    step = "" if model.step is None else f" of step {model.step:,}"
    print(printable(f"{done.path}: {count} weights{step}, as {done.format}"))
