"""Someone's own NNX model, loss and batches in `jsparse.train` and `jsparse.tune`."""

import gc
import itertools
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jsparse

INPUTS = np.random.default_rng(0).normal(size=(4, 6, 8))
BATCHES = [{"x": x, "y": np.tanh(x[:, :4] + x[:, 4:])} for x in INPUTS]
QUIET = {"log": None, "log_interval": 1}
CHUNKS = {"active_fraction": 0.5, "chunk_size": 2, "warmup_steps": 0, "anneal_steps": 0}


class Net(nnx.Module):
    def __init__(self, dropout=0.0, width=12, seed=0):
        rngs = nnx.Rngs(seed)
        self.up, self.down = nnx.Linear(8, width, use_bias=False, rngs=rngs), nnx.Linear(width, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(width, momentum=0.8, rngs=rngs), nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.norm(self.up(x)))))


def sparse_net(**options):
    return jsparse.sparsify(Net(**options))


def loss(model, batch):
    return jnp.mean(jnp.square(model(batch["x"]) - batch["y"]))


def arrays(model):
    """Weights and batch statistics by name, with a matrix as `nnx.Linear` holds it."""
    state = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    leaves = {".".join(path): np.array(variable[...]) for path, variable in state}
    return {name.replace("weight", "kernel"): a.T if name.endswith("weight") else a for name, a in leaves.items()}


def held_out_loss(model):
    copy = nnx.clone(model)
    copy.eval()
    return np.mean([nnx.jit(loss)(copy, batch) for batch in BATCHES])


@nnx.jit
def gradient(model, batch):
    return nnx.value_and_grad(loss)(model, batch)


def by_hand(optimizer, steps, factors=lambda step: {}):
    """A plain loop over Flax's own layers. `factors(step)` multiply some of the gradients, by name."""
    model, losses = Net(), []
    state, update = optimizer.init(nnx.state(model, nnx.Param)), jax.jit(optimizer.update)
    for step in range(steps):
        value, grads = gradient(model, BATCHES[step % len(BATCHES)])
        for (layer, name), factor in factors(step).items():
            grads[layer][name][...] *= factor
        params = nnx.state(model, nnx.Param)
        updates, state = update(grads, state, params)
        nnx.update(model, optax.apply_updates(params, updates))
        losses.append(value)
    return model, losses


def assert_follows(run, model, expected, losses):
    np.testing.assert_allclose([row["loss"] for row in run.metrics], losses, rtol=1e-4)
    assert arrays(model).keys() == arrays(expected).keys()
    for name, array in arrays(expected).items():
        np.testing.assert_allclose(arrays(model)[name], array, atol=2e-5, err_msg=name)


def test_a_dense_run_follows_a_plain_loop_with_clipping_and_batch_statistics(tmp_path):
    model, optimizer = Net(), optax.adamw(0.02)
    run = jsparse.train(
        model=model, loss=loss, data=BATCHES, out=tmp_path, epochs=1.5, optimizer=optimizer, grad_clip=0.5, **QUIET
    )
    assert_follows(run, model, *by_hand(optax.chain(optax.clip_by_global_norm(0.5), optimizer), 6))
    assert [(row["step"], row["epoch"]) for row in run.metrics if "epoch" in row] == [(4, 1)]
    assert {row["lr"] for row in run.metrics} == {None}
    assert run.best_step is None


def test_a_policy_picks_the_rows_that_an_optimizer_trains_at_the_scheduled_learning_rate(tmp_path):
    model, turns = sparse_net(), np.array([1.0, 0, 0, 1, 1, 0, 0, 1])
    run = jsparse.train(
        model=model,
        loss=loss,
        data=itertools.cycle(BATCHES),
        out=tmp_path,
        steps=6,
        optimizer=lambda rate: optax.sgd(rate, momentum=0.9),
        policy=jsparse.Policy(lambda evidence: jnp.asarray(turns)),
        learning_rate=0.2,
        warmup_ratio=0,
        grad_clip=0,
        **CHUNKS | QUIET,
    )
    layout, masks = jsparse.chunk_layout(model, 2), {}
    for layer, start, stop in zip(layout.layers, layout.offsets, layout.offsets[1:], strict=False):
        masks[layer.weight.removesuffix(".weight"), "kernel"] = np.repeat(turns[start:stop], 2)
    masks["down", "bias"] = masks["down", "kernel"]
    rates = jnp.array([row["lr"] for row in run.metrics])
    assert rates[0] == pytest.approx(0.2) and rates[-1] < 0.05
    optimizer = optax.sgd(lambda count: rates[count], momentum=0.9)
    assert_follows(run, model, *by_hand(optimizer, 6, lambda step: masks))
    frozen = masks["up", "kernel"] == 0
    np.testing.assert_array_equal(arrays(model)["up.kernel"][:, frozen], arrays(Net())["up.kernel"][:, frozen])


def test_a_window_trains_a_quarter_of_the_inputs_and_then_the_next(tmp_path):
    model, optimizer, batch_of = sparse_net(), optax.sgd(0.3), lambda step: BATCHES[step % 4]
    settings = {"steps": 6, "reselect_interval": 3, "optimizer": optimizer, "grad_clip": 0}
    run = jsparse.tune(model, loss=loss, data=batch_of, out=tmp_path, **settings | QUIET)
    first = {}
    for layer in ("up", "down"):
        changed = (arrays(model)[f"{layer}.kernel"] != arrays(Net())[f"{layer}.kernel"]).any(axis=1)
        assert changed.mean() == 0.5
        first[layer] = changed & ~np.roll(changed, len(changed) // 4)

    def factors(step):
        rise = (step % 3 + 1) / 5  # A window takes its whole rate from its fifth step on.
        return {(n, "kernel"): rise * np.roll(on, step // 3 * len(on) // 4)[:, None] for n, on in first.items()}

    assert_follows(run, model, *by_hand(optimizer, 6, factors))


@pytest.mark.slow
def test_replicas_and_micro_batches_train_a_model_without_batch_statistics_as_one_device_does(tmp_path):
    def trained(name, **more):
        model = jsparse.sparsify(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
        jsparse.tune(model, loss=loss, data=BATCHES, out=tmp_path / name, device="cpu", **more | QUIET)
        return model.weight[...]

    np.testing.assert_allclose(trained("cut", data_parallel=2, grad_accum=3), trained("whole"), atol=1e-6)


def test_lora_leaves_its_adapters_merged_in_the_model(tmp_path):
    model = sparse_net()
    settings = {"steps": 8, "lora": 1, "learning_rate": 0.05}
    run = jsparse.tune(model, loss=loss, data=BATCHES, val_data=BATCHES, out=tmp_path, **settings | QUIET)
    assert run.metrics[-1]["val_loss"] == pytest.approx(held_out_loss(model), rel=1e-4)
    assert np.linalg.matrix_rank(arrays(model)["up.kernel"] - arrays(Net())["up.kernel"], tol=1e-5) == 1


def test_dropout_draws_anew_at_each_step_and_is_off_for_validation(tmp_path):
    model, ones = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), [np.ones((2, 500))]
    model.calls = nnx.Variable(0)

    def squares(model, x):
        model.calls[...] += 1
        return jnp.square(model(x)).mean()

    run = jsparse.train(model=model, loss=squares, data=ones, val_data=ones, out=tmp_path, steps=4, **QUIET)
    losses = [row["loss"] for row in run.metrics]
    assert len(set(losses)) == 4
    assert losses == pytest.approx([2] * 4, abs=0.3)
    assert run.metrics[-1]["val_loss"] == 1
    assert (model.calls[...], model.deterministic) == (4, False)


def windowed(model, out, **more):
    settings = {"data": BATCHES, "val_data": BATCHES, "steps": 12, "reselect_interval": 4, "eval_interval": 3}
    return jsparse.tune(model, loss=loss, out=out, **settings | QUIET | more)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A model with dropout after a run with Muon on the window, and that run."""
    model = sparse_net(dropout=0.3)
    return model, windowed(model, tmp_path_factory.mktemp("unbroken"))


def test_the_model_ends_with_the_weights_of_its_lowest_validation_loss(unbroken):
    model, run = unbroken
    first, *later = (row["val_loss"] for row in run.metrics if "val_loss" in row)
    assert min(later) < later[-1]
    assert [first, min(later)] == pytest.approx(
        [held_out_loss(sparse_net(dropout=0.3)), held_out_loss(model)], rel=1e-4
    )


@pytest.mark.slow
def test_a_callbacks_error_saves_the_run_which_then_resumes_exactly(unbroken, tmp_path, run_at):
    heard, model = [], sparse_net(dropout=0.3)

    def stop_early(row):
        heard.append(row["step"])
        if row["step"] == 6:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        windowed(model, tmp_path, callback=stop_early)
    assert heard == list(range(7))
    assert run_at(tmp_path).checkpoints == ["3", "6"]
    assert held_out_loss(model) == pytest.approx(unbroken[1].metrics[6]["val_loss"], rel=1e-4)

    other = sparse_net(dropout=0.3, seed=1)
    windowed(other, tmp_path, resume=True)
    run_at(tmp_path).assert_same_as(run_at(unbroken[1].path), 12)
    np.testing.assert_equal(arrays(other), arrays(unbroken[0]))


def test_resuming_a_finished_run_puts_its_weights_into_a_new_model(unbroken, tmp_path):
    model = sparse_net(seed=1)
    run = windowed(model, shutil.copytree(unbroken[1], tmp_path / "run"), resume=True)
    assert run.metrics == unbroken[1].metrics
    np.testing.assert_equal(arrays(model), arrays(unbroken[0]))


@pytest.mark.slow
def test_ctrl_c_saves_a_chunk_sparse_run_that_resumes_exactly_with_its_objects(tmp_path, run_at):
    def train(name, **more):
        optimizer = optax.noisy_sgd(0.1, key=0)  # Its state holds a random key.
        policy = jsparse.Policy(lambda evidence: -evidence.scores)
        settings = {"steps": 12, "optimizer": optimizer, "policy": policy, "data": itertools.cycle(BATCHES[:3])}
        return jsparse.train(model=sparse_net(), loss=loss, out=tmp_path / name, **settings | CHUNKS | QUIET | more)

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt, match="saved after step 2"):
        train("stopped", callback=lambda row: row["step"] == 1 and signal.raise_signal(signal.SIGINT))
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    with pytest.raises(ValueError, match="its `optimizer` was an object of your own; give it again"):
        train("stopped", resume=True, optimizer="adam")
    run_at(train("stopped", resume=True)).assert_same_as(run_at(train("unbroken")), 12)


def refuse(row):
    raise ValueError("enough")


@pytest.mark.parametrize(("more", "message"), [({}, "`data` ends before step 5"), ({"callback": refuse}, "enough")])
def test_an_error_that_is_kept_holds_no_state_on_the_device(tmp_path, more, message):
    def held():
        return sum(array.size for array in jax.live_arrays() if array.ndim)

    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    gc.collect()
    before = held()
    with pytest.raises(ValueError, match=message) as kept:
        jsparse.train(model=model, loss=loss, data=iter(BATCHES), out=tmp_path, steps=6, **more | QUIET)
    assert held() <= before
    if more:  # A debugger still finds the variables of the caller's own code.
        assert kept.traceback[-1].locals["row"]["step"] == 1


def test_a_model_that_is_one_layer_trains_in_chunks_and_keeps_its_type_and_device(tmp_path, plots):
    model, device = jsparse.ChunkLinear(8, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), jax.devices("cpu")[1]
    nnx.update(model, jax.device_put(nnx.state(model), device))
    before = np.array(model.weight[...])
    jsparse.train(model=model, loss=loss, data=BATCHES, out=tmp_path, steps=1, learning_rate=0.1, **CHUNKS | QUIET)
    assert (model.weight.dtype, model.weight[...].devices()) == (jnp.bfloat16, {device})
    assert (model.weight[...] != before).any(axis=1).sum() == 2
    assert (tmp_path / "chunks.png").is_file()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: sparse_net(width=8)}, "with this `model`, as its arrays have other names or shapes"),
        ({"data": BATCHES[:3]}, "on 3 batches .* give the same `data`"),
    ],
)
def test_a_run_does_not_resume_with_another_model_or_other_batches(unbroken, changes, message):
    settings = {"model": sparse_net} | changes
    with pytest.raises(ValueError, match=message):
        windowed(settings.pop("model")(), unbroken[1], resume=True, **settings)


def test_load_says_how_to_get_the_weights_of_ones_own_model(unbroken):
    with pytest.raises(ValueError, match=r"a model of your own class; .* with `resume`"):
        jsparse.load(unbroken[1])


def with_key():
    model = sparse_net()
    model.key = jax.random.key(0)
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": Net}, "Net has no ChunkLinear layer; call jsparse.sparsify"),
        ({"model": lambda: nnx.eval_shape(sparse_net)}, "`model` is abstract"),
        ({"model": with_key}, "`model` holds a bare random key as key"),
        ({"model": lambda: None}, "`loss` needs a model"),
        ({"model": dict}, "`model` must be an NNX module, with `loss`, not dict"),
        ({"loss": None}, "`model` needs `loss`"),
        ({"loss": lambda model, batch: model(batch["x"])}, r"`loss` must give one number, .* not shape \[6, 4\]"),
        ({"data": "books/"}, "`data` cannot be a str"),
        ({"data": lambda step: BATCHES[0]}, "`data` has no length, so it has no epochs; give `steps`"),
        ({"data": [{"x": np.ones((6, 8)), "y": np.ones(4)}]}, "must have its rows as their first axis"),
        ({"val_data": iter(BATCHES)}, "`val_data` is read at every evaluation"),
        ({"batch_size": 6}, "`batch_size` has no effect with your own model"),
        ({"tensor_parallel": 2, "device": "cpu"}, "`tensor_parallel` cuts only jsparse's GPT"),
        ({"optimizer": lambda rate: rate}, "`optimizer` must be or give an optax optimizer"),
    ],
)
def test_what_cannot_train_is_refused_by_its_arguments_name(tmp_path, changes, message):
    settings = {"model": sparse_net, "loss": loss, "data": BATCHES} | changes
    with pytest.raises(ValueError, match=message):
        jsparse.tune(settings.pop("model")(), out=tmp_path, **settings | QUIET)
