"""Fetching in pieces through pinned memory gives what was sent."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jsparse.training import fetching
from jsparse.training.trial_step import _to_host


@pytest.mark.parametrize("on_a_card", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_pieces_of_any_size_add_up_to_the_array_and_outlast_its_donation(on_a_card, monkeypatch):
    monkeypatch.setattr(fetching, "_LEAST_BYTES", 1)
    monkeypatch.setattr(fetching, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(fetching, "to_numpy", None)
    if not on_a_card:
        monkeypatch.setattr(fetching, "_is_on_one_gpu", lambda array: True)
    random, sharding = np.random.default_rng(0), NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "all"), P())
    for shape in [(3,), (2003,), (1, 999), (37, 41), (3, 50, 21)]:
        for dtype in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn):
            values = random.normal(size=shape).astype(dtype)
            array = jax.device_put(values.copy(), sharding)
            fetched = fetching.fetch_between_steps(array)
            jax.block_until_ready(jax.jit(jnp.negative, donate_argnums=0)(array))
            assert (fetched.shape, fetched.dtype, fetched.tobytes()) == (shape, values.dtype, values.tobytes())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**21, 2**26])
def test_what_a_trial_step_takes_from_a_card_lies_on_the_host_once(size):
    array = jnp.arange(size)
    _to_host(array + 1)  # This compiles.
    tracemalloc.start()
    (aside,) = _to_host(array).values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * array.nbytes
    np.testing.assert_array_equal(aside, np.arange(size))
