import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jsparse import ChunkLayout, Compact, Selection, apply_sparse_updates, chunked_adam
from jsparse.chunks.layout import ChunkedLayer

SHAPES = {"w": (12, 20), "b": (12,), "table": (8, 3), "gain": ()}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(shape), "float32") for name, shape in SHAPES.items()}


def masks_of(active):
    return {"w": active, "b": active, "table": None, "gain": None}


def stepper(optimizer):
    @jax.jit
    def step(params, state, grads, **extras):
        updates, state = optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state

    return step


def bits(array):
    return np.asarray(array).view("uint32")


@pytest.mark.parametrize("case", ["default", "no_decay", "scheduled"])
def test_dense_leaves_follow_the_references_adamw(golden, case):
    data = golden("train_lm")
    b1, b2, eps, decay = (float(data[f"adamw/{key}"]) for key in ("beta1", "beta2", "eps", f"{case}/weight_decay"))
    rates = jnp.asarray(data[f"adamw/{case}/lr"])
    optimizer = chunked_adam(lambda count: rates[count], chunk_size=3, weight_decay=decay, b1=b1, b2=b2, eps=eps)
    params = data["adamw/init"]
    state, step = optimizer.init(params), stepper(optimizer)
    for grads, want in zip(data[f"adamw/{case}/grads"], data[f"adamw/{case}/params"], strict=True):
        params, state = step(params, state, grads)
        chex.assert_trees_all_close(params, want, rtol=0, atol=5e-6)


def test_each_chunk_is_its_own_adamw_that_sees_only_its_active_steps():
    optimizer, stock = chunked_adam(0.1, chunk_size=4, weight_decay=0.2), optax.adamw(0.1, weight_decay=0.2)
    params, history = draw(0), np.random.default_rng(1).random((12, 3)) < 0.5
    state, step, stock_step = optimizer.init(params), stepper(optimizer), stepper(stock)
    for i, active in enumerate(history):
        params, state = step(params, state, draw(i + 1), active=masks_of(active))
    for chunk in range(3):
        rows = slice(4 * chunk, 4 * chunk + 4)
        want = draw(0)["w"][rows]
        stock_state = stock.init(want)
        for i in np.flatnonzero(history[:, chunk]):
            want, stock_state = stock_step(want, stock_state, draw(i + 1)["w"][rows])
        chex.assert_trees_all_close(params["w"][rows], want, atol=1e-5)


def test_inactive_rows_stay_bit_identical_under_weight_decay():
    optimizer = chunked_adam(0.1, chunk_size=4, weight_decay=0.5)
    step = stepper(optimizer)
    params, state = step(draw(0), optimizer.init(draw(0)), draw(1))
    params["w"] = params["w"].at[4, 0].set(-0.0)
    grads = draw(2)
    grads["w"][4:8] = np.nan
    after, new_state = step(params, state, grads, active=masks_of(np.array([True, False, True])))
    for old, new in ((params, after), (state.mu, new_state.mu), (state.nu, new_state.nu)):
        chex.assert_trees_all_equal(bits(new["w"][4:8]), bits(old["w"][4:8]))
        assert (bits(new["w"][:4]) != bits(old["w"][:4])).all()


def test_without_bias_correction_the_first_step_is_the_bare_ratio_of_moments():
    optimizer = chunked_adam(1.0, chunk_size=4, bias_correction=False)
    updates, _ = jax.jit(lambda grads: optimizer.update(grads, optimizer.init(grads)))(draw(1))
    chex.assert_trees_all_close(updates["b"], -np.sign(draw(1)["b"]) * 0.1 / np.sqrt(0.001), rtol=1e-4)


def test_compact_gradients_give_the_masked_result_in_a_chain(implementation):
    layout = ChunkLayout((ChunkedLayer("w", "b", 12, 20),), 4)
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim == 2)
    adam = chunked_adam(0.1, chunk_size=4, weight_decay=0.3, decay_mask=matrices, implementation=implementation)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam, optax.scale(0.5))

    @jax.jit
    def compact_step(params, state, grads, selection, skip):
        updates, state = optimizer.update(grads, state, params, active=selection, skip=skip)
        return apply_sparse_updates(params, updates, selection, implementation=implementation), state

    got = want = draw(0), optimizer.init(draw(0))
    masked_step = stepper(optimizer)
    for i, active in enumerate(np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0], [1, 0, 1]], bool)):
        grads, rows, skip = draw(i + 1), np.repeat(active, 4), i == 3
        grads["w"][~rows], grads["b"][~rows] = 0, 0
        lines = np.column_stack([grads["w"], grads["b"]]).reshape(3, 4, 21)[active].swapaxes(1, 2).reshape(-1, 4)
        pool = np.pad(lines, ((0, 42 - len(lines)), (0, 0))) * (np.nan if skip else 1)
        compact, before = Compact({name: grads[name] for name in ("table", "gain")}, pool), got
        got = compact_step(*got, compact, Selection.from_mask(layout, active, 42), skip)
        if not skip:
            want = masked_step(*want, grads, active=masks_of(active))
        chex.assert_trees_all_close(got, want, atol=1e-6)
        untouched = ~rows | skip
        chex.assert_trees_all_equal(bits(got[0]["w"])[untouched], bits(before[0]["w"])[untouched])
        chex.assert_trees_all_equal(bits(got[1][1].nu["w"])[untouched], bits(before[1][1].nu["w"])[untouched])


@pytest.mark.parametrize(
    ("active", "message"),
    [
        ({"w": np.ones(4, bool)}, r"'w' must be bool\[3\]"),
        ({"w": np.ones(3, int)}, r"'w' must be bool\[3\]"),
        ({"gain": np.ones(1, bool)}, "not cut into chunks"),
        ({"typo": np.ones(3, bool)}, "no leaf of params"),
    ],
)
def test_a_wrong_mask_is_named(active, message):
    optimizer = chunked_adam(0.1, chunk_size=4)
    with pytest.raises(ValueError, match=message):
        optimizer.update(draw(1), optimizer.init(draw(0)), active=active)


def test_weight_decay_without_params_is_refused():
    optimizer = chunked_adam(0.1, chunk_size=4, weight_decay=0.1)
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(draw(1), optimizer.init(draw(0)))


def test_a_schedule_of_decay_and_a_mask_for_whole_subtrees_work_as_in_optax():
    options = {"learning_rate": 0.1, "weight_decay": optax.linear_schedule(0.5, 0.1, 2)}
    mask, results = {"a": True, "b": False}, []
    for optimizer in (chunked_adam(chunk_size=4, decay_mask=mask, **options), optax.adamw(mask=mask, **options)):
        params = {"a": draw(0), "b": draw(1)}
        state, step = optimizer.init(params), stepper(optimizer)
        for i in range(3):
            params, state = step(params, state, {"a": draw(2 + i), "b": draw(5 + i)})
        results.append(params)
    chex.assert_trees_all_close(*results, atol=1e-5)


def test_leaves_and_settings_that_it_cannot_train_with_are_refused_by_name():
    for leaf in (jnp.ones(4, "complex64"), jax.random.key(0)):
        with pytest.raises(ValueError, match="'odd' holds"):
            chunked_adam(0.1, chunk_size=4).init({"odd": leaf})
    injected = optax.inject_hyperparams(chunked_adam, static_args="chunk_size")(0.1, chunk_size=4)
    with pytest.raises(ValueError, match="static_args"):
        stepper(injected)(draw(0), injected.init(draw(0)), draw(1))
