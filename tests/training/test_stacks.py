"""Stacked blocks under a scan, against the same model with every block's arrays apart."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from flax import nnx

from jsparse import GPTConfig
from jsparse.config.methods import Chunks, Full, LoRA, Window
from jsparse.config.training import Optimizer
from jsparse.io.parameters import abstract_model, held_shapes
from jsparse.layers.stacks import Stacks
from jsparse.names import named_leaves
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.saver import Saver
from tests.training.helpers import lowered_step, make_trainer, train, uneven_batches

LLAMA = {"norm": "rms", "use_rope": True, "use_swiglu": True, "use_bias": False, "dropout": 0}
DEEP = GPTConfig(23, 6, 12, 2, 16, **LLAMA)
# Two kinds of block take turns, and the last stands alone.
MIXED = dataclasses.replace(DEEP, n_layer=5, sliding_window=3, full_attention_layers=(1, 3), dropout=0.1)
MUON = Optimizer(optimizer="muon", learning_rate=0.02, weight_decay=0.1, input_scaling=True)
WINDOW = Window(0.4, reselect_interval=2, relative_rate=True)
RUNS = {
    "window": (WINDOW, MUON, {"resting_precision": "fp8"}),
    "lora": (LoRA(2), MUON, {"remat": True, "grad_accum": 2}),
    "dense": (Full(), Optimizer(weight_decay=0.5, adam_eps=1e-4), {"data_parallel": 2}),
}


@pytest.mark.parametrize(
    ("kinds", "wanted"),
    [("aaaaa", (1, 5)), ("ababa", (2, 2)), ("aabaabaa", (3, 2)), ("aaaab", (1, 4)), ("abcd", (0, 0)), ("a", (0, 0))],
)
def test_stacks_follow_the_period_of_the_blocks(kinds, wanted):
    assert Stacks.of(kinds) == Stacks(*wanted)


def stored(trainer, state, folder, *, has_room=True):
    """Save `state`, and return it with the arrays that went to the checkpoint."""
    checkpoints, arrays = Checkpoints(folder), {}
    write = checkpoints.write
    checkpoints.write = lambda step, given, *rest: (arrays.update(jax.tree.map(np.array, given)), write(step, given))
    saver = Saver(trainer, checkpoints)
    saver.copy_fits = has_room
    state = saver.save(int(state.step), state, {}, lambda steps: steps)
    saver.wait()
    return state, arrays


@pytest.mark.parametrize("name", RUNS)
def test_a_stacked_run_is_the_same_run_and_shares_its_checkpoints(name, monkeypatch, tmp_path):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    monkeypatch.setattr("jsparse.store.saver._LARGE_BYTES", 1000)
    (method, optimizer, execution), source = RUNS[name], uneven_batches(MIXED, [6, 3, 5, 6])
    apart, stacked = (
        make_trainer(MIXED, method, optimizer, steps=5, quick_start=quick, device="cpu", **execution)
        for quick in (False, True)
    )
    assert (apart.layers.stacks, stacked.layers.stacks) == (Stacks(), Stacks(2, 2))

    (state, wanted_records), (stacked_state, records) = train(apart, source, 3), train(stacked, source, 3)
    (state, wanted), (stacked_state, got) = (
        stored(apart, state, tmp_path),
        stored(stacked, stacked_state, tmp_path / "s"),
    )
    np.testing.assert_allclose([r.grad_norm for r in records], [r.grad_norm for r in wanted_records], rtol=1e-3)
    assert {n: (a.shape, a.dtype) for n, a in got.items()} == {n: (a.shape, a.dtype) for n, a in wanted.items()}
    for array, values in wanted.items():
        error = np.linalg.norm(np.float32(got[array]) - np.float32(values))
        assert error <= 1e-3 * np.linalg.norm(np.float32(values)), array

    # The stacks take the other form's checkpoint bit for bit, and resume exactly from their own.
    _, again = stored(
        stacked, Saver(stacked, Checkpoints(tmp_path)).restore(3, {})[0], tmp_path / "again", has_room=False
    )
    assert {n: a.tobytes() for n, a in again.items()} == {n: a.tobytes() for n, a in wanted.items()}
    resumed = Saver(stacked, Checkpoints(tmp_path / "s")).restore(3, {})[0]
    wanted_end = train(stacked, source, 5, stacked_state)[0].params
    stacked.quantized.overlaps = False  # The next move of 8-bit weights is that of a full device.
    jax.tree.map(np.testing.assert_array_equal, train(stacked, source, 5, resumed)[0].params, wanted_end)


def test_stacked_blocks_read_a_cache_as_separate_ones_do(monkeypatch):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    rng, tokens, logits = np.random.default_rng(0), np.int32([[3, 1, 4, 1, 5]]), []
    weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in held_shapes(MIXED).items()}
    for quick in (False, True):
        trainer = make_trainer(MIXED, Full(), quick_start=quick, device="cpu")

        def last_logits(placed, trainer=trainer):
            model = trainer.objective.bind(placed)
            return model.extend(tokens, model.empty_cache(1))[0]

        logits.append(jax.jit(last_logits)(trainer.place(weights)))
    np.testing.assert_allclose(*logits, atol=1e-5)


@pytest.mark.parametrize("method", [WINDOW, LoRA(2)])
def test_vectors_over_all_layers_keep_their_order_past_ten_blocks(method):
    apart, stacked = (
        make_trainer(DEEP, method, MUON, quick_start=quick, device="cpu").method for quick in (False, True)
    )
    layouts = [lambda method: method.scaling.places, lambda method: getattr(method, "_scale_places", {})]
    for places in layouts:
        np.testing.assert_equal(stacked.model_info.stacks.unstacked(places(stacked)), places(apart))
    if method is WINDOW:
        assert list(stacked.stacks.for_each_block(stacked.windows)) == list(apart.windows)
    np.testing.assert_equal(stacked.initial_weights(1), apart.initial_weights(1))


@pytest.mark.parametrize("model", [DEEP, MIXED])
def test_the_shapes_of_a_model_are_those_of_its_blocks_one_by_one(model):
    leaves = named_leaves(nnx.state(abstract_model(model, "float32")))
    assert list(held_shapes(model).items()) == [(name, leaf.shape) for name, leaf in leaves.items()]


@pytest.mark.parametrize("method", [Full(), WINDOW, LoRA(2)])
def test_a_short_runs_step_does_not_grow_with_depth(method):
    def operations(layers):
        model = dataclasses.replace(DEEP, n_layer=layers)
        trainer = make_trainer(model, method, MUON, quick_start=True, device="cpu")
        return len(re.findall(r"stablehlo\.\w+", lowered_step(trainer)))

    assert operations(40) == pytest.approx(operations(8), rel=0.01)  # JAX shares a few helpers by their shapes.


def test_long_runs_shards_and_chunks_keep_their_blocks_apart():
    def stacks(method=WINDOW, **options):
        return make_trainer(DEEP, method, quick_start=True, device="cpu", **options).layers.stacks

    assert stacks() == Stacks(1, 12)
    others = {"steps": 10**6}, {"tensor_parallel": 2}, {"shard_weights": True}, {"method": Chunks(0.5, chunk_size=4)}
    assert [stacks(**options) for options in others] == [Stacks()] * 4
