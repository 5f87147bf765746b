"""`jsparse export`."""

import dataclasses
from pathlib import Path
from typing import cast, get_args

import tyro

from jsparse.formats.weights import Description, Format, is_weights, write_weights
from jsparse.training.printable import note, printable
from jsparse.training.run_folder import read_record, read_tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the weights of a run's newest checkpoint to one file, which --init_from of jsparse train takes."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    out: Path
    """The file to write. An earlier export of that name is replaced."""
    format: Format | None = None
    """Default: nfv1 if --out ends so, else safetensors, which also holds the model's settings."""


def run(options: Options) -> None:
    folder, out = options.run.expanduser(), options.out.expanduser()
    record, ending = read_record(folder), out.suffix.lower().removeprefix(".")
    kind = options.format or cast(Format, ending if ending in get_args(Format) else "safetensors")
    if out.is_file() and out.stat().st_size and not is_weights(out):
        raise ValueError(f"--out {out} exists and is not an export; give another name")

    from jsparse.training.weights import run_weights

    step, tensors = run_weights(folder, note)
    description = Description(record.config.model, read_tokenizer(folder).name, record.tokenizer_fingerprint)
    write_weights(out, kind, tensors, description)
    print(printable(f"{out}: {sum(t.size for t in tensors.values()):,} weights of step {step:,}, as {kind}"))
