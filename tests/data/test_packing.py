"""Which examples share a row, and that each comes out of it as it went in."""

import collections
import json

import numpy as np
import pytest

from jsparse.config.data import DataConfig
from jsparse.data.batches import IGNORE, Joined, Records, Samples, ShuffledEpochs, TextRows, in_order
from jsparse.data.dataset import load_dataset
from jsparse.data.packing import Packed, assign_rows, describe_packing


def sequences(batches):
    """The inputs and targets of each sequence that has a target, up to its last."""
    found = collections.Counter()
    for batch in batches:
        numbers = getattr(batch, "segment_ids", 0 * batch.inputs)
        for inputs, targets, ids in zip(batch.inputs, batch.targets, numbers, strict=True):
            assert np.all(np.diff(ids) >= 0)
            for own in ids == np.unique(ids)[:, None]:
                if end := len(np.trim_zeros(targets[own] != IGNORE, "b")):
                    found[tuple(inputs[own][:end]), tuple(targets[own][:end])] += 1
    return found


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_holds_every_example_once_and_whole_in_a_segment_of_its_own(seed):
    rng = np.random.default_rng(seed)
    offsets, inner = np.append(0, np.cumsum(rng.integers(0, 20, 40))), int(rng.integers(1, 17))
    tokens, answers = rng.integers(60, size=offsets[-1]), (rng.random(offsets[-1]) < 0.3).astype(np.uint8)
    parts = [
        Samples(tokens, offsets, inner, 50),
        Records(tokens, offsets, answers, inner),
        TextRows(tokens[:37], inner),
    ]
    packed = Packed(apart := Joined(parts), inner + int(rng.integers(20)))
    source = ShuffledEpochs(packed, 3, seed)
    batches = [source(step) for step in range(source.steps_per_epoch, 2 * source.steps_per_epoch)]
    assert sequences(batches) == sequences(in_order(packed, 4)) == sequences(in_order(apart, 5))
    assert max(batch.segment_ids.max() for batch in batches) + 1 == packed.max_segments
    np.testing.assert_array_equal(source(0, slice(1, 3)), np.array(source(0))[:, 1:3])


@pytest.mark.parametrize(("count", "most"), [(300, 20), (5000, 5)])
def test_records_of_50_to_500_tokens_fill_95_percent_of_rows_of_1024_and_many_spread_evenly(count, most):
    lengths = np.random.default_rng(count).integers(50, 501, count)
    rows = assign_rows(lengths, 1024)
    filled = np.bincount(rows, lengths)
    assert filled.max() <= 1024
    assert filled.mean() > 0.95 * 1024
    assert np.bincount(rows).max() <= most


def test_neighbours_of_one_length_do_not_stay_together():
    rows = assign_rows(np.full(1000, 10), 200)
    assert len(set(rows[:500]) & set(rows[500:])) == rows.max() + 1


def dataset(tmp_path, records, block_size, **settings):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return load_dataset(DataConfig(tmp_path / "a.jsonl", "bytes", val_fraction=0.0, **settings), block_size)


def test_rows_have_the_block_size_unless_too_few_would_be_left(tmp_path):
    records = [{"prompt": "q" * 20, "completion": f"{i:012}"} for i in range(64)]  # Each has 32 inputs.
    plain, whole, some, many = (
        dataset(tmp_path, records, 256, **settings)
        for settings in ({}, *({"pack": True, "pack_min_rows": rows} for rows in (1, 16, 1000)))
    )
    assert [(len(d.train), d.train.length) for d in (plain, whole, some, many)] == [
        (64, 64),
        (8, 256),
        (16, 128),
        (32, 64),
    ]
    assert len({d.fingerprint for d in (plain, whole, some, many)}) == 4
    assert "a step holds 32.0 records on average, which fill 100.0%" in describe_packing(whole.train, 4)


def test_text_is_left_as_it_is_and_a_note_says_so_if_its_documents_are_short(tmp_path):
    short, plain = (dataset(tmp_path, ["abc"] * 30, 16, pack=pack) for pack in (True, False))
    assert (short.fingerprint, type(short.train)) == (plain.fingerprint, TextRows)
    assert ["leaves plain text" in note for note in short.notes] == [True]
    assert dataset(tmp_path, ["abc" * 30], 16, pack=True).notes == plain.notes == []
