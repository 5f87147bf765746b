import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jsparse
from jsparse import ChunkLayout, Compact, Selection, apply_sparse_updates, chunked, chunked_adam
from jsparse.chunks.layout import ChunkedLayer

SHAPES = {"w": (12, 5), "b": (12,), "table": (7, 3), "gain": ()}
LAYOUT = ChunkLayout((ChunkedLayer("w", "b", 12, 5),), 2)
HISTORY = np.array([[1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 1, 0], [1, 1, 0, 0, 0, 1]], bool)


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: "slow" if path[0].key == "b" else "fast", params)


OPTIMIZERS = {
    "adam": optax.adam(optax.linear_schedule(0.1, 0.01, 3)),
    "adamw_callable": optax.adamw(0.1, weight_decay=0.3, mask=lambda p: {k: v.ndim > 1 for k, v in p.items()}),
    "adamw_tree": optax.adamw(0.1, weight_decay=0.3, mask={"w": False, "b": True, "table": True, "gain": False}),
    "lion": optax.lion(0.1, mu_dtype=jnp.bfloat16),
    "sgd": optax.sgd(0.1, momentum=0.9),
    "muon": optax.contrib.muon(0.1, weight_decay=0.1),
    "partition": optax.partition({"slow": optax.sgd(0.01, momentum=0.5), "fast": optax.adam(0.1)}, by_name),
}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(shape), "float32") for name, shape in SHAPES.items()}


def chunk_of(tree, chunk):
    return tree | {name: tree[name][2 * chunk : 2 * chunk + 2] for name in "wb"}


def compacted(grads, active):
    blocks = np.column_stack([grads["w"], grads["b"]]).reshape(6, 2, 6).transpose(0, 2, 1)[active].reshape(-1, 2)
    dense = {name: grads[name] for name in ("table", "gain")}
    return Compact(dense, np.pad(blocks, ((0, 30 - len(blocks)), (0, 0)))), Selection.from_mask(LAYOUT, active, 30)


def masked(grads, active):
    return grads, {"w": active, "b": active}


def stepper(optimizer):
    @jax.jit
    def step(params, state, grads, active=None, **extras):
        extras |= {} if active is None else {"active": active}
        updates, state = optimizer.update(grads, state, params, **extras)
        if isinstance(active, Selection):
            return apply_sparse_updates(params, updates, active), state
        return optax.apply_updates(params, updates), state

    return step


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_chunk_follows_the_plain_optimizer_on_its_active_steps_and_rests_in_the_others(name):
    inner, start = OPTIMIZERS[name], draw(0)
    start["w"][4, 0] = -0.0
    plain, wanted = stepper(inner), []
    for chunk in range(6):
        params = chunk_of(start, chunk)
        state = inner.init(params)
        for i in np.flatnonzero(HISTORY[:, chunk]):
            params, state = plain(params, state, chunk_of(draw(i + 1), chunk))
        wanted.append(params)
    want = chunk_of(start, 0)
    state = inner.init(want)
    for i in range(len(HISTORY)):
        want, state = plain(want, state, chunk_of(draw(i + 1), 0))
    want |= {key: np.concatenate([params[key] for params in wanted]) for key in "wb"}

    optimizer = chunked(inner, chunk_size=2)
    step, first = stepper(optimizer), optimizer.init(start)
    for form in (masked, compacted):
        params, state = start, first
        for i, active in enumerate(HISTORY):
            before = jax.device_get((params, state.chunks))
            params, state = step(params, state, *form(draw(i + 1), active))
            rest = functools.partial(jax.tree.map, lambda x, active=active: np.asarray(x).reshape(6, -1)[~active])
            assert_same_bits(
                rest((params["w"], params["b"], state.chunks)), rest((before[0]["w"], before[0]["b"], before[1]))
            )
        chex.assert_trees_all_close(params, want, atol=2e-5)
        assert state[0] == len(HISTORY)


@pytest.mark.parametrize("form", [masked, compacted])
def test_a_skipped_update_changes_nothing_even_with_nan(form):
    optimizer = chunked(optax.adamw(0.1), chunk_size=2)
    step = stepper(optimizer)
    before = step(draw(0), optimizer.init(draw(0)), *form(draw(1), HISTORY[0]), skip=False)
    nans = {name: g * np.nan for name, g in draw(1).items()}
    assert_same_bits(step(*before, *form(nans, HISTORY[0]), skip=True), before)


def test_clipping_before_it_sees_the_whole_compact_gradient():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), chunked(optax.sgd(1.0), chunk_size=2))
    params, _ = stepper(optimizer)(draw(0), optimizer.init(draw(0)), *compacted(draw(1), HISTORY[2]))
    assert np.sqrt(sum(np.square(params[name] - old).sum() for name, old in draw(0).items())) == pytest.approx(1, 1e-5)


def test_with_nothing_cut_it_is_the_optimizer_itself():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.polyak_sgd(), optax.trace(0.9))
    optimizer = chunked(inner, chunk_size=1, chunked=())
    params, state = stepper(optimizer)(draw(0), optimizer.init(draw(0)), draw(1), value=0.3)
    chex.assert_trees_all_close((params, state.dense), stepper(inner)(draw(0), inner.init(draw(0)), draw(1), value=0.3))


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.lbfgs(), "needs the loss"),
        (optax.polyak_sgd(), "needs the loss"),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), "put that part first"),
        (optax.apply_if_finite(optax.adam(0.1), 3), "put that part first"),
        (optax.contrib.prodigy(), "mixes the gradients"),
        (optax.adam, "must be an optax transformation"),
    ],
)
def test_an_optimizer_that_cannot_be_chunk_sparse_is_refused_in_one_line(inner, message):
    with pytest.raises(ValueError, match=message) as caught:
        chunked(inner, chunk_size=2).init(draw(0))
    assert "\n" not in str(caught.value)


def test_a_compact_step_holds_no_full_size_array():
    layout = ChunkLayout((ChunkedLayer("w", None, 2048, 64),), 16)
    optimizer, params = chunked(optax.adamw(0.1), chunk_size=16), {"w": jnp.zeros((2048, 64))}
    selection = Selection.from_mask(layout, np.arange(128) < 4, 4 * 64)
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    compiled = step.lower(params, optimizer.init(params), Compact({}, jnp.ones((256, 16))), selection).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["w"].nbytes / 2


def test_shards_scan_over_their_own_chunks_with_a_traced_rate():
    def make(rate):
        return chunked(optax.contrib.muon(rate), chunk_size=2)

    layout = ChunkLayout((ChunkedLayer("w", None, 6, 5),), 2)
    params, grads, active = {"w": draw(0)["w"]}, {"w": draw(1)["w"]}, HISTORY[2]
    pools = np.zeros((2, 15, 2), "float32")
    pools[:, :5] = grads["w"].reshape(6, 2, 5)[active].transpose(0, 2, 1)
    state, rates = make(0.0).init(params), jnp.array([0.1, 0.2])
    specs = (P("model"), state._replace(count=P(), chunks=P("model")))

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "model"),
        in_specs=(specs, P("model"), P("model")),
        out_specs=specs,
    )
    def run(carry, pool, active):
        def body(carry, rate):
            return stepper(make(rate))(*carry, Compact({}, pool[0]), Selection.from_mask(layout, active)), None

        return jax.lax.scan(body, carry, rates)[0]

    got = run(*jax.device_get(((params, state), pools, active)))
    for rate in rates:
        params, state = stepper(make(rate))(params, state, grads, {"w": active})
    chex.assert_trees_all_close(jax.device_get(got), (params, state), atol=2e-5)


class Net(nnx.Module):
    def __init__(self):
        self.hidden = jsparse.ChunkLinear(3, 8, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 3, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return jnp.square(self.head(jnp.tanh(self.hidden(x))) - x).mean()


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize(
    "optimizer",
    [chunked_adam(0.1, chunk_size=2, weight_decay=0.1), chunked(optax.adamw(0.1, weight_decay=0.1), chunk_size=2)],
)
def test_nnx_optimizer_moves_the_active_rows_as_adamw_does_and_no_others(optimizer, compact):
    model, dense, x = Net(), Net(), jax.random.normal(jax.random.key(0), (5, 3))
    active = np.array([True, False, False, True])
    selection, rows = Selection.from_mask(jsparse.chunk_layout(model, 2), active), np.repeat(active, 2)
    ours = nnx.Optimizer(model, optax.chain(optax.clip(0.05), optimizer), wrt=nnx.Param)
    stock = nnx.Optimizer(dense, optax.chain(optax.clip(0.05), optax.adamw(0.1, weight_decay=0.1)), wrt=nnx.Param)

    @nnx.jit
    def step(model, ours, dense, stock, selection):
        if compact:
            ours.update(model, jsparse.sparse_value_and_grad(Net.__call__)(model, selection, x)[1], active=selection)
        else:
            masks = {"hidden": {"weight": selection.active, "bias": selection.active}}
            ours.update(model, nnx.grad(Net.__call__)(model, x), active=masks)
        weight, bias = dense.hidden.weight[...], dense.hidden.bias[...]
        stock.update(dense, nnx.grad(Net.__call__)(dense, x))
        dense.hidden.weight[...] = jnp.where(rows[:, None], dense.hidden.weight[...], weight)
        dense.hidden.bias[...] = jnp.where(rows, dense.hidden.bias[...], bias)

    for _ in range(3):
        step(model, ours, dense, stock, selection)
    chex.assert_trees_all_close(jax.tree.leaves(model), jax.tree.leaves(dense), atol=1e-5)
    assert_same_bits(model.hidden.weight[...][~rows], Net().hidden.weight[...][~rows])
