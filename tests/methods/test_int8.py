"""int8: against float64 NumPy with SciPy's Hadamard matrix, and against the run that holds its weights in two bytes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from jsparse.config.methods import Full, LoRA, Window
from jsparse.config.training import Execution
from jsparse.layers.formats import Int8Format
from jsparse.layers.window import ColumnWindow
from jsparse.store.saver import Saver
from jsparse.training.methods.quantized_windows import HostCopies
from tests.methods.test_quantized import BF16, BLIND, MODEL, Saved, as_bytes
from tests.training.helpers import drawn_state, make_trainer, uneven_batches

# Its matrices have three or more groups of 16 or 8 columns, and no window lies on them.
WIDER = dataclasses.replace(MODEL, n_embd=48, intermediate_size=80)
# Every token takes both experts, so that rounding changes no routing.
EXPERTS = dataclasses.replace(WIDER, use_swiglu=True, swiglu_intermediate_size=48, intermediate_size=None, n_experts=2)
WINDOW, SOURCE = Window(0.3, reselect_interval=2), uneven_batches(WIDER, [6, 5, 6, 3])


def trainer_for(precision, method=WINDOW, optimizer=BLIND, model=WIDER, **execution):
    execution |= {"precision": precision, "resting_precision": "bf16" if precision == "bf16" else "auto"}
    return make_trainer(model, method, steps=20, custom_optimizer=optimizer, device="cpu", **execution)


def rotated(matrix, group):
    return (np.float64(matrix).reshape(-1, group) @ scipy.linalg.hadamard(group)).reshape(matrix.shape)


def error(found, wanted):
    return np.linalg.norm(np.float64(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("int8_matmul", [True, False])
def test_outliers_and_uneven_rows_cost_the_matmul_and_its_dx_little(int8_matmul):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(2, 9, 256)), rng.normal(size=(2, 9, 40))
    weight = rng.normal(size=(40, 256)) * rng.uniform(0.3, 3, (40, 1))
    x[..., 5], weight[:, 5], x[0, 0], g[0, 0] = 100, 0, 0, 0

    def errors(group):
        form = Int8Format(group=group, int8_matmul=int8_matmul)
        scale = form.choose_scale(jnp.asarray(weight))
        operand = form.operand(form.encode(weight, scale), scale)
        y, pull_back = jax.vjp(lambda x: form.matmul(x, operand, jnp.ones(40)), jnp.float32(x))
        (dx,) = pull_back(jnp.float32(g))
        np.testing.assert_allclose(form.input_gradient(jnp.float32(g), operand), dx, atol=1e-4)
        held = rotated(np.float64(operand.values) * np.float64(scale)[:, None], group) / group
        assert error(held, weight) < 0.012
        return error(y, x @ held.T + 1), error(dx, g @ held)

    assert max(jax.tree.leaves(errors(64))) < (0.04 if int8_matmul else 1e-5)
    assert not int8_matmul or errors(1)[0] > 0.15


def test_what_is_not_finite_shows_in_its_token_and_a_weight_that_outgrows_its_scale_is_clipped():
    form, weight = Int8Format(group=8), jnp.eye(8).at[7].set(0)
    scale = form.choose_scale(weight)
    assert (np.abs(form.encode(1e6 * weight, scale)[:7]) == 127).all()
    x = jnp.ones((3, 8)).at[0, 0].set(jnp.inf).at[1, 0].set(jnp.nan)
    y = form.matmul(x, form.operand(form.encode(weight, scale), scale), None)
    assert np.isfinite(y).tolist() == [[False] * 8, [False] * 8, [True] * 8]


@pytest.mark.parametrize("seed", range(12))
def test_a_frame_is_whole_groups_around_its_window_on_the_device_and_on_the_host(seed):
    rng = np.random.default_rng(seed)
    group, turn = int(rng.choice([2, 4, 8])), rng.integers(100)
    span = group * int(rng.integers(1, 6))
    window, matrix = ColumnWindow(span, int(rng.integers(1, span + 1)), group), rng.normal(size=(3, 2 * span))
    start, matrix = np.int32(min(turn % window.turns * window.width, span - window.width)), matrix.astype(BF16)
    first, width = window.frame_start(start), window.frame.width
    assert first % group == width % group == 0
    assert first <= start <= start + window.width <= first + width <= span
    host_copies = HostCopies({"w": matrix}, {"w": window}, np.array([turn]))
    apart = host_copies.present_windows()["w"], host_copies.margins().get("w")
    frame = matrix.reshape(3, 2, span)[..., first : first + width].reshape(3, -1)
    assert as_bytes(jax.jit(window.framed)(*apart, start)) == as_bytes(frame)
    assert as_bytes(jax.jit(window.unframed)(frame, start)) == as_bytes(apart)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    run = Saved(trainer_for("bf16"), tmp_path_factory.mktemp("wide"), SOURCE)
    run.train(run.trainer.init(0), 1, 5, 13)
    return run


@pytest.fixture(scope="module")
def narrow():
    return trainer_for("int8")


def assert_resumes_exactly(run, state, step, stop, folder):
    unbroken = run.train(state, stop)._replace(host_copies=None)
    again = Saved(run.trainer, folder, SOURCE)
    resumed = again.train(run.saver.restore(step, {})[0], stop)._replace(host_copies=None)
    assert as_bytes(resumed) == as_bytes(unbroken)


@pytest.mark.parametrize(
    "mesh",
    [{}, pytest.param({"data_parallel": 2, "tensor_parallel": 2, "shard_weights": True}, marks=pytest.mark.slow)],
    ids=["one device", "sharded"],
)
def test_checkpoints_hold_the_bits_of_a_run_in_two_bytes_and_the_device_their_rounding(wide, narrow, tmp_path, mesh):
    trainer = trainer_for("int8", optimizer=None, **mesh) if mesh else narrow
    trainer.method.optimizer = narrow.method.optimizer  # It is elementwise, so a shard's piece will do.
    assert all(window.has_margins for window in trainer.method.windows.values())
    run = Saved(trainer, tmp_path, SOURCE)
    state = run.train(trainer.init(0), 1, 5, 13)  # The windows go round more than once, and their last places overlap.
    assert as_bytes(run.matrices(13)) == as_bytes(wide.matrices(13))
    for name, matrix in run.matrices(13).items():
        held, scale = (trainer.placement.unshard(n, np.asarray(state.params[n])) for n in (name, f"{name}_scales"))
        wanted = rotated(matrix, trainer.model_info.formats[name].group) / scale[:, None]
        assert held.dtype == np.int8
        assert np.abs(held - wanted.clip(-127, 127)).max() < 0.8
    assert_resumes_exactly(run, state, 5, 15, tmp_path / "again")


def test_a_run_may_change_to_int8_and_away_from_it_when_it_resumes(wide, narrow, tmp_path):
    state, checkpoints, step = None, wide.saver.checkpoints, 1
    in_fp8 = make_trainer(WIDER, WINDOW, steps=20, custom_optimizer=BLIND, device="cpu", resting_precision="fp8")
    for trainer, stop in ((narrow, 3), (in_fp8, 6), (narrow, 9), (wide.trainer, 13)):
        state, run = Saver(trainer, checkpoints).restore(step, {})[0], Saved(trainer, tmp_path, SOURCE)
        run.train(state, stop)
        checkpoints, step = run.saver.checkpoints, stop
    assert as_bytes(run.matrices(13)) == as_bytes(wide.matrices(13))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (WINDOW, {}),
        pytest.param(WINDOW, {"model": EXPERTS}, marks=pytest.mark.slow),
        (LoRA(2, lora_targets=("q_proj", "down_proj")), {}),
        pytest.param(
            LoRA(2), {"data_parallel": 2, "tensor_parallel": 2, "shard_weights": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_losses_and_gradients_are_near_those_without_rounding(tmp_path, method, options):
    exact, rounded = (
        Saved(trainer_for(precision, method, None, **execution), tmp_path / precision, SOURCE)
        for precision, execution in (("bf16", {"model": options.get("model", WIDER)}), ("int8", options))
    )
    moments = []
    for run in (exact, rounded):
        state = run.train(drawn_state(run.trainer, options.get("model", WIDER)), 1)
        stored = run.trainer.placement.to_unsharded(state._replace(host_copies=None)).opt_state
        moments.append([np.float64(x) for x in jax.tree.leaves(stored) if x.ndim == 2 and np.any(x)])
    assert rounded.records[0].loss == pytest.approx(exact.records[0].loss, rel=1e-3)
    assert 0 < max(map(error, *moments)) < 0.06  # After one step, Adam's moments are the gradient and its square.
    assert_resumes_exactly(rounded, state, 1, 4, tmp_path / "again")


@pytest.mark.slow
def test_stacked_blocks_hold_the_same_weights_and_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    model, found = dataclasses.replace(WIDER, n_layer=2), []
    for stacked in (False, True):
        trainer = trainer_for("int8", optimizer=None, model=model, quick_start=stacked)
        assert bool(trainer.layers.stacks.blocks) == stacked
        trainer.method.optimizer = trainer_for("bf16").method.optimizer
        run = Saved(trainer, tmp_path / str(stacked), SOURCE)
        state = run.train(drawn_state(trainer, model), 5)
        held = trainer.layers.stacks.unstacked(state.params)
        found.append({name: np.array(held[name]) for name in trainer.quantized.scales})
    assert as_bytes(found[0]) == as_bytes(found[1])
    assert_resumes_exactly(run, state, 5, 9, tmp_path / "again")


def test_int8_is_refused_where_the_weights_cannot_rest_in_it():
    with pytest.raises(ValueError, match="`precision` int8 needs `method` window or `lora`"):
        trainer_for("int8", Full())
    with pytest.raises(ValueError, match="holds the weights in int8 too"):
        Execution(precision="int8", resting_precision="fp8")
