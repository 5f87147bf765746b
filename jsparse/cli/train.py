"""`jsparse train`."""

import dataclasses
import importlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jsparse import api
from jsparse.cli.flags import given_flags
from jsparse.cli.main import one_line_errors
from jsparse.cli.spelling import log
from jsparse.config.model import GPTConfig
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, kinds
from jsparse.data.sources import paths
from jsparse.printable import Verbatim
from jsparse.runs.result import Interrupted
from jsparse.runs.settings import KNOWN, with_file
from jsparse.store.folder import read_record

OF_THE_SOURCE = kinds(GPTConfig).keys() - {"block_size", "dropout", "attention_dropout"}
"""The settings that a stored model brings."""


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Several hosts. Slurm, Open MPI and TPU pods are found without flags, but Open MPI 5 needs --coordinator."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    num_processes: int | None = None
    """Processes in the job."""
    process_id: int | None = None
    """This process's number, from 0."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Train a language model on text files: jsparse train --data my_books/ --out run

    With --init_from a pretrained model, the defaults are those of jsparse tune; a flag of chunks then asks for chunks.
    With --init_from a run, they are that run's sparsity and optimizer settings, and its --seed plus 1.
    --optimizer_state compact brings --active_fraction 0.25 --policy importance --budget weights --warmup_steps 0
    --anneal_steps 0.
    """

    out: str = ""
    """The run's folder, for its settings, metrics, checkpoints and plots. Required."""
    config: str | None = None
    """A TOML file of these settings. Flags win over it."""
    resume: bool = False
    """Continue the run in --out, with its saved settings, from its newest checkpoint; start it if there is none."""
    overwrite: bool = False
    """Replace the run in --out, once the new one is ready for its first step. Other files there stay."""
    dry_run: bool = False
    """Only print the memory for each card and host, and the bytes that a step exchanges. It needs just the model's
    config.json: --data_parallel, --tensor_parallel, --device_memory and --num_processes may describe other machines."""
    run: RunConfig = dataclasses.field(default_factory=RunConfig)
    cluster: Cluster = dataclasses.field(default_factory=Cluster)


def parse_options(words: Sequence[str], *, prog: str) -> Settings:
    return given_settings(given_flags(Options(), words, prog=prog, hidden=["vocab_size"]))


def given_settings(flags: Settings) -> Settings:
    """The flags over the TOML file, which may also describe the cluster."""
    return with_file(flags, KNOWN | kinds(Cluster))


def run(settings: Settings) -> None:
    launch(api.train, settings, "jsparse train")


def launch(verb: Callable[..., Any], settings: Settings, prog: str) -> None:
    """Join the cluster, and call `verb` with the other settings."""
    cluster = Cluster(**{name: settings.pop(name) for name in kinds(Cluster) if name in settings})
    if settings.pop("dry_run", False):
        processes = 1 if cluster.num_processes is None else cluster.num_processes
        api.plan(**settings, tuning=verb is api.tune, num_processes=processes, log=log)
        return None
    if "data" in settings:
        paths.expand(settings["data"])  # A wrong path is named before JAX loads.
    from jsparse.parallel import hosts

    hosts.join(*dataclasses.astuple(cluster))
    if not hosts.is_distributed():
        return _call(verb, settings)
    try:
        with one_line_errors(prog), hosts.naming_lost_peers():
            _call(verb, settings)
    except SystemExit as stop:
        if stop.code != 2:
            raise
        _exit_at_once(2)  # An ordinary exit waits for the other processes, which may be dead, or waiting for this one.


def _call(verb: Callable[..., Any], settings: Settings) -> None:
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.parallel import hosts

    with ThreadPoolExecutor(1) as thread:  # It starts the driver, which takes about as long as the imports.
        started = thread.submit(keep_compiled_steps)
        importlib.import_module("jsparse.runs.training")
    started.result()
    conclude: Callable[[str], None] = log if hosts.is_first() else lambda text: None
    try:
        verb(**settings, log=log)
    except Interrupted as stop:
        if stop.step is None:
            _exit_at_once(128 + stop.signal)
        conclude(f"Stopped and saved after step {stop.step:,}; add --resume to continue")
        sys.exit(128 + stop.signal)
    conclude(f"The model, its metrics and plots are in {settings['out']}")
    conclude(Verbatim(f"Next: {_next_command(settings['out'])}"))


def _next_command(out: str) -> str:
    """A model that came from a Hugging Face folder goes back to one, and any other is tried out."""
    run = Path(out).expanduser()
    if read_record(run).config.model.model_type is None:
        return shlex.join(["jsparse", "sample", str(run)])
    folder = run.with_name(f"{run.name}_model") if run.name not in ("", "..") else run / "model"
    return shlex.join(["jsparse", "export", str(run), "--format", "hf", "--out", str(folder)])


def _exit_at_once(status: int) -> None:
    sys.stderr.flush()
    os._exit(status)
