"""Which files of a folder train, which validate, and which are left out."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jsparse.config.data import DataConfig
from jsparse.data.batches import IGNORE
from jsparse.data.dataset import load_dataset, load_whole
from tests.data.samples import BYTES


@pytest.fixture
def folder(tmp_path):
    """`folder(names)`: a data set in which each file holds its own name as its one text."""

    def write(names, card=None):
        for name in names.split():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            record = {"text": name}
            contents = {".jsonl": json.dumps(record), ".json": json.dumps([record]), ".csv": f"text\n{name}"}
            path.write_text(contents.get(path.suffix, name))
            if path.suffix == ".parquet":
                pq.write_table(pa.Table.from_pylist([record]), path)
        if card:
            (tmp_path / "set" / "README.md").write_bytes(
                f"\ufeff---\nconfigs:\n{card}\n---\n".replace("\n", "\r\n").encode()
            )
        return tmp_path / "set"

    return write


def names_in(examples):
    if examples is None:
        return ""
    inputs, targets = examples.take(range(len(examples)))
    ids = [inputs[0, 0], *targets[targets != IGNORE]]
    return BYTES.decode([32 if id_ == BYTES.end_of_text else id_ for id_ in ids]).strip()


def split(*data, **settings):
    found = load_dataset(DataConfig(data, "bytes", **settings or {"val_fraction": 0.0}), 64)
    return names_in(found.train), names_in(found.validation)


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("train.jsonl valid.jsonl test.jsonl README.md", "train.jsonl", "valid.jsonl"),
        ("data.jsonl dev.jsonl test_data.jsonl", "data.jsonl", "dev.jsonl"),
        ("qa_Train.csv qa_Val.csv qa_Test.csv", "qa_Train.csv", "qa_Val.csv"),
        ("train.parquet LICENSE.txt README.md", "train.parquet", ""),
        ("train.jsonl train.csv stats.parquet notes.txt", "train.jsonl", ""),
        ("train.jsonl more.csv labels.json", "more.csv train.jsonl", ""),
        ("2023/chats.json 2024/chats.jsonl", "2023/chats.json 2024/chats.jsonl", ""),
        ("csv/train.csv data/train.parquet train.jsonl", "data/train.parquet", ""),
        ("authors.csv citation_help.csv faq.csv", "citation_help.csv faq.csv", ""),
        ("requirements.csv README.md", "requirements.csv", ""),
        ("a.jsonl b.json README.md", "a.jsonl b.json", ""),
        ("math_train.jsonl code_train.jsonl test.jsonl", "code_train.jsonl math_train.jsonl", ""),
        ("train/test_a.txt validation/b.txt test/c.txt", "train/test_a.txt", "validation/b.txt"),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", "wiki.train.txt", "wiki.valid.txt"),
        ("book.txt test.txt", "book.txt", ""),
        ("qaTrain.jsonl qaVal.jsonl qaTest.jsonl", "qaTrain.jsonl", "qaVal.jsonl"),
        ("DevOps.jsonl FairValue.jsonl", "DevOps.jsonl FairValue.jsonl", ""),
        ("train_books.txt train_news.txt test_books.txt val.txt", "train_books.txt train_news.txt", "val.txt"),
        ("README.md night_train.txt test.md the_test.txt", "README.md night_train.txt test.md the_test.txt", ""),
    ],
)
def test_a_folder_trains_on_its_training_split_and_validates_on_its_own(folder, names, train, validation):
    assert split(folder(names)) == (train, validation)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("test.jsonl", "no training split, only test.jsonl"),
        ("train_full.jsonl train_sample.jsonl", "several training splits, train_full, train_sample"),
        ("train_a-0-of-1.jsonl train_b-0-of-1.jsonl", "several training splits"),
        ("all.jsonl train.jsonl test.jsonl", "all.jsonl beside them"),
        ("books_train.txt books_test.txt books.txt", "books.txt beside them"),
        ("chats.jsonl unit_test_help.jsonl", "may or may not be a test split"),
        ("data.parquet notes.txt", "it holds tables, such as data.parquet, and texts"),
        ("train-00001-of-00008.parquet", "only 1 of the 8 shards of train"),
    ],
)
def test_a_folder_with_two_readings_is_refused(folder, names, message):
    with pytest.raises(ValueError, match=f"`data` .*set: .*{message}"):
        split(folder(names))


def test_settings_and_models_among_the_data_are_no_tables(folder):
    path = folder("a.txt model/model.safetensors model/merges.txt model/vocab.json run/jsparse_run.json")
    (path / "colours.json").write_text(json.dumps({"red": 1, "text": 2}, indent=1))
    assert split(path) == ("a.txt", "")


def test_a_packed_file_that_cannot_be_read_is_refused_and_not_passed_over(folder):
    path = folder("requirements.txt train/a.jsonl.zst")
    (path / "train" / "a.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    with pytest.raises(ValueError, match="is an archive; unpack it"):
        split(path)


def test_a_glob_honours_splits_and_a_file_that_is_named_is_read(folder):
    path = folder("train.jsonl valid.jsonl test.jsonl")
    assert split(path / "*.jsonl") == split(path / "**") == ("train.jsonl", "valid.jsonl")
    assert split(path / "test*") == split(path / "test.jsonl") == ("test.jsonl", "")
    assert split(path, val_data=path / "test.jsonl") == ("train.jsonl", "test.jsonl")
    assert split(path / "train.jsonl", val_data=path) == ("train.jsonl", "valid.jsonl")
    whole = load_whole(DataConfig(path), 64, BYTES)
    examples, (note,) = whole.train, whole.notes
    assert names_in(examples) == "train.jsonl"
    assert note.endswith("read: train.jsonl; left out: valid.jsonl, test.jsonl")


def test_the_card_says_which_files_are_which_split(folder):
    card = """\
- config_name: other
  data_files: train.jsonl
- config_name: main
  default: true
  data_dir: d
  data_files:
  - {split: train, path: ["a*.jsonl", "**/b.csv"]}
  - {split: validation, path: c.jsonl}
  - {split: test, path: a2.jsonl}"""
    path = folder("train.jsonl d/a1.jsonl d/a2.jsonl d/a/no.jsonl d/x/b.csv d/c.jsonl", card)
    assert split(path) == ("d/a1.jsonl d/x/b.csv", "d/c.jsonl")


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("- {config_name: en, data_files: a.jsonl}\n- {config_name: fr, data_files: b.jsonl}", "the subsets en, fr"),
        (
            "- data_files: [{split: train_sft, path: a.jsonl}, {split: train_gen, path: b.jsonl}]",
            "train_sft, train_gen",
        ),
        ("- data_files: gone.jsonl", "gives gone.jsonl for the split train, and it has no such file"),
        ("- [", "'configs' in its README.md cannot be read"),
    ],
)
def test_a_card_that_leaves_the_choice_open_is_refused(folder, card, message):
    with pytest.raises(ValueError, match=message):
        split(folder("a.jsonl b.jsonl", card))
