"""The records that are held out for validation, and the rows of long ones."""

import json
import random

import numpy as np
import pytest

from jsparse.config.data import DataConfig
from jsparse.data.batches import IGNORE, ShuffledEpochs, in_order, long_batches
from jsparse.data.dataset import load_dataset, prepare_folder
from tests.data.samples import STORED

FORMS = {
    "pairs": lambda text: {"prompt": "q", "completion": f"<{text}>"},
    "texts": lambda text: {"text": f"q<{text}>"},
    "ids": lambda text: [*f"q<{text}>".encode()],
}


@pytest.fixture
def write(tmp_path):
    def write_file(texts, form="pairs", name="a.jsonl"):
        (tmp_path / name).write_text("\n".join(json.dumps(FORMS[form](text)) for text in texts))
        return tmp_path / name

    return write_file


def load(*data, context=None, **settings):
    return load_dataset(DataConfig(data, "bytes", **settings), 64, context=context)


def texts_in(batches):
    """What stands in angle brackets among the targets."""
    text = bytes(int(id_) for batch in batches for id_ in batch.targets.ravel() if 0 <= id_ < 256).decode()
    return sorted(part.partition(">")[0] for part in text.split("<")[1:])


def sides(data):
    return [texts_in(in_order(examples, 8)) if examples else [] for examples in (data.train, data.validation)]


@pytest.mark.parametrize("form", FORMS)
def test_a_tenth_is_drawn_from_all_over_whatever_the_order(write, form):
    texts = [f"{label} {number}" for label in "abcde" for number in range(60)]
    data = load(write(texts, form))
    train, validation = sides(data)
    assert (sorted(train + validation), len(validation)) == (sorted(texts), 30)
    assert {text[0] for text in train} == {text[0] for text in validation} == set("abcde")
    assert data.held_out.startswith("30 of 300 records")
    assert sides(load(write(random.Random(0).sample(texts, 300), form))) == [train, validation]
    assert {text[0] for text in sides(load(write(texts, form), val_split="position"))[1]} == {"e"}


@pytest.mark.parametrize("form", FORMS)
def test_equal_records_stay_on_one_side(write, form):
    train, validation = sides(load(write([*range(50)] * 3, form)))
    assert (len(validation), set(train) & set(validation)) == (15, set())


def test_each_file_gives_its_share_and_a_small_one_trains_whole(write, tmp_path):
    for seed in range(10):
        sizes = {"a": 40, "b": 20, "c": 3}
        files = [write([f"{n}{seed} {i}" for i in range(size)], name=f"{n}.jsonl") for n, size in sizes.items()]
        assert [text[0] for text in sides(load(*files))[1]] == list("aaaabb")
    prepare_folder(DataConfig(files, "bytes"), tmp_path / "tokens")
    assert sides(load(tmp_path / "tokens")) == sides(load(*files))


def test_each_of_a_few_books_gives_its_end(tmp_path):
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 900 + letter.upper() * 99)
    data = load(tmp_path / "*.txt")
    seen = [
        set(side.take(range(len(side))).targets.ravel().tolist()) - {IGNORE, 256}
        for side in (data.train, data.validation)
    ]
    assert seen == [set(b"ab"), set(b"AB")]


def test_the_records_of_one_chat_stay_on_one_side(tmp_path):
    def chat(number):
        turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": f"<{number}>"}]
        return json.dumps({"messages": turns * 3})

    (tmp_path / "a.jsonl").write_text("\n".join(map(chat, range(30))))
    (tmp_path / "t.jinja").write_text(
        "{{ messages | length }}{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}"
    )
    train, validation = sides(load(tmp_path / "a.jsonl", chat_template=str(tmp_path / "t.jinja")))
    assert (len(train), len(validation), set(train) & set(validation)) == (81, 9, set())


@pytest.mark.parametrize("form", FORMS)
def test_given_validation_data_shares_no_record_with_training(write, form):
    def given(held_out, **settings):
        data = load(write("1232", form), val_data=write(held_out, form, "b.jsonl"), **settings)
        return *map("".join, sides(data)), data.notes

    shared = "validation records that are also trained on"
    assert given("243") == ("1223", "4", [f"{shared}: 2 of 3; they are left out of validation"])
    assert given("2") == ("13", "2", [f"{shared}: 1 of 1; they are left out of training"])
    assert given("4") == ("1223", "4", [])
    assert given("243", val_split="position")[:2] == ("1223", "234")


@pytest.mark.parametrize("pack", [False, True])
def test_a_few_long_records_train_whole_and_leave_the_other_steps_as_they_are(write, pack):
    short, long = [f"{number}" for number in range(400)], ["x" * 100, "y" * 150, "z" * 900]
    alone = load(write(short), val_fraction=0.0, pack=pack, context=1000)
    data = load(write(short + long), val_fraction=0.0, pack=pack, context=1000)
    source, usual = ShuffledEpochs(data.train, 8, 0), ShuffledEpochs(alone.train, 8, 0).steps_per_epoch
    for epoch in range(2):
        batches = [source(epoch * source.steps_per_epoch + step) for step in range(source.steps_per_epoch)]
        assert texts_in(batches) == sorted(short + long)
        assert sorted(batch.inputs.shape for batch in batches) == [(8, 64)] * usual + [(8, 192), (8, 960)]
    assert long_batches(8, data.train) == {192: 2 / 8, 960: 1 / 8}
    assert (alone.block_size, data.block_size) == (64, 960)
    settings = {"val_fraction": 0.0, "pack": pack, "short_block_size": 64}
    assert load_dataset(DataConfig(write(short + long), "bytes", **settings), 960).fingerprint == data.fingerprint
    assert np.array_equal(source(0, slice(2, 4)).targets, source(0).targets[2:4])


def test_no_rows_are_dropped_from_a_set_whose_usual_rows_are_as_long_as_anothers_long_ones(write):
    few_long = load(write([*map(str, range(9)), "x" * 150]), val_fraction=0.0, context=1000).train
    all_long = load(write([letter * 150 for letter in "abcdefgh"]), val_fraction=0.0, context=1000).train
    assert long_batches(8, few_long) == {192: 1 / 8}
    assert long_batches(8, few_long, all_long) == long_batches(8, all_long, few_long) == {192: 1}


def test_records_that_are_mostly_long_share_one_length(write):
    data = load(write(["a", *(letter * 200 for letter in "xyz")]), context=1000)
    assert [batch.inputs.shape for batch in in_order(data.train, 4)] == [(4, 256)]


def test_a_record_past_the_context_is_refused_and_cut_only_on_request(write):
    path = write(["a", "x" * 200])
    with pytest.raises(ValueError, match=r"1 of the 2 records .* context of 128 .* needs 203; .*`block_size` 128"):
        load(path, context=128)
    assert "1 cut short" in load(path).notes[0]


def test_stored_token_files_of_version_3_know_their_records_and_files():
    (file,) = load(STORED / "records_v3").files
    assert bytes(file.tokens[file.tokens < 256].tolist()) == b"1qa3qaqb1qc"
    assert (file.offsets.tolist(), file.records.tolist(), file.file_starts) == ([0, 5, 14, 19], [0, 14, 19], (0, 14))
