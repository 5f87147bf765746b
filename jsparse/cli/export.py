"""`jsparse export`."""

import dataclasses
import signal
import sys
from pathlib import Path

import tyro

from jsparse.cli.flags import Step
from jsparse.cli.spelling import note
from jsparse.data.hub import is_hub_name
from jsparse.printable import printable
from jsparse.store.export import ExportType, Format, export
from jsparse.store.folder import absolute_source
from jsparse.store.sources import is_adapter, open_source


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the weights of a run's checkpoint, for Transformers or for jsparse's train, eval and sample.

    A run that has diverged or not finished needs --step.
    """

    run: tyro.conf.Positional[Path]
    """The run's folder, or what else to convert: a delta, another export, or a PEFT adapter to merge."""
    out: Path
    """The folder to write, or a .safetensors or .delta file. An earlier export is replaced."""
    format: Format | None = None
    """hf is a Hugging Face folder, peft a folder with only LoRA's adapters, safetensors also holds the settings and the
    tokenizer, and delta only what changed since --init_from. Default: as --out ends, and hf if it has no ending."""
    step: Step = None
    dtype: ExportType | None = None
    """The type of all tensors. Default: for hf that of the base, and else whatever keeps every bit."""
    base: str | None = None
    """Where the weights that the run or the adapter began from are now, if they have moved."""


def run(options: Options) -> None:
    source = options.run.expanduser()
    # A misspelt folder is not looked for on the hub.
    is_on_hub = not source.parent.exists() and is_hub_name(str(source))
    if not (source.exists() or is_on_hub):
        raise ValueError(f"{source} is not a run or an export, as it does not exist; give the `out` of jsparse tune")
    model = open_source(source, options.base if is_adapter(absolute_source(source)) else None, step=options.step)
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Removes the partial file.
    try:
        done = export(model, options.out.expanduser(), options.format, note, base=options.base, dtype=options.dtype)
    except ValueError as error:
        raise ValueError(str(error).replace("`path`", "`out`")) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    counts = {"delta": f"{done.written:,} of {done.weights:,}", "peft": f"{done.written:,}"}
    count = counts.get(done.format, f"{done.weights:,}")
    step = "" if model.step is None else f" of step {model.step:,}"
    print(printable(f"{done.path}: {count} weights{step}, as {done.format}"))
