import io
import json

import pytest

from jsparse.cli.main import main
from jsparse.config.data import DataConfig
from jsparse.data import preview
from jsparse.data.batches import IGNORE
from jsparse.data.dataset import load_dataset

PAIRS = [{"q": "`data`\x1b" + "p" * i, "completion": "c" * (i + 1)} for i in range(5)]


@pytest.fixture
def show(tmp_path, capsys):
    def run(records, *flags):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        main(["preview", "--data", str(tmp_path / "a.jsonl"), "--tokenizer", "bytes", *flags])
        return capsys.readouterr()

    return run


def test_trained_tokens_are_marked_and_all_records_are_measured(show):
    assert show(PAIRS, "--columns", "prompt=q", "--records", "1").out.splitlines() == [
        "Record 1: 9 tokens, 2 of them trained",
        "  context  '`data`\\x1b'",
        "  trained  'c<|endoftext|>'",
        "",
        "5 records, 65 tokens, 20 of them in answers; lengths: shortest 9, median 13, 95% up to 17, longest 17",
    ]


def test_json_gives_the_very_targets_that_training_gets(show, tmp_path):
    shown = show(PAIRS, "--columns", "prompt=q", "--records", "9", "--block_size", "12", "--json")
    data = load_dataset(DataConfig(tmp_path / "a.jsonl", "bytes", columns="prompt=q", val_fraction=0.0), 12)
    records = list(map(json.loads, shown.out.splitlines()))
    for record, inputs, targets in zip(records, *data.train.take(range(5)), strict=True):
        ids, loss = record["ids"], record["loss"]
        wanted = [id_ if on else IGNORE for id_, on in zip(ids[1:], loss[1:], strict=True)]
        assert (ids[:-1], wanted + [IGNORE] * (13 - len(ids))) == (inputs[: len(ids) - 1].tolist(), targets.tolist())
    assert "longer than --block_size 12: 2 of 5" in shown.err
    first = preview.first_row(data.train)
    assert (first.ids.tolist(), first.loss.tolist()) == (records[0]["ids"], records[0]["loss"])


def test_a_long_text_is_shown_by_its_ends(show):
    shown = show([{"text": "a" * 600 + "b" * 599}, {"text": "c"}]).out
    assert f"'{'a' * 500}' ... 200 tokens ... '{'b' * 499}<|endoftext|>'" in shown
    assert "2 records, 1,202 tokens; " in shown


def test_a_record_is_shown_as_it_is_and_on_a_terminal_of_any_encoding(show, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    show([{"text": "`data` é 門"}])
    assert "'`data` é \\u9580<|endoftext|>'" in terminal.buffer.getvalue().decode("cp1252")
