"""How the Mosaic kernels for blocks share their jobs among programs. `test_block_linear.py` runs on them too."""

import functools

import numpy as np
import pytest

from jsparse import BlockPattern
from jsparse.kernels.mosaic import block
from jsparse.kernels.mosaic.block import matmul_with_tiles
from tests.ops.test_mosaic import integers, without_races  # noqa: F401

pytestmark = [pytest.mark.usefixtures("quick_mosaic_interpreter"), pytest.mark.slow]
MASK = np.array([[0, 1], [0, 0], [1, 1]], bool)


@pytest.mark.parametrize(("tokens", "turned", "programs"), [(128, False, 2), (64, True, 4)])
def test_every_job_is_done_once_in_rounds_that_go_back_and_forth(without_races, tokens, turned, programs):  # noqa: F811
    pattern, values, x = BlockPattern.from_mask(MASK, 64), integers(0, 3, 64, 64), integers(1, 2 * tokens, 128)
    tiles = {"tokens": tokens, "turned": turned, "programs": programs, "stages": 2}
    got = without_races(functools.partial(matmul_with_tiles, transpose=False, **tiles), pattern, values, x)
    np.testing.assert_array_equal(got, x.astype("f") @ pattern.to_scipy(values).T)


@pytest.mark.parametrize(("size", "programs"), [(128, 2), (32, 4)])
def test_the_last_round_of_dw_is_split_over_the_tokens(without_races, monkeypatch, size, programs):  # noqa: F811
    monkeypatch.setattr(block, "best_splits", lambda *_: [2])
    pattern, dy, x = BlockPattern.from_mask(MASK.T, size), integers(0, 192, 2 * size), integers(1, 192, 3 * size)
    run = functools.partial(block.sampled_with_tiles, programs=programs, stages=2)
    cells = (dy.astype("f").T @ x.astype("f")).reshape(2, size, 3, size).swapaxes(1, 2)
    np.testing.assert_array_equal(without_races(run, pattern, dy, x), cells[MASK.T])
