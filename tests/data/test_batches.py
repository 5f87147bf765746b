"""Rows hold every target once, alone or packed, and batches follow from the seed and the step."""

import collections
import itertools
import json
import threading

import numpy as np
import pytest

from jsparse.config.data import DataConfig
from jsparse.data.batches import (
    IGNORE,
    Joined,
    Records,
    Samples,
    ShuffledEpochs,
    TextRows,
    in_order,
    prefetch,
    random_rows,
)
from jsparse.data.dataset import load_dataset
from jsparse.data.packing import Packed, assign_rows, describe_packing


def pairs(batches):
    """Each (input, target) that carries a loss, in order."""
    return [(x, y) for batch in batches for x, y in zip(*map(np.ravel, batch), strict=True) if y != IGNORE]


@pytest.mark.parametrize("seed", range(20))
def test_windows_hold_every_target_once_in_batches_of_one_shape(seed):
    rng = np.random.default_rng(seed)
    block, rows = rng.integers(1, 7, 2)
    tokens = rng.integers(60000, size=seed * 2).astype(np.uint16)
    batches = list(in_order(TextRows(tokens, block), rows))
    assert pairs(batches) == list(itertools.pairwise(tokens))
    assert all(array.shape == (rows, block) and array.dtype == np.int32 for batch in batches for array in batch)
    assert all(batch.inputs.min() >= 0 and pairs([batch]) for batch in batches)


@pytest.mark.parametrize("seed", range(20))
def test_uneven_samples_lose_only_targets_outside_the_vocabulary(seed):
    rng = np.random.default_rng(seed)
    samples = [rng.integers(-1, 12, rng.integers(10)).tolist() for _ in range(8)]
    batches = list(in_order(Samples.from_lists(samples, block_size=3, vocab_size=10), 4))
    wanted = [(x if 0 <= x < 10 else 0, y) for sample in samples for x, y in itertools.pairwise(sample) if 0 <= y < 10]
    assert pairs(batches) == wanted
    assert all(0 <= batch.inputs.min() <= batch.inputs.max() < 10 for batch in batches)


def test_a_row_never_holds_two_samples():
    batch = Samples.from_lists([[1, 2], [], [9], [3, 4, 5]], 4, 10).take([1, 0])
    assert batch.targets.tolist() == [[4, 5, IGNORE, IGNORE], [2, IGNORE, IGNORE, IGNORE]]


def test_joined_examples_come_in_the_order_asked_for():
    joined = Joined([TextRows(np.arange(3), 1), TextRows(np.arange(0), 1), TextRows(np.arange(10, 14), 1)])
    assert len(joined) == 5
    assert joined.take([4, 0, 2, 1, 3]).targets.ravel().tolist() == [13, 1, 11, 2, 12]


def test_each_epoch_visits_every_example_once_in_a_new_order():
    source = ShuffledEpochs(TextRows(np.arange(46), 2), batch_size=5, seed=3)
    assert source.steps_per_epoch == 5
    epochs = [pairs(source(step) for step in range(start, start + 5)) for start in (0, 5)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(itertools.pairwise(range(46)))
    assert (source(4).targets[3:] == IGNORE).all()


SOURCES = {
    "epochs": lambda tokens, seed: ShuffledEpochs(TextRows(tokens, 4), 6, seed),
    "random": lambda tokens, seed: random_rows(tokens, 4, 6, seed),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_batch_depends_only_on_seed_and_step_and_hosts_get_its_rows(make):
    tokens = np.arange(78)
    unbroken = list(map(make(tokens, 1), range(12)))
    for step in (11, 3, 7, 0):
        hosts = [make(tokens, 1)(step, slice(start, start + 2)) for start in (0, 2, 4)]
        np.testing.assert_array_equal(np.concatenate(hosts, axis=1), unbroken[step])
    assert not np.array_equal(make(tokens, 2)(0), unbroken[0])


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_host_reads_only_its_own_rows(make):
    read = set()

    class Watched(list):
        def __getitem__(self, places):
            read.update(places.tolist())
            return places

    batch = make(Watched(range(401)), 0)(1, slice(2, 4))
    assert read == set(np.ravel(batch))


def test_random_windows_are_full_and_start_everywhere_alike():
    batch = random_rows(np.arange(9), block_size=4, batch_size=5000, seed=0)(0)
    np.testing.assert_array_equal(batch.targets, batch.inputs[:, :1] + np.arange(1, 5))
    np.testing.assert_allclose(np.bincount(batch.inputs[:, 0]), [1000] * 5, rtol=0.1)


def test_sources_refuse_data_that_fills_no_row():
    with pytest.raises(ValueError, match="`block_size`"):
        random_rows(np.arange(4), 4, 1, 0)
    with pytest.raises(ValueError, match="`data`"):
        ShuffledEpochs(TextRows(np.arange(1), 4), 1, 0)


def test_prefetch_keeps_the_order_and_passes_an_error_on():
    assert list(prefetch([None, 1, 2, 3, 4])) == [None, 1, 2, 3, 4]
    items = prefetch(6 // n for n in (3, 2, 0))
    assert [next(items), next(items)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetch_works_ahead_by_its_depth_and_stops_when_closed():
    made, ahead = [], threading.Event()

    def count():
        for n in itertools.count():
            made.append(threading.current_thread())
            if n == 3:
                ahead.set()
            yield n

    items = prefetch(count(), depth=3)
    assert next(items) == 0
    assert ahead.wait(30)
    items.close()
    assert len(made) == 4
    assert not made[0].is_alive()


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
