"""What is special about the Mosaic kernels. `test_chunk_linear.py` and `test_block_linear.py` run on them too."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from scipy.stats import norm

from jsparse import BlockPattern, chunk_linear
from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Selection
from jsparse.kernels import dispatch
from jsparse.kernels.mosaic import block, gelu, grouped, launch
from jsparse.kernels.mosaic import chunk as chunk_kernels
from jsparse.kernels.mosaic.chunk import dx_with_tiles
from tests.ops.helpers import skip_without_mosaic

pytestmark = pytest.mark.usefixtures("quick_mosaic_interpreter")


@pytest.fixture
def without_races(monkeypatch):
    """`without_races(f, *args)` gives the result, after the race detector has watched each of the launches."""
    skip_without_mosaic()
    found, clean_up = [], gpu_callbacks._clean_up_shared_memory

    def look_and_clean_up(*args, **kwargs):
        found.append(gpu_callbacks.get_races().races_found)
        return clean_up(*args, **kwargs)

    monkeypatch.setattr(launch, "INTERPRETER", launch.InterpretGPUParams(detect_races=True))
    monkeypatch.setattr(gpu_callbacks, "_clean_up_shared_memory", look_and_clean_up)

    def run(function, *args):
        found.clear()
        result = np.asarray(function(*args), np.float64)
        jax.effects_barrier()
        assert set(found) == ({False} if dispatch.interpreted() else set())
        return result

    return run


def integers(seed, *shape, dtype="bfloat16"):
    """Small enough that every sum is exact."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(jnp.dtype(dtype))


def second_layer(size, n_in, active):
    layers = ChunkedLayer("first", None, size, 5), ChunkedLayer("weight", "bias", size * len(active), n_in)
    return Selection.from_mask(ChunkLayout(layers, size), np.array([True, *map(bool, active)]))


@pytest.mark.parametrize(
    ("size", "tokens", "plan", "masks"),
    [(64, 320, [1, 5, 1, 1], [(0, 1, 0), (1, 1, 1)]), (128, 128, [1, 2, 2], [(0, 1)])],
)
def test_dw_adds_exactly_the_active_chunks_with_or_without_split_tokens(
    without_races, monkeypatch, size, tokens, plan, masks
):
    monkeypatch.setattr(chunk_kernels, "best_splits", lambda *_: np.array(plan))
    monkeypatch.setattr(chunk_kernels, "_SUM_WAVES", 1)
    g, x = integers(0, tokens, size * len(masks[0])), integers(1, tokens, 64)
    run = functools.partial(chunk_kernels.dw_with_tiles, bias=True, rows=128, columns=64, programs=2, stages=2)
    gradient = np.column_stack([x.astype("f"), np.ones(tokens)]).T @ g.astype("f")
    for active in masks:
        selection = second_layer(size, 64, active)
        pool = integers(2, *selection.pool_shape, dtype="float32")
        want = pool.copy()
        for slot, chunk in enumerate(np.flatnonzero(active)):
            want[5 + slot * 65 :][:65] += gradient[:, chunk * size :][:, :size]
        np.testing.assert_array_equal(without_races(run, pool, g, x, selection.of_layers(1)), want)


def test_dx_is_exact_over_several_jobs_and_zero_without_active_chunks(without_races):
    g, weight = integers(0, 320, 256), integers(1, 256, 64)
    run = functools.partial(dx_with_tiles, chunk_size=128, tokens=128, columns=64, programs=2, stages=3)
    for active in [(0, 0), (0, 1)]:
        got = without_races(run, g, weight, second_layer(128, 64, active).of_layers(1))
        np.testing.assert_array_equal(got, (g.astype("f") * np.repeat(active, 128)) @ weight.astype("f"))


MASK = np.array([[0, 1], [0, 0], [1, 1]], bool)


@pytest.mark.parametrize(("tokens", "turned", "programs"), [(128, False, 2), (64, True, 4)])
def test_every_job_of_the_blocks_is_done_once_in_rounds_that_go_back_and_forth(without_races, tokens, turned, programs):
    pattern, values, x = BlockPattern.from_mask(MASK, 64), integers(0, 3, 64, 64), integers(1, 2 * tokens, 128)
    tiles = {"tokens": tokens, "turned": turned, "programs": programs, "stages": 2}
    got = without_races(functools.partial(block.matmul_with_tiles, transpose=False, **tiles), pattern, values, x)
    np.testing.assert_array_equal(got, x.astype("f") @ pattern.to_scipy(values).T)


@pytest.mark.parametrize(("size", "programs"), [(128, 2), (32, 4)])
def test_the_last_round_of_the_blocks_dw_is_split_over_the_tokens(without_races, monkeypatch, size, programs):
    monkeypatch.setattr(block, "best_splits", lambda *_: [2])
    pattern, dy, x = BlockPattern.from_mask(MASK.T, size), integers(0, 192, 2 * size), integers(1, 192, 3 * size)
    run = functools.partial(block.sampled_with_tiles, programs=programs, stages=2)
    cells = (dy.astype("f").T @ x.astype("f")).reshape(2, size, 3, size).swapaxes(1, 2)
    np.testing.assert_array_equal(without_races(run, pattern, dy, x), cells[MASK.T])


def assert_close_to_rounding(got, want):
    """bfloat16 has eight bits. The rest is the fit's error, and that of the card's tanh."""
    np.testing.assert_allclose(got, want, rtol=2**-8, atol=3e-4)


def test_the_fused_matmuls_match_the_exact_gelu_over_several_jobs(without_races):
    rng = np.random.default_rng(0)
    x, weight, bias = integers(0, 256, 128), integers(1, 128, 128) / 4, rng.standard_normal(128, "float32")
    tiles, weight = {"columns": 64, "programs": 2, "stages": 2}, weight.astype(x.dtype)
    hidden = x.astype("d") @ weight.astype("d").T + bias
    got = without_races(lambda: jnp.stack(gelu.forward(x, weight, bias, **tiles)))
    assert_close_to_rounding(got, [hidden, hidden * norm.cdf(hidden)])

    g, hidden = integers(2, 256, 128) / 8, got[0]
    slope = (g.astype("d") @ weight.astype("d")) * (norm.cdf(hidden) + hidden * norm.pdf(hidden))
    arguments = g.astype(x.dtype), weight, hidden.astype(x.dtype)
    assert_close_to_rounding(without_races(lambda: gelu.backward(*arguments, **tiles | {"columns": 128})), slope)


@pytest.mark.gpu
def test_on_a_card_the_fused_gelu_and_its_slope_are_right_for_every_number(without_races):
    numbers = np.arange(2**16, dtype="uint16").view(jnp.bfloat16).reshape(256, 256)
    numbers = np.where(np.abs(numbers.astype("f")) < 1e30, numbers, 0).astype(jnp.bfloat16)
    x, identity = numbers.astype("d"), np.eye(256, dtype=jnp.bfloat16)
    tiles = {"columns": 256, "programs": 1, "stages": 3}
    assert_close_to_rounding(
        without_races(lambda: gelu.forward(numbers, identity, np.zeros(256, "f"), **tiles)[1]), x * norm.cdf(x)
    )
    assert_close_to_rounding(
        without_races(lambda: gelu.backward(np.ones_like(numbers), identity, numbers, **tiles)),
        norm.cdf(x) + x * norm.pdf(x),
    )


def test_few_tiles_split_the_tokens_and_many_do_not():
    tiles = np.array([0, 3, 63, 132, 2000])
    splits = chunk_kernels.best_splits(tiles, rows=128, columns=256, steps=128, programs=132)
    assert splits[1] >= 8
    assert splits[[0, 2, 3, 4]].tolist() == [1, 2, 1, 1]


def gradients(x, weight, bias, active, chunk_size=64):
    def loss(*operands):
        y = chunk_linear(*operands, active, chunk_size=chunk_size, sparse_dx=True, implementation="mosaic")
        return jnp.square(y).sum()

    return jax.grad(loss, (0, 1, 2))(x, weight, bias)


def shapes(tokens, n_out, n_in, chunk_size, dtype):
    types = [((tokens, n_in), dtype), ((n_out, n_in), "f"), ((n_out,), "f"), ((n_out // chunk_size,), bool)]
    return [jax.ShapeDtypeStruct(*pair) for pair in types]


def mosaic_calls(program):
    return re.findall(r"custom_call @mosaic_gpu.*", program)


@pytest.mark.parametrize(
    ("sizes", "copies"), [((2048, 1536, 512, 64, "bfloat16"), False), ((999, 24, 147, 3, "float32"), True)]
)
def test_a_gpu_gets_three_mosaic_kernels_and_only_odd_operands_are_copied(lower_for_cuda, sizes, copies):
    program = lower_for_cuda(functools.partial(gradients, chunk_size=sizes[3]), *shapes(*sizes))
    assert sorted("output_operand_alias" in call for call in mosaic_calls(program)) == [False, True, True]
    assert 'name = "chunk_map"' in program
    assert ("reduce_precision" in program) == copies


def lower_in_shard_map(kind, platform):
    device = jax.sharding.AbstractDevice(kind, None, platform)
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=device)
    specs = P("data"), P("model"), P("model"), P("model")
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.jit(jax.shard_map(gradients, in_specs=specs, out_specs=specs[:3], mesh=mesh))
        return run.trace(*shapes(4096, 512, 128, 64, "float16")).lower(lowering_platforms=("cuda",)).as_text()


def test_the_kernels_lower_inside_shard_map_and_the_interpreter_refuses_it():
    assert len(mosaic_calls(lower_in_shard_map("NVIDIA H100", "gpu"))) == 3
    with pytest.raises(ValueError, match="'mosaic' runs on one device only"):
        lower_in_shard_map("cpu", "cpu")


def test_float64_is_refused_by_name():
    with jax.enable_x64(), pytest.raises(ValueError, match="'mosaic' cannot multiply float64; use float32"):
        jax.eval_shape(gradients, *shapes(64, 64, 64, 64, "float64"))


OWNERS = np.array([0, 0, 2, 3], "int32")
"""Of three groups, the second has no tile. The last tile is unused."""


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", None), ("float8_e4m3fn", ()), ("int8", (3 * 192, 1))])
def test_each_tile_meets_its_owners_matrix_and_an_unused_one_gives_zeros(without_races, dtype, scale, transposed):
    x, weight = integers(0, 4, 64, 192 if transposed else 64), integers(1, 3 * 192, 64, dtype=dtype)
    scale = None if scale is None else jnp.asarray(2.0 ** np.random.default_rng(2).integers(-2, 0, scale), "float32")
    got = without_races(lambda: grouped.matmul(x, weight, scale, OWNERS, 3, transposed=transposed))
    matrices = (weight.astype("f") * (1 if scale is None else np.asarray(scale))).reshape(3, 192, 64)[OWNERS[:3]]
    np.testing.assert_array_equal(got[:3], x[:3].astype("f") @ (matrices if transposed else matrices.mT))
    assert not got[3].any()


@pytest.mark.parametrize(("n_out", "n_in"), [(192, 13), (4, 64), (64, 288)])
def test_grouped_dw_takes_any_width_and_is_zero_without_tiles(without_races, n_out, n_in):
    g, x = integers(0, 4, 64, n_out), integers(1, 4, 64, n_in)
    got = without_races(lambda: grouped.weight_gradient(g, x, OWNERS, 3, "float32"))
    want = np.einsum("tg,tro,tri->goi", np.eye(4)[OWNERS, :3], g.astype("f"), x.astype("f"), optimize=True)
    np.testing.assert_array_equal(got, want.reshape(-1, n_in))
