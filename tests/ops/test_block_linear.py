"""`block_linear` on every back end, against dense autodiff in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import BlockPattern, block_linear
from jsparse.kernels import dispatch
from tests.ops.helpers import data_parallel, lower_data_parallel, passes, skip_without_mosaic

pytestmark = pytest.mark.usefixtures("quick_mosaic_interpreter")
# One full row, an empty row and an empty column.
UNEVEN = np.array([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]], bool)


def slow_on_a_cpu(*values):
    return pytest.param(*values, marks=[pytest.mark.slow] if dispatch.interpreted() else [])


@pytest.fixture
def table(monkeypatch):
    """The tile table's entry for this device, to be changed."""
    tables, entry = dispatch._table, dispatch.tiles("block")
    monkeypatch.setattr(dispatch, "_table", lambda name: {"default": entry} if name == "block" else tables(name))
    return entry


@pytest.fixture
def backend(request, table):
    """XLA runs by both of its methods."""
    name, _, method = request.param.partition("-")
    if name == "mosaic":
        skip_without_mosaic()
    table["xla_crossover"] = dict.fromkeys(table["xla_crossover"], 0 if method == "dense" else 1)
    return name


def backends(mosaic=slow_on_a_cpu):
    return pytest.mark.parametrize("backend", ["xla-sparse", "xla-dense", "triton", mosaic("mosaic")], indirect=True)


def block_passes(implementation):
    return jax.jit(functools.partial(passes, functools.partial(block_linear, implementation=implementation)))


def operands(mask, size, tokens, dtype="bfloat16", seed=0):
    """x, values, pattern, dy; and y, dX and dW from dense autodiff in float64, on the same rounded numbers."""
    rng, (height, width) = np.random.default_rng(seed), mask.shape
    shapes = (height, width, size, size), (tokens, width * size), (tokens, height * size)
    cells, x, dy = (rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes)
    weight = np.block([list(row) for row in cells.astype("d") * mask[..., None, None]])
    with jax.enable_x64():
        y, dx, dw = jax.device_get(dense_passes(x.astype("d"), weight, None, dy.astype("d")))
    dw = np.array([dw[r * size :][:size, c * size :][:, :size] for r, c in np.argwhere(mask)]).reshape(-1, size, size)
    return (x, cells[mask].astype("f"), BlockPattern.from_mask(mask, size), dy), (y, dx, dw)


dense_passes = jax.jit(functools.partial(passes, lambda x, weight, _: x @ weight.T))


def assert_right(got, want, dtype="bfloat16"):
    """Sums are float32, and y and dX are rounded once."""
    assert [a.dtype for a in got] == [jnp.dtype(dtype)] * 2 + [np.float32]
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        rounding, scale = float(jnp.finfo(a.dtype).eps) / 2, np.abs(b).max(initial=0)
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=rounding, atol=2e-5 * scale)


@backends(mosaic=pytest.param)
def test_uneven_and_empty_rows_of_blocks_match_float64(backend):
    args, want = operands(UNEVEN, 128, 128)
    assert_right(block_passes(backend)(*args), want)


@backends()
@pytest.mark.parametrize(("size", "tokens", "dtype"), [(16, 7, "float32"), (64, 520, "bfloat16")])
def test_small_blocks_match_float64_at_any_number_of_tokens(backend, size, tokens, dtype):
    if backend == "mosaic" and dispatch.interpreted():  # `test_mosaic.py` splits the tokens with fewer of them.
        tokens = min(tokens, 72)
    args, want = operands(UNEVEN, size, tokens, dtype)
    assert_right(block_passes(backend)(*args), want, dtype)


@backends()
def test_any_pattern_of_one_shape_and_count_matches_float64_with_one_compilation(backend):
    first_row, run = np.arange(9).reshape(3, 3) < 3, None
    drawn = np.random.default_rng(0).permutation(9).reshape(3, 3) < 3
    for seed, mask in enumerate([first_row, first_row.T[:, ::-1], drawn]):
        args, want = operands(mask, 32, 64, "float16", seed)
        run = run or block_passes(backend).lower(*args).compile()
        assert_right(run(*args), want, "float16")


@pytest.mark.parametrize("backend", ["xla-sparse", "triton"], indirect=True)
def test_features_outside_the_pattern_are_never_read_though_a_batch_of_blocks_is_padded(backend, monkeypatch):
    monkeypatch.setattr("jsparse.kernels.xla.csr.tiles", lambda _: {"xla_batch_elements": 3 * 5 * 16})
    mask = np.pad(UNEVEN, ((0, 1), (0, 1)))
    mask[0, 0] = True
    (x, values, pattern, dy), want = operands(mask, 16, 5)
    x[:, -16:], dy[:, -16:] = np.inf, np.nan
    assert_right(block_passes(backend)(x, values, pattern, dy), want)


@pytest.mark.parametrize(("mask", "tokens"), [(UNEVEN & False, 4), (UNEVEN, 0)])
def test_no_blocks_or_no_tokens_give_zeros(mask, tokens):
    args, want = operands(mask, 16, tokens)
    assert_right(block_passes("mosaic")(*args), want)


@backends()
def test_vmap_runs_over_stacked_patterns_and_batch_axes(backend):
    cases = [operands(UNEVEN[1:], 16, 6, seed=0), operands(UNEVEN[:0:-1, ::-1], 16, 6, seed=1)]
    (x, values, pattern, dy), (y, dx, dw) = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    x, dy, y, dx = (array.reshape(2, 2, 3, -1) for array in (x, dy, y, dx))
    assert_right(jax.jit(jax.vmap(block_passes(backend)))(x, values, pattern, dy), (y, dx, dw))


@pytest.mark.parametrize("backend", ["xla-sparse", "xla-dense"], indirect=True)
def test_the_data_parallel_gradient_is_summed_once(backend):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    with jax.default_device(mesh.devices[0]):
        args, want = operands(UNEVEN, 16, 8)
        run = data_parallel(mesh, block_linear, implementation=backend).lower(*args).compile()
        assert_right(run(*args), want)
    assert len(re.findall(r" all-reduce(-start)?\(", run.as_text())) == 1


def shapes(size, density=0.25, tokens=1024, dtype="bfloat16"):
    pattern = BlockPattern.random(jax.random.key(0), (1024, 1024), size, density)
    x = jax.ShapeDtypeStruct((tokens, 1024), dtype)
    return x, jax.ShapeDtypeStruct((pattern.n_blocks, size, size), "float32"), pattern, x


def kernels_in(program):
    """The number of Mosaic kernels, and the names of Triton's."""
    return program.count("custom_call @mosaic_gpu"), sorted(re.findall(r'name = "block_(\w+)"', program))


@pytest.mark.parametrize(("name", "kernels"), [("mosaic", (3, [])), ("triton", (0, ["dw", "dx", "forward"]))])
@pytest.mark.parametrize(("size", "dtype"), [(128, "bfloat16"), slow_on_a_cpu(16, "float32")])
def test_the_kernels_lower_for_cuda_under_shard_map(name, kernels, size, dtype):
    program = lower_data_parallel(shapes(size, dtype=dtype), block_linear, implementation=name)
    assert kernels_in(program) == kernels
    assert program.count("stablehlo.all_reduce") == 1


def test_a_gradient_that_is_not_asked_for_is_not_computed():
    x, values, pattern, _ = shapes(128)
    for argument, kernel in enumerate(["dx", "dw"]):
        gradient = jax.grad(lambda *a: block_linear(*a, pattern, implementation="triton").sum(), argument)
        assert re.findall(r"name=block_(d\w)", str(jax.make_jaxpr(gradient)(x, values))) == [kernel]


def test_a_card_gets_the_winner_at_the_nearest_density_and_xla_where_nothing_was_measured(table, lower_for_cuda):
    def chosen(*args, **options):
        return kernels_in(lower_for_cuda(functools.partial(passes, block_linear), *shapes(*args, **options)))

    for name in [name for name in table if name.startswith("winner")]:
        del table[name]
    table |= {"winner_forward_64": {"0.1": "triton", "0.5": "xla"}, "winner_dw_64": {"0.25": "mosaic"}}
    assert chosen(64, density=0.2) == (1, ["forward"])
    assert chosen(64, density=0.3, tokens=1000) == (0, ["dw"])
    assert chosen(64, dtype="float32") == chosen(128) == (0, [])
    table["unmeasured"] = "triton"
    assert chosen(128) == (0, ["dw", "dx", "forward"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "mosaic"], indirect=True)
@pytest.mark.parametrize("size", [32, 64, 128])
def test_a_full_size_skewed_layer_matches_float64_and_repeats_bit_for_bit(backend, size):
    rng, side = np.random.default_rng(0), 3072 // size
    mask = rng.random((side, side)) < rng.random((side, 1)) ** 2
    mask[1], mask[2], mask[:, 3] = True, False, False
    args, want = operands(mask, size, 2048)
    run = block_passes(backend)
    assert_right(first := run(*args), want)
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, run(*args), first)
