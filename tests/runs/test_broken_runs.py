"""Runs that overfit, diverge or have nothing to learn from keep their best model, and say what happened."""

import json
import math
import re

import numpy as np
import pytest

import jsparse
from jsparse.cli.main import main
from jsparse.store.sources import open_source

EXPLODING = "--steps 60 --learning_rate 30 --warmup_ratio 1 --save_interval 10 --eval_interval 4 --keep_checkpoints 2"
MOVE_IN_A_SAVE = """
import jsparse.store.checkpoints as checkpoints
with_orbax = checkpoints._with_orbax
checkpoints._with_orbax = lambda action: move() or with_orbax(action)
"""
MOVE_WHILE_LOADING = "init = Trainer.init\nTrainer.init = lambda *arguments: move() or init(*arguments)"


@pytest.fixture(scope="module")
def exploded(start, tiny, tmp_path_factory, run_at):
    out = tmp_path_factory.mktemp("exploded") / "run"
    command = start(*tiny, *EXPLODING.split(), "--out", out, plots=True).ends_with(2)
    return run_at(out, command.out + command.err)


def best_of(run):
    return min((row["val_loss"], row["step"]) for row in run.rows if "val_loss" in row)


def test_a_run_whose_loss_explodes_says_so_at_once_and_keeps_its_best_checkpoint(exploded):
    loss, best = best_of(exploded)
    assert best < 40 and exploded.rows[-1]["val_loss"] > 10 * loss
    assert sorted(map(int, exploded.checkpoints)) == [best, 50, 60]
    warning = re.search(f"diverging.*best step so far is {best}.*--learning_rate", exploded.printed)
    assert warning.start() < exploded.printed.index("step 40 ")
    assert re.search(f"error: the run has diverged.*step {best} is the best.*--step best", exploded.printed)
    assert "Disk for checkpoints: up to 4 x" in exploded.printed


def test_a_diverged_run_is_used_at_its_best_step_and_exported_only_with_a_step(
    exploded, start, tmp_path, capsys, refusal
):
    (loss, best), name, out = best_of(exploded), "ln_f.weight", tmp_path / "m.nfv1"
    command = start("eval", exploded.path, "--json").ends_with(0)
    assert json.loads(command.out)["loss"] == pytest.approx(loss, rel=1e-5)
    for word, step in (("last", 60), ("50", 50), ("best", best)):
        main(["export", str(exploded.path), "--out", str(out), "--step", word])
        said = capsys.readouterr().err
        assert bool(re.search(f"diverged by step {step}.*step {best} is the best", said)) == (step != best)
        np.testing.assert_array_equal(jsparse.read_nfv1(out)[name], exploded.arrays(step)[f"params.{name}"])
    sound = out.read_bytes()
    assert re.search(f"has diverged; .*--step {best} ", refusal("export", exploded.path, "--out", out))
    assert out.read_bytes() == sound


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param(MOVE_IN_A_SAVE, id="in a save"),
        pytest.param(MOVE_WHILE_LOADING, id="while loading", marks=pytest.mark.slow),
    ],
)
def test_a_run_whose_folder_is_replaced_stops_and_touches_nothing(start, standard, finished, tmp_path, run_at, moment):
    """Another run, a copy of `finished`, takes the name."""
    out, kept = tmp_path / "run", tmp_path / "kept"
    take_the_name = f"shutil.copytree({str(finished.path)!r}, {str(out)!r})"
    prelude = f"import shutil\ndef move():\n    os.rename({str(out)!r}, {str(kept)!r})\n    {take_the_name}\n{moment}"
    assert "was moved, removed or replaced" in start(*standard, "--out", out, prelude=prelude).ends_with(2).err
    found = {path.relative_to(out): content for path, content in run_at(out).files.items()}
    assert found == {path.relative_to(finished.path): content for path, content in finished.files.items()}


def test_patience_needs_evaluations(refusal, tiny, tmp_path):
    words = *tiny, "--out", tmp_path, "--patience", 1
    assert "--patience watches the validation loss" in refusal(*words, "--val_fraction", 0)
    assert "--patience counts evaluations" in refusal(*words, "--eval_interval", 0)


def test_a_run_that_ends_non_finite_fails_each_time_and_is_used_only_with_a_step(start, tiny, tmp_path, run_at):
    words = *tiny, "--steps", 8, "--learning_rate", 1e12, "--warmup_ratio", 0, "--out", tmp_path / "run", "--resume"
    for _ in range(2):
        command = start(*words, plots=True).ends_with(2)
        assert re.search("diverged.*step 8.*--learning_rate", command.err) and "The model" not in command.out
    assert (tmp_path / "run" / "loss.png").exists()
    notes, later = [], []
    with pytest.raises(ValueError, match="all its checkpoints are broken"):
        jsparse.load(tmp_path / "run")
    jsparse.load(tmp_path / "run", step="last", log=notes.append).export(tmp_path / "m.safetensors")
    jsparse.load(tmp_path / "m.safetensors", log=later.append).export(tmp_path / "m.nfv1")
    assert "had diverged by step 8" in notes[0]
    assert len(later) == 1 and "likely diverged" in later[0]


def rewrite(run, rows, **settings):
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    record = json.loads((run.path / "jsparse_run.json").read_text())
    (run.path / "jsparse_run.json").write_text(json.dumps(record | {"settings": record["settings"] | settings}))


@pytest.mark.parametrize(
    ("settings", "last_row", "ended"),
    [
        ({"steps": 28}, {}, True),
        ({"steps": 30}, {}, False),
        ({"steps": 30, "patience": 1}, {}, True),
        ({"steps": 30, "patience": 2}, {}, False),
        ({"steps": None, "epochs": 2}, {"epoch": 2}, True),
        ({"steps": None, "epochs": 2.5}, {"epoch": 2}, False),
        ({"steps": None, "epochs": 1}, {}, False),
        ({"steps": None, "epochs": 0.5, "lr_min_ratio": 0}, {"lr": 0.005 * (1 + math.cos(math.pi * 26 / 27))}, True),
        ({"steps": None, "epochs": 0.5, "lr_min_ratio": 0}, {"lr": 0.005 * (1 + math.cos(math.pi * 26 / 28))}, False),
    ],
)
def test_a_run_stands_for_its_best_step_once_it_has_ended(unfinished, tmp_path, settings, last_row, ended):
    rows = [{"step": 1, "loss": 5.0}, {"step": 24, "loss": 2.0, "val_loss": 2.0}]
    rewrite(unfinished, [*rows, {"step": 28, "loss": 1.0, "val_loss": 2.01} | last_row], **settings)
    step, name, out = 24 if ended else 28, "ln_f.weight", tmp_path / "m.nfv1"
    assert (jsparse.load(unfinished.path).step, jsparse.load(unfinished.path, step="last").step) == (step, 28)
    wanted = unfinished.arrays(step)[f"params.{name}"]
    np.testing.assert_array_equal(open_source(unfinished.path).own_weights()[name], wanted)  # What init_from takes.
    if ended:
        np.testing.assert_array_equal(jsparse.read_nfv1(jsparse.load(unfinished.path).export(out).path)[name], wanted)
    else:
        with pytest.raises(ValueError, match="has not finished; to export it all the same, give `step` 28"):
            jsparse.load(unfinished.path).export(out)


@pytest.mark.slow
def test_a_run_that_lost_its_metrics_keeps_its_checkpoints_and_needs_a_step(unfinished, start, tmp_path, refusal):
    (unfinished.path / "metrics.jsonl").unlink()
    command = start("train", "--out", unfinished.path, "--resume", "--keep_checkpoints", 1).ends_with(0)
    assert "metrics.jsonl has lost its rows" in command.out and unfinished.checkpoints == ["24", "28", "30"]
    assert "its best step is not known" in refusal("export", unfinished.path, "--out", tmp_path / "m.nfv1")


@pytest.mark.slow
def test_a_step_without_targets_changes_nothing_and_logs_no_loss(start, tiny, tmp_path, run_at):
    (tmp_path / "ids.jsonl").write_text("[5,9999,9999,9999]\n" * 15 + "[5,6,7,8]\n")
    flags = "--steps 8 --val_fraction 0 --log_interval 1 --save_interval 1 --keep_checkpoints 8 --skip_bad_records"
    start("train", *tiny[3:], "--data", tmp_path / "ids.jsonl", *flags.split(), "--out", tmp_path / "run").ends_with(0)
    run = run_at(tmp_path / "run")
    assert sum(row["loss"] is None for row in run.rows) == 6 and not any("skipped" in row for row in run.rows)
    states = [
        {name: array.tobytes() for name, array in run.arrays(step).items() if name.startswith(("params", "adam"))}
        for step in range(1, 9)
    ]
    for row, before, after in zip(run.rows[1:], states, states[1:], strict=False):
        assert (before == after) == (row["loss"] is None)


def test_a_share_under_one_chunk_is_called_one_chunk(start, tiny, tmp_path):
    flags = "--active_fraction", 1e-6, "--chunk_size", 8, "--out", tmp_path
    command = start(*tiny, *flags, prelude="Trainer.begin_compiling = lambda *_, **__: sys.exit(7)").ends_with(7)
    assert "1 chunk of 18 active, 5.6%" in command.out
