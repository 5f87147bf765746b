import collections
import dataclasses
import json
import types
from pathlib import Path

import numpy as np
import pytest

from jsparse.bench import quality, sources
from jsparse.bench.recipes import parse_recipe
from jsparse.bench.shapes import LLAMAS, SHAPES, Shape
from jsparse.bench.train import Timing, time_step
from jsparse.cli.main import main
from jsparse.config.training import Execution
from jsparse.io.parameters import count_weights
from jsparse.training.loop import advance
from jsparse.training.trainer import MOVE

SMALL = dataclasses.replace(LLAMAS["llama-tiny"].model, n_embd=32, swiglu_intermediate_size=24, block_size=8)


@pytest.mark.slow
def test_each_timed_burst_holds_one_selection_with_its_probe(monkeypatch):
    recipe = parse_recipe("active_fraction=0.1,chunk_size=8,reselect_interval=7", tuning=True)
    trainer, programs = recipe.trainer(Shape(SMALL, 2), Execution("cpu", data_parallel=1)), []
    run = trainer._run
    monkeypatch.setattr(trainer, "_run", lambda program, *args: programs.append(program) or run(program, *args))
    timing = time_step(trainer)
    assert (programs.count(MOVE), len(programs)) == (1 + 3, 4 + 5 + 3 * 7)
    assert 0.05 < timing.active_weights <= 0.1


def test_bench_finetune_counts_the_adapters_as_peft_does(capsys):
    main(["bench", "finetune", "--model", "llama-tiny", "--methods", "lora", "--device", "cpu", "--json"])
    result = json.loads(capsys.readouterr().out)["results"]["lora"]
    layers = [(256, 256), (256, 64), (256, 64), (256, 256), (256, 128), (256, 128), (128, 256)]
    assert result["active_weights"] == pytest.approx(16 * np.sum(layers) / np.prod(layers, axis=1).sum())


@pytest.mark.slow
def test_bench_finetune_takes_a_familys_config(capsys):
    config = Path(__file__).parents[1] / "pretrained" / "families" / "gemma3_vision" / "config.json"
    words = ["--methods", "window", "--active_fraction", "0.5", "--batch_size", "1", "--device", "cpu", "--json"]
    main(["bench", "finetune", "--config", str(config), *words])
    assert json.loads(capsys.readouterr().out)["results"]["window"]["active_weights"] == 0.5


@pytest.mark.parametrize(("name", "published"), [("qwen3-1.7b", 1_720_574_976), ("gemma3-1b", 999_885_952)])
def test_a_named_shape_has_the_weights_of_the_published_model(name, published):
    assert count_weights(LLAMAS[name].model) == published


@pytest.mark.slow
def test_bench_quality_fits_each_run_to_its_own_step_time_and_keeps_the_best_rate(monkeypatch, tmp_path, capsys):
    def step_time(trainer):
        return Timing(10 if trainer.method.variant(0) is None else 5, 0, 0, 0)

    def watched(trainer, state, source, stop, _):
        return advance(trainer, state, source, stop, lambda record: rates[record.step].append(record.lr))

    rates = collections.defaultdict(list)
    monkeypatch.setattr(quality, "advance", watched)
    monkeypatch.setattr(quality, "time_step", step_time)
    monkeypatch.setitem(SHAPES, "tiny", Shape(SMALL, 4))
    for name, text in (("first", "one two three "), ("second", "three two one ")):
        (tmp_path / f"{name}.txt").write_text(text * 200)
    late = "active_fraction=0.5,chunk_size=8,optimizer_state=full,policy=random,dense_share=0.5"
    words = "bench quality --shape tiny --tokenizer bytes --device cpu --json --tune --seconds 0.2 --seeds 2"
    words += f" --pretrain_seconds 0.3 --pretrain_rate 0.01 --rates 1e-6 0.01 1e30 --recipes lora=2 {late}"
    words += " --warmup_ratio 0.1"
    files = {"data": "first.txt", "tune_data": "second.txt", "plot": "loss.png"}
    main([*words.split(), *(f"--{flag}={tmp_path / name}" for flag, name in files.items())])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["steps"] for result in results.values()] == [20, 10 + 20]
    # The first step of pretraining, of each rate of each recipe, and of their second seeds.
    rises = [0.01 / 3, 1e-6 / 2, 0.01 / 2, 1e30 / 2, 1e-6 / 3, 0.01 / 3, 1e30 / 3, 0.01 / 2, 0.01 / 3]
    assert rates[1] == pytest.approx(rises, rel=1e-5)
    for result in results.values():
        slow, best, wild, again = (trial["losses"] for trial in result["trials"])
        assert (result["rate"], result["bracketed"]) == (0.01, True)
        assert slow[0] == best[0] == again[0]
        assert slow[-1] == pytest.approx(slow[0], abs=0.01) and slow[0] < np.log(257) - 0.2
        assert result["loss"] == pytest.approx((best[-1] + again[-1]) / 2) and best != again
        assert best[-1] < best[0] - 0.1 and not (wild[-1] or np.inf) < best[-1]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def comparison_with(loss, monkeypatch):
    """A comparison that trains nothing: a run ends at `loss(name, rate, seed)`."""

    def trial(self, name, trainer, steps, rate, seed):
        return quality.Trial(rate, seed, [1], [loss(name, rate, seed)], []), None

    monkeypatch.setattr(quality.Comparison, "_trial", trial)
    monkeypatch.setattr(quality.Comparison, "_steady", lambda *_: None)
    monkeypatch.setattr(quality.Comparison, "_fitted", lambda *_: (None, 1))
    return quality.Comparison(SHAPES["tiny"], Execution(), types.SimpleNamespace(train=[0]), 1, print)


def test_the_rate_is_searched_until_it_is_bracketed_and_only_baselines_and_finalists_get_more_seeds(monkeypatch):
    best = {"dense": (0.25, 5), "active_fraction=0.5": (8, 2), "active_fraction=0.25": (1000, 1)}
    comparison = comparison_with(lambda name, rate, _: best[name][1] + abs(np.log(rate / best[name][0])), monkeypatch)
    outcomes = comparison.run({word: parse_recipe(word, tuning=False) for word in best}, [2, 1], seeds=3, finalists=1)
    assert [([t.rate for t in o.sweep], o.bracketed, len(o.best)) for o in outcomes.values()] == [
        ([0.125, 0.25, 0.5, 1, 2], True, 3),
        ([1, 2, 4, 8, 16], True, 3),
        ([1, 2, 4, 8, 16, 32], False, 1),
    ]


@pytest.mark.parametrize(
    ("at_4", "at_8", "repeated", "rate", "loss"),
    [
        ([3.2, 3.3], [3.1, 3.2], [8], 8, 3.15),
        ([3.2, 3.3], [3.1, 4.1], [8, 4], 4, 3.25),
        ([3.2, 3.3], [3.1, np.nan], [8, 4], 4, 3.25),
        ([3.2, 3.5], [3.1, 3.5], [8, 4], 8, 3.3),
        ([3.2, np.nan], [3.1, np.nan], [8, 4, 2], 2, 3.45),
    ],
)
def test_a_rate_that_wins_with_one_seed_and_breaks_with_another_is_not_the_best(
    monkeypatch, at_4, at_8, repeated, rate, loss
):
    losses = {2: [3.4, 3.5], 4: at_4, 8: at_8, 16: [5.6]}
    comparison = comparison_with(lambda _, rate, seed: losses[rate][seed], monkeypatch)
    outcome = comparison.run({"lora": parse_recipe("lora=16", tuning=True)}, list(losses), seeds=2)["lora"]
    assert [trial.rate for trial in outcome.repeats] == repeated
    assert [(trial.rate, trial.seed) for trial in outcome.best] == [(rate, 0), (rate, 1)]
    assert outcome.loss == pytest.approx(loss)


@pytest.mark.parametrize(
    ("word", "message"),
    [("lora=4", "needs `tune`"), ("fraction=0.5", "did you mean active_fraction"), ("chunk_size=big", "whole number")],
)
def test_a_wrong_recipe_is_named(word, message):
    with pytest.raises(ValueError, match=f"`recipes` {word}.*{message}"):
        parse_recipe(word, tuning=False)


def test_installed_sources_are_gathered_once_each(monkeypatch, tmp_path):
    files = {"a.py": b"x = 1\n", "b.py": b"x = 1\n", "c.py": b"\xff", "d.py": b"y = 2\n", "e.h": b"int z;"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(sources.sysconfig, "get_path", lambda _: tmp_path)
    sources.gather_sources("python", out := tmp_path / "out.jsonl")
    assert sorted(json.loads(line)["text"] for line in out.read_text().splitlines()) == ["x = 1\n", "y = 2\n"]
