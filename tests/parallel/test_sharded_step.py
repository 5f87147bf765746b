"""The whole GPT on meshes of virtual CPU devices, against one device."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jsparse import GPTConfig
from jsparse.bench.shapes import SHAPES
from jsparse.bench.train import bench_trainer
from jsparse.config.methods import Chunks, Full
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Batch, TextRows
from jsparse.parallel.mesh import abstract_mesh
from jsparse.tasks.language import LanguageTask
from jsparse.training.communication import exchanges
from jsparse.training.trainer import Trainer
from tests.parallel.collectives import collectives
from tests.training.helpers import make_trainer, placed, train, uneven_batches, unsharded

PLAIN = GPTConfig(vocab_size=131, block_size=6, n_layer=1, n_head=4, n_embd=32, dropout=0.2, attention_dropout=0.1)
EVERYTHING = GPTConfig(
    **{"vocab_size": 131, "block_size": 6, "n_layer": 1, "n_head": 6, "n_kv_head": 3, "n_embd": 48, "norm": "rms"},
    **{"use_rope": True, "use_swiglu": True, "swiglu_intermediate_size": 48, "use_qk_norm": True, "weight_tying": True},
    **{"causal_window_size": 2, "sae_k": 40, "ntm_memory_slots": 2, "use_bridge": True},
)
DENSE, SPARSE = Full(), Chunks(0.3, 8, warmup_steps=1, anneal_steps=0)
ADAMW = Optimizer(learning_rate=0.003, adam_eps=1e-4, grad_clip=0.5, warmup_ratio=0)
HELD_OUT = TextRows(np.random.default_rng(0).integers(131, size=77), 6)


source = uneven_batches(PLAIN, [6, 0, 3, 5])


@functools.cache
def trainer_on(replicas, shards, method, model=PLAIN, **options):
    mesh = {"device": "cpu", "tensor_parallel": shards, "data_parallel": replicas}
    return make_trainer(model, method, ADAMW, steps=10, **mesh, **options)


@functools.cache
def run(trainer):
    """Return the state after each of the first two steps and after ten, the steps' records, and the held-out loss."""
    state, states, records = trainer.init(0), [], []
    for stop in (1, 2, 10):
        state, new = train(trainer, source, stop, state)
        states.append(unsharded(trainer, state))
        records += new
    return states, records, trainer.measure(state.weights, HELD_OUT)


def assert_same_run(trainer, single):
    (states, records, held_out), (want_states, want_records, want_held_out) = run(trainer), run(single)
    chex.assert_trees_all_equal(*([record.active for record in rs] for rs in (records, want_records)))
    chex.assert_trees_all_close((records, held_out), (want_records, want_held_out), rtol=2e-5)
    # The first moment is linear in the raw gradients, and the records hold the norm that clipping divides them by.
    chex.assert_trees_all_close(
        *([state.opt_state.mu for state in ss[:2]] for ss in (states, want_states)), atol=2e-8, rtol=1e-4
    )
    chex.assert_trees_all_close(states[2], want_states[2], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("mesh", "method"),
    [
        ((2, 2), SPARSE),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [((1, 4), SPARSE), ((4, 1), SPARSE), ((2, 2), DENSE), ((1, 4), DENSE), ((4, 1), DENSE)]
        ),
    ],
    ids=["2x2", "1x4", "4x1", "2x2 dense", "1x4 dense", "4x1 dense"],
)
def test_every_mesh_gives_the_losses_gradients_selections_and_weights_of_one_device(mesh, method):
    assert_same_run(trainer_on(*mesh, method), trainer_on(1, 1, method))


@pytest.mark.slow
def test_fsdp_with_tensor_parallelism_trains_densely_as_one_device_does():
    fsdp = trainer_on(2, 2, DENSE, shard_weights=True)
    held = fsdp.placed_state.params["blocks.0.mlp.c_fc.weight"]
    assert held.sharding.shard_shape(held.shape) == (128 // 4, 32)
    assert_same_run(fsdp, trainer_on(1, 1, DENSE))


@pytest.mark.slow
def test_every_model_option_runs_on_three_shards_with_accumulation_and_rematerialisation():
    method = dataclasses.replace(SPARSE, budget="weights", sparse_dx=True)
    sharded = trainer_on(2, 3, method, EVERYTHING, grad_accum=2, remat=True, steps_per_call=3)
    assert_same_run(sharded, trainer_on(1, 1, method, EVERYTHING))


@pytest.mark.slow
def test_the_pallas_kernels_run_inside_the_shards():
    assert_same_run(trainer_on(2, 2, SPARSE, implementation="triton"), trainer_on(1, 1, SPARSE))


def test_the_whole_form_of_a_state_moves_between_meshes_unchanged():
    trainer, whole = trainer_on(1, 4, SPARSE), run(trainer_on(2, 2, SPARSE))[0][2]
    assert len(set(whole.opt_state.chunk_counts.tolist())) > 1
    chex.assert_trees_all_equal(unsharded(trainer, placed(trainer, whole)), whole)


@pytest.mark.parametrize("method", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_shards_sum_activations_once_each_way_and_gather_nothing(method):
    trainer = trainer_on(1, 4, method)
    found = [c for c in collectives(trainer.compiled(5).as_text()) if len(c.group) > 1]
    assert {c.kind for c in found} == {"all-reduce"}
    activations = [c for c in found if c.bytes == 4 * 6 * 32 * 4]
    assert len(activations) == 2 + 2 + 1 + 1  # Attention, MLP, the embedding forward, the head backward.
    assert max(c.bytes for c in found if c not in activations) <= 36 * 4 + 2 * 4 * 6 * 4  # Scores and softmax sums.

    tokens = jax.ShapeDtypeStruct((4, 6), "int32")
    forward = trainer._losses.lower(trainer.abstract_state.params, Batch(tokens, tokens)).compile()
    assert sum(c.bytes == 4 * 6 * 32 * 4 for c in collectives(forward.as_text())) == 1 + 1 + 1


def test_replicas_reduce_the_pool_and_no_dense_gradient_of_a_block():
    trainer = trainer_on(4, 1, SPARSE)
    shapes = {c.shape for c in collectives(trainer.compiled(5).as_text()) if len(c.group) > 1}
    assert (trainer.method.variant(5), 8) in shapes
    assert not shapes & {(layer.out_features, layer.in_features) for layer in trainer.method.plan.layout.layers}


def test_weights_and_moments_are_created_split_and_fall_as_one_over_the_shards():
    state = trainer_on(1, 4, SPARSE).init(0)
    for tree in (state.params, state.opt_state.mu, state.opt_state.nu):
        matrices = [leaf for name, leaf in tree.items() if leaf.ndim == 2 and name != "pos_emb.weight"]
        assert [4 * leaf.addressable_shards[0].data.size for leaf in matrices] == [leaf.size for leaf in matrices]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 16}, "needs 16 devices; use at most 8"),
        ({"tensor_parallel": 3}, "must divide the 4 key/value heads .* use one of 1, 2, 4$"),
        ({"tensor_parallel": 4}, "`chunk_size` 16 does not divide .* use one of 1, 2, 4, 8$"),
        ({"data_parallel": 3}, "`data_parallel` 3 does not fit .* use one of 1, 2, 4$"),
        ({"data_parallel": 4, "grad_accum": 2}, "use one of 1, 2$"),
        ({"grad_accum": 3}, "`grad_accum` 3 does not divide `batch_size` 4"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_sizes_that_would(options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(LanguageTask(PLAIN), Chunks(0.1, 16), ADAMW, Execution("cpu", **options), batch_size=4, steps=1)


def test_by_default_as_many_replicas_are_used_as_the_batch_allows():
    assert Trainer(LanguageTask(PLAIN), DENSE, ADAMW, Execution("cpu"), batch_size=12, steps=1).mesh.shape == {
        "data": 6,
        "model": 1,
    }


def test_the_bytes_that_are_read_from_the_program_are_those_that_arithmetic_gives():
    def exchanged(replicas, shards, axis):
        shape = SHAPES["tiny"]._replace(batch_size=2 * replicas)
        trainer = bench_trainer(shape, {"steps_per_call": 1}, abstract_mesh(replicas, shards))
        weights = sum(leaf.size for leaf in trainer.abstract_state.params.values())
        return sum(size for _, over, size in exchanges(trainer) if over == axis), weights

    gradients, weights = exchanged(2, 1, "data")
    assert gradients == pytest.approx(4 * weights, abs=64)
    assert exchanged(32, 2, "model")[0] == pytest.approx(6 * 2 * 32 * 128 * 2, rel=0.01)


@pytest.mark.gpu
def test_the_sharded_step_runs_on_one_gpu_as_the_plain_one_does():
    model, losses = dataclasses.replace(PLAIN, attention_dropout=0), []
    for mesh in (None, Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "model"))):
        trainer = Trainer(
            LanguageTask(model), SPARSE, ADAMW, Execution(data_parallel=1), batch_size=4, steps=10, mesh=mesh
        )
        losses.append([record.loss for record in run(trainer)[1]])
        assert all(kernel in trainer.compiled(5).as_text() for kernel in ("chunk_dw", "cudnn"))
    chex.assert_trees_all_close(*losses, rtol=5e-3)
