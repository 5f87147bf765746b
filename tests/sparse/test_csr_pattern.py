import tracemalloc
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from flax import nnx

from jsparse import CSRLinear, CSRPattern, csr_from_scipy
from jsparse.kernels.csr_operands import MAX_SIDE
from jsparse.sparse.pattern import csr_from_coordinates


@pytest.mark.parametrize("case", ["thin", "thick"])
def test_shuffled_entries_give_the_reference_layout_and_its_transpose(golden, case):
    want = {key.removeprefix(f"{case}/"): array for key, array in golden("csr_linear").items()}
    order = np.random.default_rng(0).permutation(len(want["rows"]))
    pattern, values = csr_from_coordinates(*(want[key][order] for key in ("rows", "columns", "values")), want["shape"])
    got = {
        "values": values,
        "rows": pattern.rows,
        "columns": pattern.columns,
        "crow": pattern.by_row.offsets,
        "transposed_crow": pattern.by_column.offsets,
        "transposed_columns": pattern.by_column.columns,
        "permutation": pattern.by_column.permutation,
    }
    for key, array in got.items():
        np.testing.assert_array_equal(array, want[key], err_msg=key)


def test_duplicates_are_summed_and_zeros_keep_their_place():
    pattern, values = csr_from_coordinates([1, 0, 1, 0, 0], [2, 1, 2, 0, 0], [1, 0, 2, 5, -5], (2, 3))
    assert (pattern.positions().tolist(), values.tolist()) == ([0, 1, 5], [0, 0, 3])
    assert pattern.to_scipy(values).nnz == 3


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_every_scipy_format_gives_the_same_matrix(layout):
    dense = np.array([[0, 2, 0], [3, 0, -4]])
    pattern, values = csr_from_scipy(scipy.sparse.coo_array(dense).asformat(layout))
    assert values.dtype == np.float32
    np.testing.assert_array_equal(pattern.to_scipy(values).toarray(), dense)


def test_an_unsorted_scipy_matrix_is_left_as_it_is():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    assert csr_from_scipy(matrix)[1].tolist() == [2, 4]
    assert matrix.indices.tolist() == [2, 0, 2]


@pytest.mark.parametrize("seed", range(10))
def test_segments_cover_every_entry_once_longest_first_and_none_is_long(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((1500, 400)) < rng.random((1500, 1)) ** 40
    rows = jax.device_get(CSRPattern.from_mask(mask).by_row)
    row, start, length, slot = rows.segments
    owner = np.full(rows.nnz, -1)
    for r, first, count in zip(row, start, length, strict=True):
        owner[first : first + count] = r
    np.testing.assert_array_equal(owner, np.nonzero(mask)[0])
    assert length.sum() == rows.nnz and (np.diff(length) <= 0).all()
    assert length.max() <= 64 < mask.sum(1).max()
    assert set(row[row >= 0]) == set(range(1500)) and slot.max() < rows.slots
    for r, first_slot, count in rows.cuts.T[rows.cuts[2] > 0]:
        assert sorted(slot[row == r]) == list(range(first_slot, first_slot + count))


def test_random_patterns_have_the_count_and_are_uniform():
    patterns = [CSRPattern.random(jax.random.key(seed), (4, 5), 0.25) for seed in range(400)]
    assert {pattern.nnz for pattern in patterns} == {5}
    hits = np.bincount(np.concatenate([pattern.positions() for pattern in patterns]))
    assert np.abs(hits - 100).max() < 35  # Four standard deviations.
    assert [CSRPattern.random(jax.random.key(0), (4, 5), d).nnz for d in (0, 1e-9, 1)] == [0, 1, 20]


def test_a_random_pattern_of_ten_billion_positions_takes_megabytes():
    key = jax.random.key(0)
    tracemalloc.start()
    pattern = CSRPattern.random(key, (100_000, 100_000), 1e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pattern.nnz == 100_000 and peak < 50e6
    assert pattern.positions().max() > 0.99e10


@pytest.mark.parametrize("density", [0.04, 0.1, 0.15, 0.5])
def test_a_pattern_takes_at_most_ten_bytes_an_entry(density):
    pattern = CSRPattern.random(jax.random.key(0), (2048, 2048), density)
    assert sum(array.nbytes for array in jax.tree.leaves(pattern)) <= 10 * pattern.nnz


@pytest.mark.parametrize("side", [2**16, 2**16 + 1])
def test_rows_and_columns_are_int32_up_to_the_last_one(side):
    pattern = CSRPattern.from_coordinates([0, side - 1], [side - 1, 1], (side, side))
    np.testing.assert_array_equal(pattern.rows, np.array([0, side - 1], np.int32), strict=True)
    np.testing.assert_array_equal(pattern.columns, np.array([side - 1, 1], np.int32), strict=True)
    assert pattern.positions().tolist() == [side - 1, (side - 1) * side + 1]


def test_a_layer_that_was_stored_with_int32_indices_and_a_bitmap_is_restored():
    rows, columns = np.indices((40, 50))
    mask = (rows * 7 + columns * 3) % 23 == 0
    graph, blank = nnx.split(CSRLinear(50, 40, density=mask.mean(), use_bias=False, rngs=nnx.Rngs(0)))
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(Path(__file__).parent / "stored" / "int32_pattern", {"thin": blank})
    layer = nnx.merge(graph, state["thin"])
    jax.tree.map(np.testing.assert_array_equal, layer.pattern, CSRPattern.from_mask(mask))
    np.testing.assert_array_equal(layer.values[...], np.arange(mask.sum()) % 7)


def test_restoring_narrows_places_beyond_sixteen_bits_as_building_does(tmp_path, monkeypatch):
    mask = np.random.default_rng(0).random((300, 256)) < 0.9
    narrow = CSRPattern.from_mask(mask)
    monkeypatch.setattr("jsparse.kernels.csr_operands.NARROW", 0)
    wide = CSRPattern.from_mask(mask)
    assert wide.by_column.permutation.max() > 2**16
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "wide", wide)
        checkpointer.wait_until_finished()
        jax.tree.map(np.testing.assert_array_equal, checkpointer.restore(tmp_path / "wide", narrow), narrow)


def test_a_pattern_drawn_under_jit_equals_the_one_drawn_outside():
    def draw(key):
        return CSRPattern.random(key, (30, 200), 0.5)

    jax.tree.map(np.testing.assert_array_equal, jax.jit(draw)(jax.random.key(3)), draw(jax.random.key(3)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CSRPattern.from_coordinates([0, 2], [0, 0], (2, 3)), "row index 2 is out of range"),
        (lambda: CSRPattern.from_coordinates([0], [-1], (2, 3)), "column index -1 is out of range"),
        (lambda: CSRPattern.from_coordinates([2**32], [0], (2, 3)), "row index 4294967296 is out of range"),
        (lambda: CSRPattern.from_coordinates([0.5], [0], (2, 3)), "must be integers"),
        (lambda: CSRPattern.from_coordinates([0, 1], [0], (2, 3)), "vectors of one length"),
        (lambda: CSRPattern.from_coordinates([], [], (2, MAX_SIDE + 1)), "outside the limit"),
        (lambda: CSRPattern.from_coordinates([], [], (2, 3, 4)), "shape must be two integers"),
        (lambda: CSRPattern.from_mask(np.full((2, 2), 0.5)), "matrix of booleans"),
        (lambda: CSRPattern.random(jax.random.key(0), (2, 3), 99), "density must be between 0 and 1"),
        (lambda: CSRPattern.random(jax.random.key(0), (2**20, 2**20), 0.5), "beyond the limit"),
        (lambda: csr_from_coordinates([1], [2], [np.nan], (2, 3)), "row 1, column 2.*not finite"),
        (lambda: csr_from_coordinates([0, 0], [0, 0], [3e38, 3e38], (2, 3)), "not finite in float32"),
        (lambda: csr_from_coordinates([0], [0], [1j], (2, 3)), "complex"),
        (lambda: csr_from_scipy(np.eye(2)), "must be scipy sparse"),
        (lambda: csr_from_scipy(scipy.sparse.csc_array(([1.0], [9], [0, 1]), shape=(2, 1))), "out of range"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
