"""`jsparse train`."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jsparse.cli.flags import given_flags
from jsparse.cli.main import one_line_errors
from jsparse.cli.spelling import spelt
from jsparse.config.run import RunConfig, layered
from jsparse.config.settings import Settings, flatten, kinds, updated
from jsparse.config.training import COMPACT_RECIPE, FINE_TUNING
from jsparse.data import paths
from jsparse.runs.folder import is_run, read_record
from jsparse.runs.settings_file import read_toml
from jsparse.runs.sources import describe, kind_of, tokenizer_name


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Several hosts. Slurm, Open MPI and TPU pods are found without these flags."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    num_processes: int | None = None
    """Processes in the job."""
    process_id: int | None = None
    """This process's number, from 0."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Train a language model on text files: jsparse train --data my_books/ --out run

    With --init_from a Hugging Face model, or with --optimizer_state compact, these defaults differ: --optimizer_state
    compact --active_fraction 0.25 --policy importance --budget weights --warmup_steps 0 --anneal_steps 0. A Hugging
    Face model also gets --learning_rate 2e-4. With --init_from a run, the defaults are that run's sparsity and
    optimizer settings, and its --seed plus 1.
    """

    out: str = ""
    """The run's folder, for its settings, metrics, checkpoints and plots. Required."""
    config: str | None = None
    """A TOML file of these settings. Flags win over it."""
    resume: bool = False
    """Continue the run in --out, with its saved settings, from its newest checkpoint; start it if there is none."""
    run: RunConfig = dataclasses.field(default_factory=RunConfig)
    cluster: Cluster = dataclasses.field(default_factory=Cluster)


def parse_options(words: Sequence[str], *, prog: str) -> Options:
    """Flags win over the TOML file, and that over the settings of the run that is resumed or started from."""
    given = given_flags(Options(), words, prog=prog, hidden=["vocab_size"])
    if given.get("config") is not None:
        known = {name: kind for name, kind in kinds(Options).items() if name not in ("vocab_size", "config")}
        given = layered(read_toml(Path(given["config"]).expanduser(), known), given)
    if not given.get("out"):
        raise ValueError("--out is missing; give a folder for the run")
    return updated(Options(), layered(_inherited(given), given))


def run(options: Options) -> None:
    paths.expand(options.run.dataset.data)  # A wrong path is named before JAX loads.
    from jsparse.parallel import hosts

    hosts.join(*dataclasses.astuple(options.cluster))
    if not hosts.is_distributed():
        return _train(options)
    try:
        with one_line_errors("jsparse train"), hosts.naming_lost_peers():
            _train(options)
    except SystemExit as stop:
        if stop.code != 2:
            raise
        # An ordinary exit waits for the other processes, which may be dead, or waiting for this one.
        sys.stderr.flush()
        os._exit(2)


def _inherited(given: Settings) -> Settings:
    if given.get("resume") and is_run(out := Path(given["out"]).expanduser()):
        return flatten(read_record(out).config)
    recipe = COMPACT_RECIPE if given.get("optimizer_state") == "compact" else {}
    if (source := given.get("init_from")) is not None and (description := describe(source, given.get("base"))):
        tokenizer = tokenizer_name(source, description, given.get("tokenizer"))
        if description.pretrained:
            recipe = FINE_TUNING
        elif kind_of(source) == "run":
            before = read_record(Path(source).expanduser()).config
            # With the same seed it would take the same batches and the same chunks again.
            inherited = flatten(before.sparsity) | flatten(before.optimizer) | {"seed": before.init.seed + 1}
            recipe = inherited if before.sparsity.optimizer_state == "compact" else inherited | recipe
        return recipe | flatten(description.model) | {"tokenizer": tokenizer}
    return recipe


def _train(options: Options) -> None:
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.parallel import hosts
    from jsparse.runs.training import train

    def log(text: str) -> None:
        if hosts.is_first():
            print(spelt(text), flush=True)

    keep_compiled_steps()
    ending = train(options.run, Path(options.out).expanduser(), resume=options.resume, log=log)
    if ending.timed_steps:
        log(
            f"{1e3 * ending.seconds / ending.timed_steps:.2f} ms a step over {ending.timed_steps:,} steps, with "
            f"logging and saving; the last checkpoint then took {ending.last_save_seconds:.1f} s"
        )
    if ending.signal is not None:
        log(f"Stopped and saved after step {ending.step:,}; add --resume to continue")
        sys.exit(128 + ending.signal)
    log(f"The model, its metrics and plots are in {options.out}")
