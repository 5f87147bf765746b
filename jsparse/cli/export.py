"""`jsparse export`."""

import dataclasses
from pathlib import Path
from typing import Literal

import tyro

from jsparse.cli.spelling import note
from jsparse.io.delta import write_delta
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_export import check_replaceable, write_hub_folder
from jsparse.io.nfv1 import write_nfv1
from jsparse.io.weights import Header, is_export, write_weights
from jsparse.printable import printable
from jsparse.runs import carried_tokenizer
from jsparse.runs.anchoring import anchored_source
from jsparse.runs.folder import read_record, read_tokenizer
from jsparse.runs.sources import describe

_BY_ENDING = {"": "safetensors", ".safetensors": "safetensors", ".nfv1": "nfv1", ".delta": "delta"}


@dataclasses.dataclass(frozen=True)
class Options:
    """Write the weights of a run's newest checkpoint, for Transformers or for jsparse's train, eval and sample."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    out: Path
    """The file to write, or for hf the folder. An earlier export of that name is replaced."""
    format: Literal["safetensors", "hf", "delta", "nfv1"] | None = None
    """safetensors also holds the settings and the tokenizer, hf is a Hugging Face folder, and delta holds only what
    changed since --init_from. Default: as --out ends, and safetensors if it has no ending."""
    base: str | None = None
    """For a delta: where the weights that the run began from are now, if they have moved."""


def run(options: Options) -> None:
    folder, out = options.run.expanduser(), options.out.expanduser()
    if (kind := options.format or _BY_ENDING.get(out.suffix.lower())) is None:
        raise ValueError(f"--out {out}: no format ends in {out.suffix}; give --format safetensors, hf, delta or nfv1")
    record = read_record(folder)
    model, tokenizer = record.config.model, read_tokenizer(folder)
    if options.base is not None and kind != "delta":
        raise ValueError("--base has no effect without --format delta; add that, or drop it")
    if out.exists() and _is_base(out, folder, options.base):  # First, since other refusals advise deleting it.
        raise ValueError(f"--out {out} is the run's own base, which its deltas need; give another name")
    if kind == "hf":
        hub_settings(model)  # A refusal need not wait for the checkpoint.
        check_replaceable(out)
    elif out.is_dir():
        raise ValueError(f"--out {out} is a folder; give a file's name, or add --format hf")
    elif out.is_file() and out.stat().st_size and not is_export(out):
        raise ValueError(f"--out {out} exists and is not an export; give another name")

    from jsparse.runs.base import read_base
    from jsparse.runs.weights import base_weights, count_weights, run_weights

    step, tensors = run_weights(folder, note)
    header, count = Header(model, tokenizer.name, record.tokenizer_fingerprint), f"{count_weights(model):,}"
    if kind == "nfv1":
        write_nfv1(out, tensors)
    elif kind == "safetensors":
        write_weights(out, tensors, header._replace(saved_tokenizer=carried_tokenizer.pack(tokenizer)))
    elif kind == "hf":
        begin = tokenizer.special_tokens.get(tokenizer.named_tokens.get("bos_token", ""), tokenizer.end_of_text)
        write_hub_folder(out, tensors, model, tokenizer.hub_files(), begin_id=begin, stop_ids=tokenizer.stop_ids)
    else:
        base = read_base(folder)
        base = base._replace(name=anchored_source(options.base or base.name))
        before, described = base_weights(base, model, note), describe(base.name)
        saved = carried_tokenizer.pack(tokenizer, None if described is None else described.tokenizer)
        header = header._replace(saved_tokenizer=saved)
        count = f"{write_delta(out, tensors, before, base, header, record.config.sparsity.chunk_size):,} of {count}"
    print(printable(f"{out}: {count} weights of step {step:,}, as {kind}"))


def _is_base(path: Path, run: Path, moved_to: str | None) -> bool:
    from jsparse.runs.base import BASE_FILE, read_base

    bases = [moved_to, read_base(run).name if (run / BASE_FILE).exists() else None]
    return str(path.resolve()) in [anchored_source(name) for name in bases if name]
