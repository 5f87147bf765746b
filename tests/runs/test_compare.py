"""`jsparse compare`, the costs that a run records for it, and the exact match during a run."""

import json
import re
import shutil

import matplotlib.image
import numpy as np
import pytest

import jsparse
from jsparse.cli.main import main
from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset
from jsparse.runs.comparison import read_outcome
from jsparse.runs.comparison_plot import draw
from jsparse.runs.costs import added
from jsparse.store.costs import Costs, read_costs
from tests.store.samples import ONE_CPU, STORED

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 16, "batch_size": 4}


@pytest.fixture
def compared(capsys, tmp_path, monkeypatch):
    """`compared(*words)` runs the command in an empty folder, and gives the rows by title, and the warnings."""
    monkeypatch.chdir(tmp_path)

    def compared(*words):
        main(["compare", *map(str, words)])
        table, _, warnings = capsys.readouterr().out.partition("\nwarning: ")
        rows = [re.split(" {3,}", line) for line in table.splitlines() if line]
        return {title: cells for title, *cells in rows}, warnings

    return compared


def copy_of(run, path, settings=(), rows=None, **fields):
    """Copy a run without its checkpoints, and change its record and its metrics."""
    shutil.copytree(run, path, ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((path / "jsparse_run.json").read_text()) | fields
    record["settings"] |= dict(settings)
    (path / "jsparse_run.json").write_text(json.dumps(record))
    if rows is not None:
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def evaluated(step, val_loss, **more):
    return {"step": step, "loss": 1.0 if step else None, "val_loss": val_loss, **more}


OVERFITTED = [
    evaluated(0, 2.0, other_loss=3.0),
    evaluated(10, 0.5, other_loss=3.25, val_exact_match=0.75, tokens_per_second=1200.0),
    evaluated(30, 0.7, other_loss=4.0, val_exact_match=0.5, tokens_per_second=1400.0),
]


def test_the_table_has_each_runs_best_step_its_costs_and_only_the_settings_that_differ(compared, finished, tmp_path):
    other = copy_of(finished.path, tmp_path / "other", {"learning_rate": 0.02, "remat": True}, OVERFITTED)
    costs = json.loads((finished.path / "jsparse_costs.json").read_text())
    assert costs["seconds"] > 0 and 2**27 < costs["peak_bytes"] < 2**35
    (other / "jsparse_costs.json").write_text(json.dumps(costs | {"seconds": 66, "peak_bytes": 3 * 2**30}))
    table, warnings = compared(finished.path, "other")
    last = finished.rows[-1]
    assert table["best step"] == ["30 of 30", "10 of 30"]
    assert table["validation loss"] == [f"{last['val_loss']:.4f}", "0.5000"]
    assert table["token accuracy"] == [f"{last['val_token_accuracy']:.1%}", "-"]
    assert (table["exact match"], table["forgetting"]) == (["-", "75.0%"], ["-", "+0.2500"])
    assert table["time"] == [f"{costs['seconds']:.1f} s", "66.0 s"]
    assert table["peak memory"][1].endswith("3.0 GiB") and table["targets a second"][1] == "1,300"
    settings = {title: cells for title, cells in table.items() if title.startswith("--")}
    assert (settings, warnings) == ({"--learning_rate": ["0.01", "0.02"], "--remat": ["off", "on"]}, "")
    assert matplotlib.image.imread(tmp_path / "compare.png").std() > 0


def test_the_plot_draws_the_stored_curves_and_marks_the_best_step(finished, tmp_path):
    outcomes = [read_outcome(str(copy_of(finished.path, tmp_path / "a", rows=OVERFITTED)))] * 2
    panels = {axes.get_title().partition(":")[0]: axes for axes in draw(outcomes, ["a", "b"], []).axes}
    curve, dot, *_ = panels["Forgetting"].lines
    assert (curve.get_xydata().tolist(), dot.get_xydata().tolist()) == ([[0, 0], [10, 0.25], [30, 1]], [[10, 0.25]])
    assert {"Validation loss", "Exact match", "Peak memory, GiB"} < panels.keys()


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"data_fingerprint": "more training data"}, ""),
        ({"data_fingerprint": "x", "validation_fingerprint": "y"}, "the validation data differ (runs 1 against 2)"),
        ({"validation_fingerprint": ""}, ""),
        ({"data_fingerprint": "x", "validation_fingerprint": ""}, "the validation data may differ"),
        ({"tokenizer_fingerprint": "x"}, "the tokenizers differ"),
        ({"settings": {"objective": "dpo"}}, "the objectives"),
        ({"settings": {"objective": "dpo"}, "data_fingerprint": "x", "validation_fingerprint": "y"}, "the validation"),
        (
            {"settings": {"data_weights": [1.0]}, "data_fingerprint": "x", "validation_fingerprint": "y"},
            "the validation data differ, or the weights",
        ),
        ({"rows": OVERFITTED[:2]}, "other has not finished"),
        ({"rows": [*OVERFITTED[:2], evaluated(30, None)]}, "other has diverged"),
        ({"rows": [{"step": 30, "loss": 1.0}]}, "other has no validation loss"),
    ],
)
def test_it_says_what_does_not_compare(compared, finished, tmp_path, monkeypatch, fields, warning):
    monkeypatch.setattr("jsparse.runs.comparison_plot.write_plot", lambda *_: None)
    copy_of(finished.path, tmp_path / "other", **fields)
    _, warnings = compared(finished.path, "other")
    assert warnings.startswith(warning) and bool(warnings) == bool(warning)


def test_scores_by_different_patterns_do_not_compare_and_one_tokenizer_in_two_places_does(compared, finished, tmp_path):
    for name in "ab":
        copy_of(finished.path, tmp_path / name, {"eval_generate": True, "answer_pattern": name, "tokenizer": name})
    table, warnings = compared("a", "b")
    assert [title for title in table if title.startswith("--")] == ["--answer_pattern"]
    assert "exact matches do not compare" in warnings


def test_the_validation_fingerprint_follows_the_validation_tokens_alone(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name} few words. " * 20)

    def fingerprint(data, val_data=None, **settings):
        files = [(str(tmp_path / f"{name}.txt"),) if name else () for name in (data, val_data)]
        return load_dataset(DataConfig(files[0], "bytes", val_data=files[1], **settings), 8).validation_fingerprint

    assert fingerprint("a", "c") == fingerprint("b", "c", pack=True)
    assert (
        len({fingerprint("a", "c"), fingerprint("a", "b"), fingerprint("a"), fingerprint("a", val_fraction=0.3)}) == 4
    )


def test_runs_of_every_release_compare(capsys, tmp_path):
    runs = sorted(path.parent for path in STORED.glob("*/metrics.jsonl"))
    main(["compare", *map(str, runs), "--json", "--plot", str(tmp_path / "all.png")])
    for run, described in zip(runs, json.loads(capsys.readouterr().out)["runs"], strict=True):
        rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
        losses = [row["val_loss"] for row in rows if row["step"] and "val_loss" in row]
        assert (described["run"], described.get("val_loss")) == (str(run), min(losses, default=None))
    assert len(runs) > 5


def test_names_and_settings_stay_text(compared, finished, tmp_path):
    name = "_$\\frac$ [red]\x1b[2J\n日本"
    copy_of(finished.path, tmp_path / name, {"sample_prompt": "`steps`\n\t\u202e"}, OVERFITTED[:2])
    copy_of(finished.path, tmp_path / "a")
    table, warnings = compared("a", name)
    assert table[""] == ["1: a", "2: _$\\frac$ [red]\\x1b[2J\\n日本"]
    assert table["--sample_prompt"] == ["-", "`steps`\\n\\t\\u202e"]
    assert warnings == "_$\\frac$ [red]\\x1b[2J\\n日本 has not finished\n"


def test_bad_input_is_refused_and_only_an_earlier_comparison_is_replaced(compared, refusal, finished, tmp_path):
    run = copy_of(finished.path, tmp_path / "run")
    for damaged in ("[]", '{"version": 1, "step": "x"}'):
        (run / "jsparse_costs.json").write_text(damaged)
        assert compared(finished.path, run)[0]["time"][1] == "-"
    before = (run / "loss.png").read_bytes()
    assert "not an earlier comparison" in refusal("compare", run, run, "--plot", run / "loss.png")
    assert (run / "loss.png").read_bytes() == before
    assert "ends in .png" in refusal("compare", run, run, "--plot", "a.pdf")
    assert "two runs or more" in refusal("compare", run)
    assert "is not a run" in refusal("compare", run, tmp_path)
    assert "has no rows" in refusal("compare", run, copy_of(run, tmp_path / "empty", rows=[]))


def test_the_first_version_of_the_costs_opens():
    assert read_costs(STORED / "costs_v1") == Costs(150, 33.37, 1240780800, False, "1 x cpu")


def test_costs_add_up_over_resumes_and_a_kill_leaves_the_time_unknown():
    first, second = Costs(10, 5.0, 900, False, "1 x H100"), Costs(30, 7.0, 700, True, "2 x H100")
    assert added(first, second, 10) == Costs(30, 12.0, 900, False, "1 x H100, then 2 x H100")
    assert added(first, second, 20).seconds is None
    assert added(None, second, 10) == second._replace(seconds=None)


def test_a_run_scores_its_validation_answers_as_generation_from_its_checkpoint_does(tmp_path):
    def stop(row):
        if row["step"] == 20:
            raise InterruptedError

    rng = np.random.default_rng(0)
    data = [{"prompt": f"{number}=", "completion": " #y"} for number in rng.permutation(40)]
    val_data = [{"prompt": f"{40 + n}=", "completion": f" {reply}"} for n, reply in enumerate(["#y", "so #y", "#n"])]
    settings = TINY | ONE_CPU | {"steps": 40, "learning_rate": 0.03, "eval_interval": 20, "eval_at_start": True}
    settings |= {"data": data, "val_data": val_data, "out": tmp_path, "answer_pattern": "#(.)", "max_new_tokens": 6}
    with pytest.raises(InterruptedError):
        jsparse.train(**settings, eval_generate=True, callback=stop)
    stopped = read_costs(tmp_path)
    run = jsparse.train(out=tmp_path, resume=True, log=None)
    assert read_costs(tmp_path).step == 40 and read_costs(tmp_path).seconds > stopped.seconds

    lm = jsparse.load(run, step="last", device="cpu")
    assert lm.generate([record["prompt"] for record in val_data], temperature=0, max_new_tokens=6) == [" #y"] * 3
    scores = {row["step"]: row["val_exact_match"] for row in run.metrics if "val_loss" in row}
    assert (list(scores), scores[0], scores[40]) == ([0, 20, 40], 0, 2 / 3)
    result = lm.evaluate(generate=True, data_parallel=1)
    assert (result.exact_match, result.token_accuracy) == (2 / 3, run.metrics[-1]["val_token_accuracy"])


def test_a_run_that_cannot_be_scored_is_refused_before_it_compiles(refusal, tiny, tmp_path):
    run = *tiny, "--out", tmp_path / "run"
    assert "no effect without --eval_generate" in refusal(*run, "--answer_pattern", "a")
    assert "--answer_pattern is not a regular" in refusal(*run, "--eval_generate", "--answer_pattern", "[")
    assert "has no answers" in refusal(*run, "--eval_generate")
    assert "this run has none" in refusal(*run, "--eval_generate", "--val_fraction", 0)
    assert "--eval_generate needs the whole model" in refusal(*run, "--eval_generate", "--tensor_parallel", 2)
