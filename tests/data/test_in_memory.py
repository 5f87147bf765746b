import datetime
import json
import os
import tempfile
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from jsparse.config.data import DataConfig
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.dataset import load_dataset
from jsparse.data.downloads import cache_folder
from jsparse.data.in_memory import as_paths
from jsparse.store.folder import RunRecord, read_record, write_record
from jsparse.store.kept_tokens import run_dataset

TEXTS = [{"text": f"Größe {i}\u2028羅生門\r\n"} for i in range(9)]


def dataset(data, val_data=(), block_size=8, **settings):
    given = {"data": as_paths(data, "data"), "val_data": as_paths(val_data, "val_data")}
    return load_dataset(DataConfig(tokenizer="bytes", **given, **settings), block_size)


def copied(records):
    return [json.loads(line) for line in Path(*as_paths(records, "data")).read_text().splitlines()]


def test_paths_come_back_as_strings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my texts").mkdir()
    for name in ("a.txt", "my texts", "not yet there.txt", "other texts/*"):
        assert as_paths(name, "data") == as_paths([Path(name)], "data") == (name,)
    assert as_paths(("b", Path("a")), "data") == as_paths(map(Path, "ba"), "data") == ("b", "a")
    assert as_paths(set("dcba"), "data") == tuple("abcd")
    assert as_paths((), "val_data") == as_paths(None, "val_data") == ()


def test_records_give_the_tokens_of_a_file_that_holds_them(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in TEXTS))
    assert dataset(iter(TEXTS), encoding="utf-16-le").fingerprint == dataset(file).fingerprint
    assert as_paths(TEXTS, "data") == as_paths(iter(TEXTS), "data") != as_paths(TEXTS[1:], "data")


def test_arrays_tuples_dates_and_empty_cells_are_read():
    record = {"a": np.arange(2), "b": (np.int8(1), np.bool_(1)), "c": np.float32("nan"), "d": datetime.date(2020, 1, 2)}
    assert copied([record | {"e": MappingProxyType({"f": np.str_("g")})}]) == [
        {"a": [0, 1], "b": [1, True], "c": None, "d": "2020-01-02", "e": {"f": "g"}}
    ]


def test_a_data_frame_gives_its_rows():
    class Frame:
        columns = ("the text", "n")

        def __iter__(self):
            return iter(self.columns)

        def itertuples(self, index, name):
            return iter([("a", 1), ("b", 2)])

    assert copied(Frame()) == [{"the text": "a", "n": 1}, {"the text": "b", "n": 2}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["To be, or not.", "That is it"], "takes a string as a path, and 'To be, or not.' names no file"),
        ("one/two\nthree.txt", "give texts as records"),
        ({"text": "a"}, r"is one dict, with the keys \['text'\]"),
        ({"train": TEXTS}, r"val_data\['train'\]"),
        ([], "is empty"),
        (7, "is of type int"),
        (["a.txt", TEXTS[0]], "item 2 is none"),
        ([TEXTS[0], "a.txt"], ", record 2 is of type str"),
        ([[1, 2, 3]], ", record 1 is of type list"),
        ([*TEXTS[:2], {"text": b"a"}], ", record 3: the field 'text' .* of type bytes"),
        ([TEXTS[0], {"text": float("nan")}], ", record 2: the field 'text' is null.*remove it .`skip_bad_records`"),
        ([{"text": "\ud800"}], ", record 1: the text holds half a character"),
        ([{"body": "a"}], ", record 1: there is no field 'text'"),
        ([{"messages": [{"role": "robot", "content": "a"}]}], ", record 1: message 1 has the role"),
        ([{"text": " "}], "there is no text in `val_data`; give records"),
        ([{"prompt": "a", "completion": ""}], "no record in `val_data` has an answer"),
        ([{"input_ids": [999, 999]}], "every target in `val_data` is outside"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_argument(data, message):
    with pytest.raises(ValueError, match=message) as caught:
        dataset(TEXTS, data)
    assert "`val_data`" in str(caught.value)
    assert not any(word in str(caught.value) for word in ("\n", ".jsonl"))


def test_notes_name_the_argument_and_see_the_same_records_twice():
    records = [{"prompt": "a", "completion": "b" * 20}]
    notes = "\n".join(dataset(records, records).notes)
    assert all(part in notes for part in ("holds all of `data`", "records in `data` longer", "in `val_data` longer"))


def test_a_failing_iterator_leaves_no_file_and_a_lost_copy_is_named():
    def failing():
        yield TEXTS[0]
        raise FileNotFoundError("theirs")

    copy = Path(*as_paths(TEXTS, "data"))
    with pytest.raises(FileNotFoundError, match="theirs"):
        as_paths(failing(), "data")
    assert list(copy.parent.iterdir()) == [copy]
    copy.unlink()
    with pytest.raises(ValueError, match="`data` was given in memory"):
        dataset(copy)


def test_a_run_keeps_the_tokens_and_the_cache_keeps_nothing(tmp_path):
    def config(data):
        return updated(RunConfig(), {"data": data, "tokenizer": "bytes", "val_fraction": 0.5})

    given = config(as_paths([record | {"email": "a@b"} for record in TEXTS], "data"))
    data = run_dataset(given, tmp_path / "run", None)
    assert [path.name for path in cache_folder().rglob("*") if path.is_file() and path.stat().st_size] == []
    assert not any(b"a@b" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    write_record(tmp_path / "run", RunRecord(given, data.fingerprint, ""), data.tokenizer)
    saved = read_record(moved := (tmp_path / "run").rename(tmp_path / "moved"))
    assert run_dataset(saved.config, moved, saved).fingerprint == data.fingerprint
    assert (moved / "data_tokens").stat().st_mode & 0o077 == 0


def test_no_other_user_can_enter_the_folders_of_copies_and_tokens(tmp_path):
    (cache_folder() / "tokens").mkdir(0o755, parents=True)
    (tmp_path / "a.txt").write_text("words")
    dataset(TEXTS, tmp_path / "a.txt")
    assert [(cache_folder() / name).stat().st_mode & 0o077 for name in ("records", "tokens")] == [0, 0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "mkstemp", lambda dir: (os.open("/dev/full", os.O_WRONLY), dir / "partial"))
    with pytest.raises(ValueError, match=r"cannot copy `data` to .*records \(No space left"):
        as_paths(TEXTS, "data")
