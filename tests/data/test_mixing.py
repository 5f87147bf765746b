"""`data_weights`: each source's share of the rows, and its validation data."""

import collections
import json
import shutil

import numpy as np
import pytest

import jsparse
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.dataset import load_dataset
from jsparse.runs.jobs import epochs_of
from jsparse.runs.settings import resolve


def write(path, letter, count, long=0):
    """Each record's answer is the letter and its number. The first `long` records need longer rows."""
    records = [{"prompt": "?" * (90 if n < long else 3), "completion": f"{letter}{n}"} for n in range(count)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def mixed(data, weights, **settings):
    config = updated(RunConfig(), {"data": data, "data_weights": weights, "tokenizer": "bytes"} | settings)
    dataset = load_dataset(config.dataset, 32, context=128)
    return dataset, epochs_of(config, dataset, None, print)


def answers(batch):
    """Return the answers in each row that has any."""
    texts = ("".join(chr(id_) if 0 <= id_ < 256 else " " for id_ in row) for row in batch.targets.tolist())
    return [text.split() for text in texts if text.strip()]


def all_answers(examples):
    return [answer for row in answers(examples.take(np.arange(len(examples)))) for answer in row]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("long", [0, 7])
def test_each_source_has_its_share_of_any_stretch_and_repeats_nothing_early(tmp_path, pack, long):
    sizes = {"a": 900, "b": 40, "c": 300}
    data = [write(tmp_path / f"{letter}.jsonl", letter, count, long) for letter, count in sizes.items()]
    _, source = mixed(data, (1.0, 3.0, 1.0), pack=pack, val_fraction=0.0)
    rows = [row for step in range(5 * source.steps_per_epoch) for row in answers(source(step))]
    for start in range(0, len(rows) - 160, 97):
        letters = collections.Counter(row[0][0] for row in rows[start : start + 160])
        assert [letters[letter] / 160 for letter in "abc"] == pytest.approx([0.2, 0.6, 0.2], abs=0.02)
    seen = collections.Counter(answer for row in rows for answer in row)
    for letter, count in sizes.items():
        times = [seen[f"{letter}{n}"] for n in range(long, count)]
        assert 1 <= max(times) <= min(times) + 1
    assert all(seen[f"b{n}"] for n in range(long))


def test_a_batch_depends_only_on_the_seed_and_the_step(tmp_path):
    data = write(tmp_path / "a.jsonl", "a", 50), write(tmp_path / "b.jsonl", "b", 9)
    first, again, other = (mixed(data, (1.0, 2.0), seed=seed)[1] for seed in (1, 1, 2))
    in_turn = [answers(first(step)) for step in range(30)]
    assert [answers(again(step)) for step in reversed(range(30))] == in_turn[::-1]
    assert answers(first(8, slice(2, 4))) == in_turn[8][2:4]
    assert answers(other(0)) != in_turn[0]


def test_each_source_validates_on_records_that_no_source_trains_on(tmp_path):
    data = write(tmp_path / "a.jsonl", "a", 200), write(tmp_path / "b.jsonl", "b", 20)
    dataset, _ = mixed(data, (1.0, 1.0))
    held_out = [all_answers(source.validation) for source in dataset.sources]
    assert [collections.Counter(answer[0] for answer in own) for own in held_out] == [{"a": 20}, {"b": 2}]

    leak = tmp_path / "leak.jsonl"
    leak.write_text(json.dumps({"prompt": "???", "completion": held_out[0][0]}))
    dataset, _ = mixed((*data, str(leak)), (1.0, 1.0, 1.0))
    assert all_answers(dataset.sources[0].validation) == held_out[0][1:]
    assert dataset.sources[2].validation is None


def test_val_data_serves_each_source_if_it_has_an_entry_for_each(tmp_path):
    a, b, x, y = (write(tmp_path / f"{letter}.jsonl", letter, 2) for letter in "abxy")
    dataset, _ = mixed((a, b), (1.0, 1.0), val_data=(x, y))
    assert [all_answers(source.validation) for source in dataset.sources] == [["x0", "x1"], ["y0", "y1"]]
    dataset, _ = mixed((a, b), (1.0, 1.0), val_data=(x,))
    assert all_answers(dataset.validation) == ["x0", "x1"]
    assert [source.validation for source in dataset.sources] == [None, None]


@pytest.mark.parametrize(
    ("weights", "words"),
    [("1", "has 1 and --data has 2"), ("1 0", "numbers above 0"), ("1 nan", "above 0"), ("1e308 1e308", "above 0")],
)
def test_bad_weights_are_refused(refusal, text, tmp_path, weights, words):
    data = text, write(tmp_path / "b.jsonl", "b", 2)
    flags = "--tokenizer", "bytes", "--out", tmp_path / "run", "--data_weights", *weights.split()
    assert words in refusal("train", "--data", *data, *flags)


def test_a_mixed_run_scores_each_source_and_resumes_exactly(text, tmp_path, run_at):
    records = [{"prompt": "???", "completion": f"a{n}"} for n in range(60)]
    data = [records, [{"text": line} for line in text.read_text().splitlines()]]
    model = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 16, "data_parallel": 1}
    settings = {"steps": 20, "log_interval": 1, "save_interval": 7, "pack": True, "log": None}
    run = run_at(jsparse.train(data=data, data_weights=[3, 1], out=tmp_path / "run", **model, **settings).path)
    last = run.rows[-1]
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss_1"] + 0.25 * last["val_loss_2"])
    assert jsparse.load(run.path).evaluate(data_parallel=1).loss == pytest.approx(last["val_loss"], abs=1e-5)

    resumed = run_at(shutil.copytree(run.path, tmp_path / "resumed"))
    shutil.rmtree(resumed.checkpoint(20))
    with pytest.raises(ValueError, match="with `data_weights` 1"):
        jsparse.train(out=resumed.path, resume=True, data_weights=[1, 1], log=None)
    jsparse.train(out=resumed.path, resume=True, log=None)
    resumed.assert_same_as(run, 20)


def test_records_in_memory_are_a_source_beside_a_file(tmp_path):
    records, file = [{"prompt": "?", "completion": f"a{n}"} for n in range(9)], write(tmp_path / "b.jsonl", "b", 9)
    given = {"data": [iter(records), file], "data_weights": [3, 1], "val_data": records[:1], "out": tmp_path / "run"}
    config = resolve(given, "train").config.dataset
    _, source = mixed(config.data, config.data_weights, val_data=config.val_data)
    letters = collections.Counter(row[0][0] for step in range(12) for row in answers(source(step)))
    assert letters["a"] / letters.total() == pytest.approx(0.75, abs=0.02)
