"""The real train step against twelve steps of the reference program."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.config.methods import Chunks, Full
from jsparse.config.training import PLAIN_ADAM, Execution
from jsparse.data.batches import Batch
from jsparse.names import named_leaves, replace_leaves
from jsparse.tasks.language import LanguageTask
from jsparse.training.loop import advance
from jsparse.training.trainer import Trainer

CONFIG = GPTConfig(vocab_size=65, block_size=16, n_layer=2, n_head=4, n_embd=32, dropout=0)


@pytest.fixture(scope="module")
def data(golden):
    return golden("gpt_trajectory")


def weights(data, prefix):
    """The reference's arrays by name, with the vocabulary padded as ours is."""
    found = {name.removeprefix(prefix): array for name, array in data.items() if name.startswith(prefix)}
    pad = lambda a: np.pad(a, [(0, CONFIG.padded_vocab_size - 65)] + [(0, 0)] * (a.ndim - 1))  # noqa: E731
    return {name: pad(array) if len(array) == 65 else array for name, array in found.items()}


def model_with(leaves):
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT(CONFIG, dtype="float32", rngs=nnx.Rngs(0))))
    assert named_leaves(params).keys() == leaves.keys()
    return nnx.merge(graph, replace_leaves(params, jax.device_put(leaves)))


def test_logits_and_dense_gradients_match_the_reference(data):
    init, x, y = weights(data, "init/"), data["x"][0], data["y"][0]
    small = init | {name: init[name] / 64 for name in ("tok_emb.weight", "pos_emb.weight")}
    logits = nnx.jit(lambda model: model(x))
    chex.assert_trees_all_close(logits(model_with(init)), data["logits0"], rtol=0, atol=1e-5)
    chex.assert_trees_all_close(logits(model_with(small)), data["logits0_small"], rtol=0, atol=1e-5)
    grads = nnx.jit(nnx.grad(lambda model: model.loss(x, y) / y.size))(model_with(init))
    chex.assert_trees_all_close(named_leaves(grads), weights(data, "grad0/"), rtol=0, atol=1e-6)


class OneBatch:
    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return len(self.batch.inputs)

    def take(self, indices):
        return Batch(*(part[indices] for part in self.batch))


MODES = "dense_baseline", "sparse_dW_full_dX", "sparse_dW_sparse_dX"


@pytest.mark.parametrize(
    ("mode", "implementation"),
    [
        *((mode, "xla") for mode in MODES[:2]),
        pytest.param(MODES[2], "xla", marks=pytest.mark.slow),
        (MODES[2], "triton"),  # It starts with dense steps, and runs every kernel.
        pytest.param(MODES[0], "triton", marks=pytest.mark.slow),
        *(pytest.param(mode, "auto", marks=pytest.mark.gpu) for mode in MODES),
    ],
)
def test_losses_masks_and_weights_follow_the_reference(data, mode, implementation):
    sparse = mode != "dense_baseline"
    chunks = Chunks(0.15, 8, warmup_steps=2, anneal_steps=5, sparse_dx=mode.endswith("sparse_dX"))
    method = chunks if sparse else Full()
    execution = Execution(dtype="float32", implementation=implementation, data_parallel=1)
    trainer = Trainer(LanguageTask(CONFIG), method, PLAIN_ADAM, execution, batch_size=4, steps=12)
    trainer.compile(range(12))
    assert len({trainer.compiled(i) for i in range(12)}) == (3 if sparse else 1)

    def source(i, rows):
        return Batch(data["x"][i, rows].astype("int32"), data["y"][i, rows].astype("int32"))

    state, records = trainer.init(0, weights(data, "init/")), []
    for i in range(12):
        state = advance(trainer, state, source, i + 1, records.append)
        metrics = records[i]
        chex.assert_trees_all_close(metrics.loss, data[f"{mode}/loss"][i], rtol=0, atol=1e-5)
        if sparse:
            chex.assert_trees_all_close(trainer.method.plan.fraction(i), data[f"{mode}/fraction"][i], rtol=0, atol=1e-6)
            chex.assert_trees_all_equal(metrics.active, data[f"{mode}/mask"][i].astype(bool))
            chex.assert_trees_all_close(state.method_state.scores, data[f"{mode}/mass"][i], rtol=2e-5)

    got, want = jax.tree.map(np.array, state.params), weights(data, f"{mode}/final/")
    for name in [name for name in want if name.endswith("c_attn.bias")]:  # The key bias learns from rounding noise.
        chex.assert_trees_all_close(got[name][32:64], want[name][32:64], rtol=0, atol=1e-3)
        got[name][32:64] = want[name][32:64]
    chex.assert_trees_all_close(got, want, rtol=0, atol=5e-5)
    held_out = OneBatch(Batch(data["val_x"], data["val_y"]))
    chex.assert_trees_all_close(trainer.evaluate(state.weights, held_out), data[f"{mode}/val_loss"], rtol=0, atol=1e-5)
