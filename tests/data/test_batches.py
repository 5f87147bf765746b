import itertools
import threading

import numpy as np
import pytest

from jsparse.data.batches import IGNORE, Joined, Samples, ShuffledEpochs, TextRows, in_order, prefetch, random_rows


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
