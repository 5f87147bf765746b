"""Kills `jsparse tune` with SIGKILL again and again, and holds each resumed run against an unbroken one, on a CPU.

python tests/runs/kill_trial.py --kills 100 [--seed N] [more flags of jsparse tune]
"""

import argparse
import collections
import contextlib
import gc
import io
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from jsparse.cli.main import main
from jsparse.store.checkpoints import Checkpoints
from jsparse.training.trainer import MOVE, Trainer

BASE = "--tokenizer bytes --n_layer 1 --n_embd 32 --n_head 2 --block_size 16 --batch_size 4 --steps 2"
TUNE = """--dtype bfloat16 --steps 48 --batch_size 4 --learning_rate 0.5 --reselect_interval 3 --log_interval 1
--eval_interval 2 --save_interval 5 --keep_checkpoints 2 --val_fraction 0.3"""
MOMENTS = ("anywhere", "in a move", "in a save", "while the best is replaced")


def child(words, moment, seed):
    jax.config.update("jax_platforms", "cpu")
    gc.freeze()
    gc.set_threshold(1_000_000)
    rng = random.Random(seed)

    def kill_in(owner, name, seconds, counts=lambda *_: True, most=3):
        """Up to `seconds` into one of the first calls that count."""
        function, left = getattr(owner, name), itertools.count(rng.randrange(most), -1)

        def hooked(*arguments, **named):
            if counts(*arguments) and next(left) == 0:
                threading.Timer(rng.uniform(0, seconds), os.kill, (os.getpid(), signal.SIGKILL)).start()
                if moment == "in a move":  # It is over sooner than a timer can fire.
                    function(*arguments, **named)
                    time.sleep(60)
            return function(*arguments, **named)

        setattr(owner, name, hooked)

    def replaces_best(checkpoints, kept):
        scores, saved = validation_losses(checkpoints.run), checkpoints.steps()
        return len(saved) > len(kept(saved)) and saved[-1] == min(scores.keys() & saved, key=scores.get, default=0)

    if moment == "anywhere":
        kill_in(Trainer, "compile", 2, most=1) if rng.random() < 0.3 else kill_in(Trainer, "take_steps", 0.3, most=12)
    elif moment == "in a move":
        kill_in(Trainer, "_run", 0.001, lambda trainer, program, *_: program == MOVE)
    elif moment == "in a save":
        kill_in(Checkpoints, rng.choice(["write", "_complete"]), 0.02)
    elif moment:
        kill_in(Checkpoints, "prune", 0.002, replaces_best, most=1)
    with contextlib.redirect_stdout(io.StringIO()):
        main(words)


def rows(run):
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [json.loads(line) | {"tokens_per_second": 0} for line in lines]


def validation_losses(run):
    return {row["step"]: row["val_loss"] for row in rows(run) if row["step"] and "val_loss" in row}


def saved_steps(run):
    return [int(path.name[5:]) for path in run.glob("checkpoints/step_????????")]


def contents(run):
    """The log, and every array of every checkpoint."""
    found = {"rows": rows(run)}
    with ocp.PyTreeCheckpointer() as checkpointer:
        for path in run.glob("checkpoints/*"):
            names = checkpointer.metadata(path / "arrays").item_metadata.tree
            how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            arrays = checkpointer.restore(path / "arrays", restore_args=how)
            found[path.name] = {name: array.tobytes() for name, array in arrays.items()}
    return found


def trial(folder, kills, seed=0, flags=()):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["tests.preloaded", "jsparse.runs.training"])

    def run(*words, moment=None):
        arguments = list(map(str, words)), moment, rng.random()
        process = context.Process(target=child, args=arguments)
        process.start()
        process.join()
        assert process.exitcode in ((0, -signal.SIGKILL) if moment else (0,))
        return bool(process.exitcode)

    text = folder / "text.txt"
    text.write_text(" ".join(str(number**3) for number in range(60)))
    run("train", "--data", text, *BASE.split(), "--out", folder / "base")
    words = "tune", folder / "base", "--data", text, *TUNE.split(), *flags, "--resume", "--out"
    run(*words, folder / "unbroken")
    wanted, scores = contents(folder / "unbroken"), validation_losses(folder / "unbroken")

    done, runs, out = collections.Counter(), 0, folder / "killed"
    while done.total() < kills:
        while done.total() < kills:
            # The best is replaced only early in a run.
            early = max(saved_steps(out), default=0) < min(scores, key=scores.get)
            moment = min(MOMENTS[::-1] if early else MOMENTS[:3], key=done.__getitem__)
            if not run(*words, out, moment=moment):
                break
            done[moment] += 1
            newest = max(saved_steps(out), default=0)
            if reached := [step for step in scores if step <= newest]:
                assert min(reached, key=scores.get) in saved_steps(out), f"a kill {moment} lost the best checkpoint"
        else:
            run(*words, out)
        assert contents(out) == wanted, f"run {runs} of seed {seed} ends otherwise than the unbroken one"
        assert not list(out.glob(".*.partial"))
        shutil.rmtree(out)
        runs += 1
        print(f"{done.total()} kills in {runs} runs, each bit-equal to the unbroken one: {dict(done)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JSPARSE_CACHE_DIR"] = scratch
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(scratch, "compiled")))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        trial(Path(scratch), options.kills, options.seed, more)
