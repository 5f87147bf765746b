"""Quantised weights: against the run that holds them in two, NumPy's rounding and float64 autodiff."""

import threading
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Full, LoRA, Window
from jsparse.config.training import Optimizer
from jsparse.data.batches import Batch
from jsparse.io.adapters import merged, pairs_in
from jsparse.layers.formats import FP8Format
from jsparse.layers.lora import LoRASpec
from jsparse.layers.window import ColumnWindow
from jsparse.ops.fp8 import Quantized
from jsparse.ops.linear import linear
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.saver import Saver, checkpoint_bytes
from jsparse.training import memory
from jsparse.training.loop import advance
from jsparse.training.methods.quantized_windows import HostCopies
from jsparse.training.placement import device_bytes
from jsparse.training.quantized import COPY_THREADS
from tests.training.helpers import make_trainer

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
WINDOW, LORA = Window(0.3, reselect_interval=2), LoRA(2)
MODEL = GPTConfig(vocab_size=23, block_size=6, n_layer=1, n_head=4, n_kv_head=2, n_embd=16, dropout=0)
BLIND = optax.stateless_with_tree_map(lambda grad, weight: jnp.round(weight * 64) / 1000 + 0 * jnp.sign(grad))
"""An optimizer that takes the same steps whatever the forward pass rounds."""


def trainer_for(resting_precision, method=WINDOW, optimizer=BLIND, **execution):
    execution |= {"device": "cpu", "resting_precision": resting_precision}
    return make_trainer(MODEL, method, steps=20, custom_optimizer=optimizer, **execution)


class Saved:
    def __init__(self, trainer, folder, source):
        self.trainer, self.source, self.saver = trainer, source, Saver(trainer, Checkpoints(folder))

    def train(self, state, *stops):
        self.records = []
        for stop in stops:
            state = advance(self.trainer, state, self.source, stop, self.records.append)
            state = self.saver.save(stop, state, {}, lambda steps: steps)
        self.saver.wait()
        return state

    def matrices(self, step):
        wanted = {
            f"params.{n}": s for n, s in self.trainer.model_info.shapes.items() if ".c_" in n and n.endswith("weight")
        }
        return {n.removeprefix("params."): a for n, a in self.saver.checkpoints.read(step, wanted).items()}


def as_bytes(arrays):
    return jax.tree.map(lambda array: (array.dtype, np.asarray(array).tobytes()), arrays)


@pytest.fixture(scope="module")
def wide(tmp_path_factory, reference):
    run = Saved(trainer_for("bf16"), tmp_path_factory.mktemp("wide"), reference.source)
    run.first = jax.device_get(jax.tree.map(jnp.copy, (state := run.trainer.init(0)).params))
    run.train(state, 1, 5, 13)
    return run


@pytest.fixture(scope="module")
def narrow():
    return trainer_for("fp8")


@pytest.mark.parametrize("way", ["with a copy", "without", pytest.param("sharded", marks=pytest.mark.slow)])
def test_checkpoints_hold_the_bits_of_a_run_in_two_bytes_and_the_device_their_rounding(wide, narrow, tmp_path, way):
    trainer = (
        trainer_for("fp8", optimizer=None, data_parallel=2, tensor_parallel=2, remat=True)
        if way == "sharded"
        else narrow
    )
    trainer.method.optimizer = narrow.method.optimizer  # It is elementwise, so a shard's piece will do.
    run = Saved(trainer, tmp_path, wide.source)
    run.saver.copy_fits = trainer.quantized.overlaps = way != "without"
    state = run.train(trainer.init(0), 1, 5, 13)  # The windows go round more than once, and their last places overlap.
    for step in (1, 5, 13):
        assert as_bytes(run.matrices(step)) == as_bytes(wide.matrices(step))
    for name, matrix in run.matrices(13).items():
        assert 0.5 < np.mean(run.matrices(1)[name] == wide.first[name]) < 0.8
        held, scale = trainer.placement.unshard(name, np.asarray(state.params[name])), state.params[f"{name}_scale"]
        assert as_bytes(held) == as_bytes((np.float64(matrix) / float(scale)).astype(E4M3))
    assert checkpoint_bytes(trainer) == checkpoint_bytes(wide.trainer) + 4 * len(trainer.model_info.scales)


@pytest.mark.parametrize(("name", "value"), [("has_room", lambda *_: False), ("_MOST_BESIDE_STEPS", 100)])
def test_without_room_or_with_large_windows_a_move_fetches_them_before_the_next_step(narrow, monkeypatch, name, value):
    left = []

    def program(state):
        left.append(dict(state.method_state.exchange))
        return state._replace(method_state=state.method_state._replace(exchange=left[0]))

    monkeypatch.setattr(f"jsparse.training.methods.quantized_windows.{name}", value)
    monkeypatch.setattr(narrow.quantized, "overlaps", None)
    monkeypatch.setattr(HostCopies, "move", lambda *_: None)
    narrow.quantized.move(narrow.init(0), program)
    assert left == [{}]


def test_with_room_a_move_queues_no_copies_before_the_next_steps_metrics(narrow, monkeypatch):
    queued, fetches = [], []
    monkeypatch.setattr(jax, "copy_to_host_async", queued.append)
    monkeypatch.setattr(narrow.quantized, "overlaps", True)
    monkeypatch.setattr(HostCopies, "move", lambda _, fetch: fetches.append(fetch))
    narrow.quantized.move(narrow.init(0), lambda state: state)
    assert fetches[0]().keys() == narrow.quantized.windows.keys()
    assert not queued


def test_a_run_may_change_between_one_byte_and_two_when_it_resumes(wide, narrow, tmp_path):
    run = Saved(narrow, tmp_path, wide.source)
    run.train(Saver(narrow, wide.saver.checkpoints).restore(1, {})[0], 5)
    back = Saved(wide.trainer, tmp_path, wide.source)
    back.train(back.saver.restore(5, {})[0], 13)
    assert as_bytes(back.matrices(13)) == as_bytes(wide.matrices(13))


@pytest.mark.parametrize(
    ("method", "precision", "tolerance"),
    [
        (WINDOW, "bf16", 1e-4),
        pytest.param(LORA, "bf16", 1e-4, marks=pytest.mark.slow),
        pytest.param(WINDOW, "fp8", 0.3, marks=pytest.mark.slow),
    ],
)
def test_the_gradient_is_that_of_the_rounded_weights_and_resuming_is_exact(
    reference, tmp_path, method, precision, tolerance
):
    run = Saved(trainer := trainer_for("fp8", method, None, precision=precision), tmp_path, reference.source)
    state = run.train(trainer.init(0), 3)
    held, names = jax.tree.map(np.float64, state.params), list(reference.parts)
    weights = held | {name: held[name] * held[f"{name}_scale"] for name in names}
    for name in names if method is LORA else ():
        weights[name] = merged(
            weights[name], pairs_in(weights, name, LoRASpec(1).adapted_rows(name, reference.parts[name]))
        )
    loss, grads = reference.loss_and_gradient(weights, 3)
    found = jax.jit(trainer.method.gradient, static_argnums=2)(state._replace(host_copies=None), run.source(3), None)
    assert found.loss == pytest.approx(loss, rel=tolerance / 10)
    name = "blocks.0.mlp.c_fc.weight"
    if method is LORA:
        want, name = grads[name] @ held["blocks.0.mlp.c_fc.lora_a"].T, "blocks.0.mlp.c_fc.lora_b"
    else:
        want = grads[name][:, int(found.extra[0][name]) :][:, :5]
    reference.assert_close(found.grads[name], want, tolerance)

    unbroken = run.train(state, 12)._replace(host_copies=None)
    again = Saved(trainer, tmp_path / "again", run.source)
    resumed = again.train(run.saver.restore(3, {})[0], 12)._replace(host_copies=None)
    assert as_bytes((resumed, again.matrices(12))) == as_bytes((unbroken, run.matrices(12)))


@pytest.mark.parametrize("seed", range(20))
def test_host_copies_follow_a_plain_matrix_and_stand_still_while_a_checkpoint_reads_them(seed):
    rng = np.random.default_rng(seed)
    span, groups, turn = rng.integers(1, 12), rng.integers(1, 3), rng.integers(100)
    window = ColumnWindow(span, rng.integers(1, span + 1))
    truth = rng.normal(size=(3, groups * span)).astype(BF16)
    host_copies, lent = HostCopies({"w": truth.copy()}, {"w": window}, np.array([turn])), None

    def columns(turn):
        start = min(turn % window.turns * window.width, span - window.width)
        return np.isin(np.arange(groups * span) % span, start + np.arange(window.width))

    for turn in range(turn, turn + 25):  # noqa: B020
        before, here = truth.copy(), columns(turn)
        truth[:, here] = learnt = rng.normal(size=(3, here.sum())).astype(BF16)
        fresh = ~here[columns(turn + 1)]
        assert (host_copies.entering()["w"][:, fresh] == before[:, columns(turn + 1)][:, fresh]).all()
        if lent is not None and rng.random() < 0.25:
            assert (lent[0] == lent[1]).all()
            lent = host_copies.reader.set_result(None)
        if lent is None and rng.random() < 0.3:
            lent, host_copies.reader = (host_copies.settled()({"w": np.float32(learnt)})["w"], truth.copy()), Future()
        host_copies.move(lambda learnt=learnt: {"w": learnt})


@pytest.mark.parametrize("size", [0, 1e-2, 1, 300])
def test_a_scale_leaves_room_to_grow_and_what_outgrows_it_stays_finite(size):
    weight = (size * np.random.default_rng(0).normal(size=(32, 48))).astype(BF16)
    scale = FP8Format().choose_scale(weight)

    def through(values):
        return np.float64(FP8Format().encode(values, scale)) * float(scale)

    for values in (weight, 7 * weight, np.float32([-14, 14])):
        assert np.linalg.norm(through(values) - values) <= 0.035 * np.linalg.norm(np.float64(values))
    assert np.isfinite(through(np.float32([1e30, -1e30]))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_card_holds_one_widened_weight_at_a_time(fp8):
    x, values = jnp.ones((16, 4096), BF16), jnp.ones((4096, 4096), E4M3)

    def loss(x, weights):
        for weight in weights:
            x = linear(x, Quantized(weight, jnp.float32(2**-12)), None, fp8=fp8)
        return x.astype(jnp.float32).sum()

    compiled = jax.jit(jax.grad(loss)).lower(x, [values] * 16).compile()
    np.testing.assert_allclose(np.float32(compiled(x, [values] * 16)), 1)
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * values.size


def test_the_plan_counts_one_byte_on_the_device_and_two_on_the_host(wide, narrow, monkeypatch):
    matrices = sum(narrow.model_info.shapes[name].size for name in narrow.model_info.scales)
    windows = sum(master.size for master in narrow.abstract_state.method_state.master.values())
    ours, theirs = memory.plan_memory(narrow), memory.plan_memory(wide.trainer)
    assert (theirs.weights - ours.weights, ours.optimizer - theirs.optimizer) == (matrices - 4 * 4, 0)
    assert "on the host" in memory.check_memory(narrow)
    monkeypatch.setattr(memory, "capacity", lambda _: None)
    assert memory.host_plan(narrow).originals == 2 * matrices + 4 * windows
    monkeypatch.setattr("jsparse.training.host_memory.host_capacity", lambda: 2 * matrices)
    with pytest.raises(ValueError, match=r"on the host .*, which has .*`resting_precision` bf16"):
        memory.check_memory(narrow)


def test_auto_follows_the_matmuls_where_it_can_and_fp8_is_refused_where_it_cannot():
    assert trainer_for("auto", precision="fp8").quantized.names
    assert not trainer_for("auto").quantized.names
    assert not trainer_for("auto", Full(), precision="fp8").quantized.names
    with pytest.raises(ValueError, match="`resting_precision` fp8 needs `method` window or `lora`"):
        trainer_for("fp8", Full())


@pytest.mark.parametrize("quantized", ["bf16", "fp8"])
def test_a_move_takes_over_the_memory_of_the_momentum_that_it_resets(quantized):
    trainer = trainer_for(quantized, optimizer=None)
    sizes = trainer.lower("move").compile().memory_analysis()
    moving = trainer.quantized.moving(trainer.placed_state)
    assert sizes.alias_size_in_bytes >= device_bytes(moving)


def test_a_run_resumes_on_a_device_that_keeps_muons_momentum_in_another_type(tmp_path):
    muon, like = Optimizer(optimizer="muon"), np.random.default_rng(0).integers(23, size=(2, 4, 6), dtype=np.int32)
    wide, narrow = (
        make_trainer(MODEL, WINDOW, muon, steps=9, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    saved = Saved(wide, tmp_path, lambda step, rows: Batch(*like)).train(wide.init(0), 1)
    restored, _ = Saver(narrow, Checkpoints(tmp_path)).restore(1, {})
    before, after = ([x for x in jax.tree.leaves(s.opt_state.windows) if x.ndim == 2] for s in (saved, restored))
    assert {x.dtype for x in before} == {np.dtype("float32")}
    assert np.asarray(before[0]).any()
    assert as_bytes(after) == as_bytes([x.astype(BF16) for x in before])


@pytest.mark.parametrize("copy_fits", [True, False])
@pytest.mark.slow
def test_moves_and_saves_copy_in_the_same_threads_whose_arenas_would_else_each_keep_memory(
    narrow, tmp_path, monkeypatch, copy_fits
):
    started, start, like = [], threading.Thread.start, np.zeros((2, 4, 6), np.int32)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread)))
    run = Saved(narrow, tmp_path, lambda step, rows: Batch(*like))
    run.saver.copy_fits = copy_fits
    run.train(narrow.init(0), *range(2, 21, 2))
    counts = [sum(name.startswith(f"jsparse-{job}") for name in started) for job in ("copy", "transfer")]
    assert 0 < max(counts) <= COPY_THREADS
