"""The faster ways through a block give what the ordinary layers give."""

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jsparse import GPT, GPTConfig
from jsparse.config.methods import Chunks, Full
from jsparse.kernels import dispatch
from jsparse.ops import fused
from tests.training.helpers import drawn_state, force_fused_paths, make_trainer, train, uneven_batches, unsharded

SPARSE = {"active_fraction": 0.3, "warmup_steps": 0, "anneal_steps": 0, "policy": "random"}
MODES = {"dense": Full(), "exact": Chunks(**SPARSE), "sparse_dx": Chunks(**SPARSE, sparse_dx=True)}


def first_step(model, method, batch_size, *, drawn=False, **execution):
    """The loss, the first moments (which are linear in the gradients), and the compiled step."""
    trainer = make_trainer(model, method, batch_size=batch_size, steps=1, **execution)
    source = uneven_batches(model, [model.block_size] * batch_size)
    state, (record,) = train(trainer, source, 1, drawn_state(trainer, model) if drawn else None)
    return record.loss, unsharded(trainer, state).opt_state.mu, trainer.compiled(0)


@pytest.mark.parametrize(
    ("mode", "execution", "kernels"),
    [
        ("dense", {"data_parallel": 1}, {"forward", "backward"}),
        ("exact", {"data_parallel": 2, "tensor_parallel": 2, "remat": True}, {"forward", "backward"}),
        ("sparse_dx", {"data_parallel": 1}, {"forward"}),
    ],
)
@pytest.mark.slow
def test_the_gradients_are_those_of_the_ordinary_layers(monkeypatch, mode, execution, kernels):
    model = GPTConfig(vocab_size=23, block_size=4, n_layer=1, n_head=2, n_embd=128)
    loss, moments, _ = first_step(model, MODES[mode], 2, drawn=True, device="cpu", data_parallel=1)
    called = force_fused_paths(monkeypatch)
    got_loss, got_moments, _ = first_step(model, MODES[mode], 2, drawn=True, device="cpu", **execution)
    assert called == kernels | {"apart"}
    chex.assert_trees_all_close((got_loss, got_moments), (loss, moments), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("devices", "kernels"), [(1, True), (2, False)])
def test_a_batch_that_xla_cuts_among_devices_meets_no_kernel_which_would_gather_it(monkeypatch, devices, kernels):
    monkeypatch.setattr(dispatch, "target", lambda: ("gpu", "NVIDIA H100"))
    config = GPTConfig(vocab_size=23, block_size=1024, n_layer=1, n_head=8, n_embd=1024)
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0))))
    rows = NamedSharding(Mesh(jax.devices("cpu")[:devices], ("data",)), PartitionSpec("data"))
    tokens = jax.ShapeDtypeStruct((8, 1024), "int32", sharding=rows)
    gradient = jax.grad(lambda params, tokens: nnx.merge(graph, params).loss(tokens, tokens))
    program = str(jax.jit(gradient).trace(params, tokens).jaxpr)
    assert [name in program for name in ("mosaic_gelu", "norm_backward", "pallas_call")] == [kernels] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_on_a_card_a_large_step_agrees_with_the_ordinary_one(monkeypatch, mode):
    if dispatch.tiles("gelu")["widest"] < 1024:
        pytest.skip("needs a card whose table has the fused kernels")
    model = GPTConfig(vocab_size=1000, block_size=1024, n_layer=1, n_head=8, n_embd=1024, dropout=0)
    loss, moments, step = first_step(model, MODES[mode], 8, data_parallel=1, steps_per_call=1)
    assert "mosaic_gelu" in step.as_text()
    monkeypatch.setattr("jsparse.models.gpt.fuses_gelu", lambda *_: False)
    monkeypatch.setattr(fused, "_splits_weight", lambda _: False)
    want_loss, want, _ = first_step(model, MODES[mode], 8, data_parallel=1, steps_per_call=1)
    assert loss == pytest.approx(want_loss, rel=1e-4)
    for name, moment in moments.items():
        assert jnp.linalg.norm(moment - want[name]) <= 0.02 * jnp.linalg.norm(want[name]), name
