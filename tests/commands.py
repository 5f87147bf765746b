"""Fixtures for whole runs of the command line, each in a real process of its own on one CPU device.

The processes are forked from one that has only imported `preloaded.py`.
"""

import importlib
import json
import multiprocessing
import os
import shutil
import socket
import string
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from jsparse.cli.main import main

SAMPLES = Path(__file__).parent / "pretrained"
PATIENCE = 300
TINY = "--tokenizer bytes --n_layer 1 --n_embd 16 --n_head 2 --block_size 16 --batch_size 4 --learning_rate 0.01"
SPARSE = "--active_fraction 0.4 --chunk_size 8 --warmup_steps 3 --anneal_steps 0"
LENGTH = "--steps 30 --log_interval 1 --eval_interval 10 --save_interval 4 --warmup_ratio 0"

CHILD = """
import gc, os, signal, sys, time
import jax
gc.freeze()
gc.set_threshold(1_000_000)
for stream, path in enumerate(logs, 1):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream)
os.environ.clear()
os.environ.update(environment)
os.chdir(folder)
jax.config.update("jax_platforms", "cpu")
from jsparse.cli.main import main
from jsparse.runs.hooks import plot
from jsparse.training.trainer import Trainer

if not plots:
    plot.save_figure = lambda figure, path: path.touch()

def before_step(number, action):
    take_steps = Trainer.take_steps
    def hooked(self, state, batches, indices):
        if number - 1 in indices:
            state = action(state) or state
        return take_steps(self, state, batches, indices)
    Trainer.take_steps = hooked

exec(prelude)
try:
    main(words)
finally:
    jax.distributed.shutdown()
"""
NAME_LATE_COMPILES = """
def name(event, *_, **details):
    if "compile" in event:
        print("late:", event, details)
before_step(2, lambda _: jax.monitoring.register_event_duration_secs_listener(name))
"""


class Command:
    """`jsparse WORDS`, started at once. `prelude` is Python that the process runs first.

    Rendering is slow, so the files of a run's plots are empty without `plots`.
    """

    def __init__(self, context, logs, **variables):
        self.logs = logs
        self.process = context.Process(target=exec, args=(CHILD, {"logs": logs, **variables}), daemon=True)
        self.process.start()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.is_alive(), self.err
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def ends_with(self, status):
        self.process.join(PATIENCE)
        assert self.process.exitcode == status, self.err
        assert "Traceback" not in self.err
        return self

    @property
    def out(self):
        return self.logs[0].read_text()

    @property
    def err(self):
        return self.logs[1].read_text()


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    preloaded = importlib.import_module("tests.preloaded")  # The server would pass over a failed import in silence.
    context.set_forkserver_preload([preloaded.__name__])
    shared, commands = tmp_path_factory.mktemp("commands"), []

    def start(*words, prelude="", folder=shared, plots=False):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "OMPI"))}
        environment |= {"JSPARSE_CACHE_DIR": str(shared / "cache"), "JSPARSE_OFFLINE": "1"}
        logs = [shared / f"{len(commands)}.{stream}" for stream in ("out", "err")]
        settings = {"environment": environment, "folder": folder, "plots": plots}
        commands.append(Command(context, logs, words=list(map(str, words)), prelude=prelude, **settings))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()


@pytest.fixture
def start_two(start):
    """Two processes of one job on loopback. Both run the prelude `both`, and then the second its own."""

    def start_two(*words, both="", second=""):
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num_processes", 2]
        return [start(*words, *cluster, "--process_id", i, prelude=both + code) for i, code in enumerate(("", second))]

    return start_two


@pytest.fixture
def refusal(capsys):
    """The one line with which a command is refused. It runs in this process, so it must not get as far as compiling."""

    def refusal(*words):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        message = capsys.readouterr().err
        assert stop.value.code == 2
        assert message.count("\n") == 1
        return message

    return refusal


@pytest.fixture
def no_compiling(monkeypatch):
    """For tests of planning alone, which begins to compile a step that they never take."""
    monkeypatch.setattr("jsparse.training.trainer.Trainer.begin_compiling", lambda *_, **__: ())


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """774 tokens: 11 steps to an epoch, the last of them partly padding."""
    path = tmp_path_factory.mktemp("text") / "verses.txt"
    path.write_text("".join(f"{n} green bottles hanging on a wall.\n" for n in range(30, 0, -1))[:773])
    return path


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The samples, with a tokenizer of single characters."""
    folder, characters = tmp_path_factory.mktemp("bases"), ["<|endoftext|>", *string.ascii_lowercase, *" .\n012"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, []))
    tokenizer.add_special_tokens(characters[:1])
    for name in ("gpt2", "llama3"):
        tokenizer.save(str(shutil.copytree(SAMPLES / name, folder / name) / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def tiny(text):
    """The words of a tiny dense run, without its length and folder."""
    return ["train", "--data", text, *TINY.split()]


@pytest.fixture(scope="session")
def standard(tiny):
    """The words of a sparse run with dropout, without its folder."""
    return [*tiny, *SPARSE.split(), *LENGTH.split()]


@pytest.fixture(scope="session")
def finished(start, standard, tmp_path_factory):
    """The standard run, unbroken. Tests only read it."""
    out = tmp_path_factory.mktemp("finished") / "run"
    command = start(*standard, "--out", out, "--tensorboard", prelude=NAME_LATE_COMPILES, plots=True).ends_with(0)
    return Run(out, command.out)


@pytest.fixture
def unfinished(finished, tmp_path):
    """A copy of it that has lost its last checkpoint, and has those of steps 24 and 28."""
    run = Run(shutil.copytree(finished.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoint(30))
    return run


@pytest.fixture(scope="session")
def run_at():
    return Run


class Run:
    """A run folder, read without the package's own code."""

    def __init__(self, path, printed=""):
        self.path, self.printed = Path(path), printed

    def checkpoint(self, step):
        return self.path / "checkpoints" / f"step_{step:08d}"

    @property
    def checkpoints(self):
        return sorted(path.name.removeprefix("step_").lstrip("0") for path in self.path.glob("checkpoints/*"))

    @property
    def rows(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def untimed_rows(self):
        return [{name: value for name, value in row.items() if name != "tokens_per_second"} for row in self.rows]

    @property
    def files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file() and path.suffix != ".lock"}

    def arrays(self, step):
        import orbax.checkpoint as ocp  # It is slow to import, and most tests do not need it.

        with ocp.PyTreeCheckpointer() as checkpointer:
            names = checkpointer.metadata(self.checkpoint(step) / "arrays").item_metadata.tree
            how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            return checkpointer.restore(self.checkpoint(step) / "arrays", restore_args=how)

    def as_if_finished(self, step):
        """Return a copy of a run that was killed just before its last checkpoint, that of `step`, got its name."""
        copy = Run(shutil.copytree(self.path, self.path.with_name(f"{self.path.name}_unbroken")))
        copy.checkpoint(step).with_suffix(".partial").rename(copy.checkpoint(step))
        return copy

    def assert_same_as(self, other, step=30):
        """Bit for bit: the log, weights, moments, scores, key, and the selection of every step."""
        assert self.untimed_rows == other.untimed_rows
        mine, theirs = ({name: array.tobytes() for name, array in run.arrays(step).items()} for run in (self, other))
        assert mine == theirs
