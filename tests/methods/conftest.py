"""Trainers of one tiny GPT, and float64 references that share no code with the methods and optimizers."""

import functools
import types

import jax
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.config.training import Optimizer
from jsparse.names import named_leaves, replace_leaves
from tests.training.helpers import force_fused_paths, make_trainer, placed, train, uneven_batches, unsharded

MODEL = GPTConfig(vocab_size=23, block_size=6, n_layer=1, n_head=4, n_kv_head=2, n_embd=16, dropout=0)
PARTS = {
    "blocks.0.attn.c_attn.weight": (16, 8, 8),
    "blocks.0.attn.c_proj.weight": (16,),
    "blocks.0.mlp.c_fc.weight": (64,),
    "blocks.0.mlp.c_proj.weight": (16,),
}
"""The rows of each matrix in the block's weights."""
RATE, DECAY, EPS = 0.02, 0.1, 1e-4
MESH = {"data_parallel": 2, "tensor_parallel": 2, "grad_accum": 2, "remat": True}


source = uneven_batches(MODEL, [6, 2, 3, 5])


@functools.cache
def _loss_and_gradient():
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT(MODEL, dtype="float64", rngs=nnx.Rngs(0))))

    def loss(weights, batch):
        logits = jax.nn.log_softmax(nnx.merge(graph, replace_leaves(state, weights))(batch.inputs))
        return -(logits * jax.nn.one_hot(batch.targets, 23)).sum() / (batch.targets >= 0).sum()

    return jax.jit(jax.value_and_grad(loss))


def loss_and_gradient(weights, step):
    """By dense autodiff of the plain model."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        loss, grads = _loss_and_gradient()({name: np.float64(w) for name, w in weights.items()}, source(step))
        return float(loss), jax.device_get(grads)


def newton_schulz(matrix):
    """As Muon's authors write it, then scaled to a root mean square of 0.3."""
    if not matrix.any():
        return matrix
    x = np.float64(matrix) / np.linalg.norm(np.float64(matrix))
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return 0.3 * x / np.sqrt(np.mean(x**2))


def scaled_newton_schulz(matrix, squares):
    """The same for columns whose inputs have these sums of squares."""
    factors = (squares / squares.mean() + 0.1) ** -0.5
    update = newton_schulz(matrix * factors) * factors
    return 0.3 * update / np.sqrt(np.mean(update**2))


def adam():
    """A function from each gradient of one parameter, and the parameter, to its update."""
    mu = nu = count = 0

    def update(grad, weight):
        nonlocal mu, nu, count
        mu, nu, count = 0.9 * mu + 0.1 * grad, 0.95 * nu + 0.05 * grad**2, count + 1
        direction = mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.95**count)) + EPS)
        return -RATE * (direction + DECAY * weight * (weight.ndim > 1))

    return update


def muon(parts):
    """Like `adam`, for matrices of these numbers of rows that lie one under another."""
    momentum = 0

    def update(grad, weight):
        nonlocal momentum
        momentum = 0.9 * momentum + grad
        direction = np.vstack([newton_schulz(part) for part in np.split(grad + 0.9 * momentum, np.cumsum(parts)[:-1])])
        return -RATE * (direction + DECAY * weight)

    return update


def assert_close(got, want, tolerance, name=""):
    """Relative to the norm of `want`."""
    assert np.shape(got) == np.shape(want), name
    assert np.linalg.norm(np.float64(got) - want) <= tolerance * np.linalg.norm(want), name


@pytest.fixture(scope="session")
def reference():
    functions = source, loss_and_gradient, newton_schulz, scaled_newton_schulz, adam, muon, assert_close
    return types.SimpleNamespace(
        **{f.__name__: f for f in functions}, parts=PARTS, model=MODEL, weights=first_weights()
    )


class Trained:
    """A trainer's steps: `states[i]` is the unsharded state after `i` of them, on the host.

    With `sharded` they run on a 2 x 2 mesh, with accumulation and rematerialisation, through the fused paths. Those
    that were taken are in `fused`.
    """

    def __init__(self, method, optimizer, steps, *, sharded=False, scaled=False, **execution):
        constant = {"warmup_ratio": 0, "lr_min_ratio": 1, "grad_clip": 0}
        optimizer = Optimizer(RATE, DECAY, adam_eps=EPS, optimizer=optimizer, input_scaling=scaled, **constant)
        execution = {"device": "cpu", **(MESH if sharded else {}), **execution}
        rows = max(4, execution.get("data_parallel", 1))
        self.trainer = make_trainer(MODEL, method, optimizer, batch_size=rows, steps=steps, **execution)
        with pytest.MonkeyPatch.context() as patch:
            self.fused = force_fused_paths(patch) if sharded else set()
            self.states, self.records = self.go_on(self.first_state(), steps)

    def first_state(self):
        return self.trainer.init(0, first_weights())

    def go_on(self, state, stop):
        states, records = [unsharded(self.trainer, state)], []
        for step in range(int(state.step), stop):
            state, new = train(self.trainer, source, step + 1, state)
            states.append(unsharded(self.trainer, state))
            records += new
        return states, records

    def placed(self, state):
        return placed(self.trainer, state)

    def assert_same_as(self, single, gradients=PARTS):
        """Compare a run under FSDP with that of one device."""
        held = self.trainer.placed_state.params["blocks.0.mlp.c_fc.weight"]
        assert np.prod(held.sharding.shard_shape(held.shape)) * self.trainer.mesh.size == 64 * 16
        for name in gradients:
            assert_close(self.first_gradient(name), single.first_gradient(name), 1e-4, name)
        for got, want in zip(self.records, single.records, strict=True):
            assert got.loss == pytest.approx(want.loss, rel=2e-4)
            assert got.grad_norm == pytest.approx(want.grad_norm, rel=2e-3)
        for name, weight in single.states[-1].params.items():
            assert_close(self.states[-1].params[name], np.float64(weight), 1e-3, name)

    def first_gradient(self, name):
        """From the first moment after one step."""
        moments = {p: leaf for p, leaf in named_leaves(self.states[1].opt_state).items() if p.endswith(name)}
        (gradient,) = [leaf * (10 if "mu." in path else 1) for path, leaf in moments.items() if "nu." not in path]
        return gradient


@functools.cache
def first_weights():
    """Their sizes differ from row to row, so that q, k and v do."""
    shapes, rng = (
        named_leaves(nnx.state(nnx.eval_shape(lambda: GPT(MODEL, rngs=nnx.Rngs(0))))),
        np.random.default_rng(0),
    )
    return {
        name: np.float32((rng.normal(size=leaf.shape[::-1]) * np.linspace(0.1, 0.5, leaf.shape[0])).T + ("ln" in name))
        for name, leaf in shapes.items()
    }


@pytest.fixture(scope="session")
def trained():
    """`trained(method, optimizer, steps, ...)` gives a `Trained`, which tests share and only read."""
    return functools.cache(Trained)
