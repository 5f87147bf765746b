"""`jsparse train`, `jsparse tune` and `jsparse prune`, which differ only in their recipes and flags."""

import dataclasses
import importlib
import operator
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jsparse import api
from jsparse.cli.main import one_line_errors
from jsparse.cli.run_flags import Cluster, parse_settings
from jsparse.cli.spelling import log
from jsparse.config.settings import Settings
from jsparse.data.sources import paths
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.printable import Verbatim
from jsparse.runs.result import Interrupted
from jsparse.store.folder import read_record


def main(words: Sequence[str], prog: str) -> None:
    """Parse the flags, join the cluster, and call the library's function of the verb's name."""
    verb: Any = prog.split()[-1]
    settings = parse_settings(verb, words)
    cluster = Cluster(**{field.name: settings.pop(field.name, None) for field in dataclasses.fields(Cluster)})
    if settings.pop("dry_run", False):
        from jsparse.cli.gpu_memory import take_free_memory

        processes = 1 if cluster.num_processes is None else cluster.num_processes
        if processes == 1:
            take_free_memory()
        api.plan(**settings, tuning=verb == "tune", num_processes=processes, log=log)
        return
    if "data" in settings:
        paths.expand(settings["data"])  # A wrong path is named before JAX loads.
    from jsparse.parallel import hosts

    hosts.join(*dataclasses.astuple(cluster))
    if not hosts.is_distributed():
        _call(getattr(api, verb), settings)
        return
    try:
        with one_line_errors(prog), hosts.naming_lost_peers():
            _call(getattr(api, verb), settings)
    except SystemExit as stop:
        if stop.code != 2:
            raise
        _exit_at_once(2)  # An ordinary exit waits for the other processes, which may be dead, or waiting for this one.


def _call(verb: Callable[..., Any], settings: Settings) -> None:
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.cli.gpu_memory import take_free_memory
    from jsparse.parallel import hosts

    with ThreadPoolExecutor(1) as thread:  # They start the driver, which takes about as long as the imports.
        started = thread.map(operator.call, (take_free_memory, keep_compiled_steps))
        importlib.import_module("jsparse.runs.training")
    list(started)
    conclude: Callable[[str], None] = log if hosts.is_first() else lambda text: None
    try:
        verb(**settings, log=log)
    except Interrupted as stop:
        if stop.step is None:
            _exit_at_once(128 + stop.signal)
        conclude(f"Stopped and saved after step {stop.step:,}; add --resume to continue")
        sys.exit(128 + stop.signal)
    conclude(f"The model, its metrics and plots are in {settings['out']}")
    conclude(Verbatim(f"Next: {_next_command(settings['out'], settings.get('export'))}"))


def _next_command(out: str, export: str | None) -> str:
    """Suggest exporting a pretrained model that has not been exported, and trying out any other."""
    run = Path(out).expanduser()
    if export is None and read_record(run).config.model.model_type is not None:
        folder = run.with_name(f"{run.name}_model") if run.name not in ("", "..") else run / "model"
        return shlex.join(["jsparse", "export", str(run), "--format", "hf", "--out", str(folder)])
    verb = "chat" if load_tokenizer(run).chat_template else "sample"
    return shlex.join(["jsparse", verb, str(Path(export or out).expanduser())])


def _exit_at_once(status: int) -> None:
    sys.stderr.flush()
    os._exit(status)
