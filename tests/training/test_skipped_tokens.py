"""The head leaves out prompts and padding, and no loss or gradient changes by it."""

import dataclasses
import functools
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import GPTConfig
from jsparse.config.methods import Chunks, Full, LoRA, Window
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import IGNORE, Batch, LengthGroups, Records, Samples, TextRows, has_few_targets
from jsparse.data.packing import Packed
from jsparse.ops.cross_entropy import Patch, cross_entropy, token_losses
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer
from tests.training.helpers import drawn_state, train

TOKENS, VOCABULARY, WIDTH = 515, 37, 8  # Eight tiles of 65 tokens, of which the last is padded.
COUNTS = 0, 1, 64, 65, 66, 300, TOKENS - 1, TOKENS
PATCHED = np.array([3, 20])

MODEL = GPTConfig(vocab_size=131, block_size=128, n_layer=1, n_head=2, n_embd=16, dropout=0.1)
TIED_AND_CAPPED = dataclasses.replace(MODEL, weight_tying=True, logit_softcap=3.0)
SHARES = np.array([[0, 0.1, 0, 0, 1, 1, 0.3, 0.9], [1] * 8, [0] * 8, [1, 0.6, 0.1, 0.1, 0, 0, 0, 0]])


def head_arguments(count):
    """Return the hidden states, weight, bias and patch, and targets at `count` random places."""
    rng = np.random.default_rng(count)
    shapes = (TOKENS, WIDTH), (VOCABULARY, WIDTH), VOCABULARY, (len(PATCHED), WIDTH)
    targets = np.where(rng.permutation(TOKENS) < count, rng.integers(VOCABULARY, size=TOKENS), IGNORE)
    return [rng.standard_normal(shape, "float32") for shape in shapes], targets.astype("int32")


@pytest.mark.parametrize("cap", [None, 2.0])
def test_one_program_gives_the_losses_and_gradients_of_dense_autodiff_for_any_number_of_targets(cap):
    def ours(function, arrays, targets):
        return function(*arrays[:3], targets, softcap=cap, patch=Patch(PATCHED, arrays[3]), skip_ignored=True)

    def dense(arrays, targets):
        hidden, weight, bias, change = arrays
        logits = hidden @ weight.at[PATCHED].add(change).T + bias
        logits = logits if cap is None else cap * jnp.tanh(logits / cap)
        losses = (targets >= 0) * optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
        return losses.sum(), (losses, logits.argmax(axis=1) == targets)

    @jax.jit
    def results(*arguments):
        total, gradients = jax.value_and_grad(ours, 1)(cross_entropy, *arguments)
        return ((total, ours(token_losses, *arguments)), gradients), ours(cross_entropy, *arguments)

    with jax.enable_x64():
        reference = jax.jit(jax.value_and_grad(dense, has_aux=True))
        for arrays, targets in map(head_arguments, COUNTS):
            arguments = [array.astype("float64") for array in arrays], targets
            want = reference(*arguments)
            got, want = jax.tree.map(np.float64, (results(*arguments), (want, want[0][0])))
            chex.assert_trees_all_close(got, want, rtol=1e-11, atol=1e-11)


def test_each_token_gets_the_same_8_bit_gradient_as_without_skipping(implementation):
    @functools.partial(jax.jit, static_argnums=0)
    def results(skip, arrays, targets):
        loss = functools.partial(cross_entropy, fp8=True, implementation=implementation, skip_ignored=skip)
        return jax.value_and_grad(loss, (0, 1, 2))(*arrays[:3], targets)

    for arguments in map(head_arguments, (66, TOKENS)):
        chex.assert_trees_all_close(results(True, *arguments), results(False, *arguments), rtol=1e-5, atol=1e-4)


def test_only_the_tiles_that_hold_a_target_are_computed(monkeypatch):
    def counted(hidden, *rest):
        jax.debug.callback(lambda: tiles.append(len(hidden)))
        return head_logits(hidden, *rest)

    tiles, head_logits = [], jsparse.ops.cross_entropy.head_logits
    monkeypatch.setattr("jsparse.ops.cross_entropy.head_logits", counted)
    gradient = jax.jit(jax.grad(functools.partial(cross_entropy, skip_ignored=True)))
    for count in COUNTS:
        arrays, targets = head_arguments(count)
        tiles.clear()
        gradient(*arrays[:3], targets)
        jax.effects_barrier()
        assert tiles == [65] * -(-count // 65)


@pytest.mark.parametrize(("trained", "matmuls"), [((0,), 2), ((0, 1), 3)])
def test_the_gradient_of_a_frozen_head_is_not_computed(trained, matmuls):
    arrays, targets = head_arguments(1)
    gradient = jax.jit(jax.grad(functools.partial(cross_entropy, skip_ignored=True), trained))
    assert len(re.findall(r" dot\(", gradient.lower(*arrays[:3], targets).compile().as_text())) == matmuls


def uneven(step, rows=slice(None)):
    """Replicas and micro-batches get very different numbers of targets, and some get none."""
    rng, shape = np.random.default_rng(step), (8, MODEL.block_size)
    inputs, targets = rng.integers(MODEL.vocab_size, size=(2, *shape), dtype="int32")
    return Batch(inputs[rows], np.where(rng.random(shape) < SHARES[step][:, None], targets, IGNORE)[rows])


def trainer_of(model, method, *, skip, **execution):
    task = LanguageTask(model, tuned_tokens=(5, 130) if isinstance(method, Window) else (), skip_ignored=skip)
    optimizer, execution = Optimizer(adam_eps=1e-4, warmup_ratio=0), Execution(**{"data_parallel": 1} | execution)
    return Trainer(task, method, optimizer, execution, batch_size=8, steps=len(SHARES))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


GRID = {"device": "cpu", "data_parallel": 2, "tensor_parallel": 2}


@pytest.mark.parametrize(
    ("model", "method", "execution"),
    [
        slow(MODEL, Window(0.5), GRID | {"grad_accum": 2}),
        (TIED_AND_CAPPED, Full(), GRID | {"shard_weights": True, "remat": True, "steps_per_call": 2}),
        slow(MODEL, LoRA(2), {"device": "cpu", "data_parallel": 4, "shard_weights": True}),
        slow(MODEL, Chunks(0.3, 8, warmup_steps=0, anneal_steps=0), {}),
    ],
    ids=["window", "dense", "lora", "chunks"],
)
def test_uneven_replicas_and_micro_batches_train_as_one_device_does_without_skipping(model, method, execution):
    def results(trainer):
        tuned = {name: np.eye(2, 16, dtype="float32") for name in trainer.model_info.roles.always_trained}
        state, records = train(trainer, uneven, len(SHARES), drawn_state(trainer, model, tuned))
        measured = [(record.targets, np.nan_to_num(record.loss), record.grad_norm) for record in records]
        return np.array(measured), trainer.losses(state.weights, uneven(0))

    got, want = trainer_of(model, method, skip=True, **execution), trainer_of(model, method, skip=False)
    chex.assert_trees_all_close(results(got), results(want), rtol=1e-4)


@pytest.mark.parametrize(("vocabulary", "skips"), [(256, False), (2**17, True)])
def test_a_card_waits_for_the_host_only_where_the_head_is_large(lower_for_cuda, vocabulary, skips):
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(2048, 512), (vocabulary, 512), (vocabulary,)]]
    gradient = jax.grad(functools.partial(cross_entropy, fp8=True, skip_ignored=True))
    assert ("stablehlo.while" in lower_for_cuda(gradient, *arrays, np.zeros(2048, "int32"))) == skips


def test_prompts_and_padding_are_skipped_where_they_are_many_and_plain_text_never_is():
    tokens, offsets = np.arange(330), np.arange(0, 331, 33)
    summaries, essays = (Records(tokens, offsets, tokens % 33 > prompt, 32) for prompt in (28, 2))
    short = Samples.from_lists([range(9)] * 8, 32, 10)
    assert all(map(has_few_targets, [summaries, Packed(summaries, 64), short, LengthGroups([essays, short], 32)]))
    assert not any(map(has_few_targets, [essays, Packed(short, 32), TextRows(tokens, 32), TextRows(tokens, 999)]))


@pytest.mark.slow
def test_a_run_on_long_prompts_resumes_bit_for_bit_and_has_the_losses_of_one_that_skips_nothing(
    tmp_path, run_at, monkeypatch
):
    records = [{"prompt": f"{i} " * (i % 9 + 9), "completion": "ab" * (i % 5) + "c"} for i in range(40)]
    records.append({"prompt": "?", "completion": "long " * 100})
    settings = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 8, "n_head": 1, "batch_size": 4, "data_parallel": 1}
    settings |= {"data": records, "val_data": records[:9], "log_interval": 1, "save_interval": 4, "log": None}
    whole = run_at(jsparse.train(out=tmp_path / "whole", **settings))
    last, cut = whole.rows[-1], run_at(shutil.copytree(whole.path, tmp_path / "cut"))
    shutil.rmtree(cut.checkpoint(last["step"]))
    jsparse.train(out=cut.path, resume=True, log=None)
    cut.assert_same_as(whole, last["step"])
    assert jsparse.load(whole.path).evaluate(data_parallel=1).loss == pytest.approx(last["val_loss"], rel=1e-5)

    chosen = []
    monkeypatch.setattr("jsparse.runs.jobs.has_few_targets", lambda rows: bool(chosen.append(has_few_targets(rows))))
    plain = run_at(jsparse.train(out=tmp_path / "plain", **settings))
    assert chosen == [True]
    for name in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(*([row.get(name, 0) for row in run.rows] for run in (whole, plain)), rtol=1e-4)
