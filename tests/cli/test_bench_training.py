import json
import types
from pathlib import Path

import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.bench import quality, sources
from jsparse.bench.shapes import LLAMAS, SHAPES, Shape
from jsparse.bench.train import random_batches, time_step, tuning_trainer
from jsparse.cli.main import main
from jsparse.io.parameters import count_weights
from jsparse.training.trainer import MOVE


def test_each_timed_burst_holds_one_move(monkeypatch):
    settings = {"method": "window", "active_fraction": 0.5, "reselect_interval": 7, "device": "cpu", "data_parallel": 1}
    trainer, programs = tuning_trainer(Shape(GPTConfig(23, 8, 1, 1, 16), 2), settings), []
    run = trainer._run
    monkeypatch.setattr(trainer, "_run", lambda program, *args: programs.append(program) or run(program, *args))
    assert time_step(trainer).active_weights == 0.5
    moves = [step for step in range(5 + 3 * 7) if trainer.method.moves(step)]
    assert moves[-3:] == [7, 14, 21]
    assert (programs.count(MOVE), len(programs)) == (len(moves), len(moves) + 5 + 3 * 7)


@pytest.mark.parametrize(("share", "targets", "skips"), [(1.0, 40, False), (0.1, 4, True), (0.001, 1, True)])
def test_a_timed_step_has_the_share_of_targets_that_is_asked_for(share, targets, skips):
    trainer = tuning_trainer(Shape(GPTConfig(23, 40, 1, 1, 16), 2, share), {"lora": 2, "data_parallel": 1})
    assert (np.sum(np.asarray(random_batches(trainer, share).targets) >= 0, axis=-1) == targets).all()
    assert trainer.task.skip_ignored == skips


def test_bench_finetune_takes_a_familys_config_and_counts_the_adapters_as_peft_does(capsys):
    config = Path(__file__).parents[1] / "pretrained" / "families" / "gemma3_vision" / "config.json"
    words = ["--methods", "lora", "--rank", "2", "--batch_size", "1", "--device", "cpu", "--json"]
    main(["bench", "finetune", "--config", str(config), *words])
    result = json.loads(capsys.readouterr().out)["results"]["lora"]
    layers = [(16, 32), (16, 16), (16, 16), (32, 16), (16, 24), (16, 24), (24, 16)]
    assert result["active_weights"] == pytest.approx(2 * np.sum(layers) / np.prod(layers, axis=1).sum())


@pytest.mark.slow
def test_bench_finetune_counts_the_reference_in_the_time_of_dpo(capsys):
    main(["bench", "finetune", "--model", "llama-tiny", "--methods", "window", "--objective", "dpo", "--json"])
    result = json.loads(capsys.readouterr().out)["results"]["window"]
    assert 0 < result["reference_ms"] < result["step_ms"]
    assert result["active_weights"] == 0.25  # It is the window that `tune` takes for so narrow a model.


@pytest.mark.parametrize("name", ["llama-1b", "gpt-oss-20b", "qwen3.5-2b", "gemma4-e2b"])
@pytest.mark.parametrize("layers", [5, 16])
def test_a_shape_with_fewer_layers_keeps_the_first_blocks_as_they_are(name, layers):
    def blocks(model):
        return [
            (model.window(n), model.head_size_of(n), n in model.linear_attention_layers, model.kv_layer(n))
            for n in range(model.n_layer)
        ]

    assert blocks(LLAMAS[name].with_layers(layers).model) == blocks(LLAMAS[name].model)[:layers]
    with pytest.raises(ValueError, match="has only"):
        LLAMAS[name].with_layers(100)


@pytest.mark.parametrize(("name", "published"), [("qwen3-1.7b", 1_720_574_976), ("gemma3-1b", 999_885_952)])
def test_a_named_shape_has_the_weights_of_the_published_model(name, published):
    assert count_weights(LLAMAS[name].model) == published


@pytest.mark.slow
def test_bench_quality_pretrains_a_base_and_tunes_it_with_the_real_commands(tmp_path, capsys, monkeypatch, plots):
    monkeypatch.setitem(SHAPES, "tiny", Shape(GPTConfig(257, 8, 1, 1, 16, dropout=0), 4))
    monkeypatch.setattr(quality.Comparison, "count_steps", lambda self, _: self.steps or 30)
    for name, text in (("first", "one two three "), ("second", "three two one ")):
        (tmp_path / f"{name}.txt").write_text(text * 200)
    words = "bench quality --shape tiny --tokenizer bytes --device cpu --json --tune --steps 20 --pretrain_rate 0.01"
    words += " --rates 0.01 1e30 --recipes lora=2"
    monkeypatch.setattr(quality, "MORE_RATES", 0)
    files = {"data": "first.txt", "tune_data": "second.txt", "plot": "loss.png"}
    main([*words.split(), *(f"--{flag}={tmp_path / name}" for flag, name in files.items())])
    result = json.loads(capsys.readouterr().out)["results"]["lora=2"]
    good, wild = result["trials"]
    assert good["losses"][0] == wild["losses"][0] < np.log(257) - 0.2
    assert result["loss"] == good["losses"][-1] < good["losses"][0] and wild["losses"][-1] is None
    assert (result["learning_rate"], len(good["losses"])) == (0.01, 6)
    assert good["seconds"] == sorted(set(good["seconds"]))
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def comparison_with(monkeypatch, loss, step_seconds=lambda step: 1, steps=10):
    """Return a comparison of 100 seconds on a false clock, whose runs train nothing and end at `loss(rate, seed)`."""
    clock = [0]

    def train(*, steps, seed, eval_interval, callback, learning_rate=4, **_):
        for step in range(steps + 1):
            evaluates = step % eval_interval == 0 or step == steps
            clock[0] += 1000 if evaluates or step == 1 else step_seconds(step)
            losses = {"val_loss": loss(learning_rate, seed)} if evaluates else {}
            callback({"step": step, "lr": learning_rate * min(step / 2, 1), **losses})

    monkeypatch.setattr(quality, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    return quality.Comparison(train, 100, steps, print)


@pytest.mark.parametrize(("dense_steps", "steps"), [(0, 1000), (20, 980)])
def test_a_run_gets_the_steps_that_fill_the_time_without_compilation_and_evaluation(monkeypatch, dense_steps, steps):
    comparison = comparison_with(monkeypatch, lambda *_: 1, lambda step: 0.2 if step <= dense_steps else 0.1, None)
    outcome = comparison.run("recipe", {}, [1], seeds=1)
    assert (outcome.steps, outcome.seconds) == pytest.approx((steps, 100), rel=0.015)


@pytest.mark.parametrize(
    ("settings", "given", "best", "tried"),
    [
        ({}, [2, 1], 0.25, [0.125, 0.25, 0.5, 1, 2]),
        ({}, [2, 1], 1000, [1, 2, 4, 8, 16, 32]),
        ({}, [], 8, [4, 8, 16]),
        ({"learning_rate": 3}, [2, 1], 3, [1.5, 3, 6]),
    ],
)
def test_the_learning_rate_is_searched_until_it_is_bracketed(monkeypatch, settings, given, best, tried):
    outcome = comparison_with(monkeypatch, lambda rate, _: abs(np.log(rate / best))).run("recipe", settings, given, 3)
    assert [trial.learning_rate for trial in outcome.sweep] == tried
    assert (outcome.bracketed, len(outcome.best)) == (best in tried, 3)


@pytest.mark.parametrize(
    ("at_4", "at_8", "repeated", "rate", "loss"),
    [
        ([3.2, 3.3], [3.1, 3.2], [8], 8, 3.15),
        ([3.2, 3.3], [3.1, 4.1], [8, 4], 4, 3.25),
        ([3.2, 3.3], [3.1, None], [8, 4], 4, 3.25),
        ([3.2, 3.5], [3.1, 3.5], [8, 4], 8, 3.3),
        ([3.2, None], [3.1, None], [8, 4, 2], 2, 3.45),
    ],
)
def test_a_rate_that_wins_with_one_seed_and_breaks_with_another_is_not_the_best(
    monkeypatch, at_4, at_8, repeated, rate, loss
):
    losses = {2: [3.4, 3.5], 4: at_4, 8: at_8, 16: [5.6]}
    outcome = comparison_with(monkeypatch, lambda rate, seed: losses[rate][seed]).run("recipe", {}, list(losses), 2)
    assert [trial.learning_rate for trial in outcome.repeats] == repeated
    assert [(trial.learning_rate, trial.seed) for trial in outcome.best] == [(rate, 0), (rate, 1)]
    assert outcome.loss == pytest.approx(loss)


@pytest.mark.parametrize(
    ("word", "message"),
    [("active_fracton=0.5", "did you mean active_fraction"), ("chunk_size=big", "whole number")],
)
def test_a_wrong_recipe_is_named(word, message):
    with pytest.raises(ValueError, match=f"`recipes` {word}.*{message}"):
        quality.parse_recipe(word)


def test_installed_sources_are_gathered_once_each(monkeypatch, tmp_path):
    files = {"a.py": b"x = 1\n", "b.py": b"x = 1\n", "c.py": b"\xff", "d.py": b"y = 2\n", "e.h": b"int z;"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(sources.sysconfig, "get_path", lambda _: tmp_path)
    sources.gather_sources("python", out := tmp_path / "out.jsonl")
    assert sorted(json.loads(line)["text"] for line in out.read_text().splitlines()) == ["x = 1\n", "y = 2\n"]
