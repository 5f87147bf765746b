"""`jsparse tune` on the tiny pretrained samples: what it says and stores, resuming, and exports."""

import shutil

import numpy as np
import pytest

import jsparse
from jsparse.config.settings import updated
from jsparse.runs.device_fit import make_trainer
from jsparse.runs.plan import plan as plan_run
from jsparse.runs.settings import resolve
from jsparse.store.folder import read_record
from jsparse.store.sources import open_source
from jsparse.tasks.language import LanguageTask
from jsparse.training.memory import MARGIN, plan_memory
from jsparse.training.trainer import Trainer

SHORT = {"block_size": 16, "batch_size": 4, "steps": 12, "log_interval": 1, "save_interval": 5}
SIXTH = 0.16667


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def weights(source):
    return dict(open_source(source).own_weights())


def bits(tensors):
    return {name: (tensor.dtype, tensor.tobytes()) for name, tensor in tensors.items()}


LEANEST = {"resting_precision": "fp8", "grad_accum": 4, "remat": True}


@pytest.fixture(scope="module")
def window(start, bases, text, tmp_path_factory, run_at):
    """A run on a device that has just room for a window of a sixth."""
    out, settings = tmp_path_factory.mktemp("window") / "run", SHORT | {"reselect_interval": 2, "learning_rate": 0.2}
    config = resolve(settings | {"out": out, "init_from": bases / "gpt2"}, "tune").config
    config = updated(config, {"active_fraction": SIXTH, "data_parallel": 1, "device": "cpu"})
    parts = LanguageTask(config.model), config.method, config.optimizer, config.execution
    plan = plan_memory(Trainer(*parts, batch_size=4, steps=12))
    settings |= {"device_memory": (plan.total + (MARGIN - 1) * plan.activations + 1) / 2**30, "grad_accum": 1}
    settings |= {"resting_precision": "bf16"}
    command = start("tune", bases / "gpt2", "--data", text, "--out", out, "--no_remat", *flags(settings))
    return run_at(out, command.ends_with(0).out)


@pytest.fixture(scope="module")
def lora(start, bases, text, tmp_path_factory, run_at):
    out, settings = tmp_path_factory.mktemp("lora") / "run", SHORT | {"lora": 2, "learning_rate": 0.01}
    return run_at(out, start("tune", bases / "llama3", "--data", text, "--out", out, *flags(settings)).ends_with(0).out)


@pytest.fixture(params=["window", "lora"])
def tuned(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stopped(window, tmp_path, run_at):
    """A copy of the window's run that ends with step 5, in the middle of a hold."""
    run = run_at(shutil.copytree(window.path, tmp_path / "run"))
    for step in (10, 12):
        shutil.rmtree(run.checkpoint(step))
    return run


def test_it_prints_the_held_out_loss_before_the_first_step_and_a_lower_one_at_the_end(tuned):
    losses = {row["step"]: row["val_loss"] for row in tuned.rows if "val_loss" in row}
    assert list(losses) == [0, 3, 6, 9, 12]
    assert losses[12] < losses[0] - 0.05
    assert all(f"step {step}  validation loss {loss:.4f}" in tuned.printed for step, loss in losses.items())
    assert "note:" not in tuned.printed


def test_it_shows_a_record_before_it_starts(window):
    shown = window.printed.partition("Compiling")[0]
    assert "The first record: 17 tokens, 16 of them trained\n  context  '0'\n  trained  '   g r e e n " in shown


def test_the_fraction_is_the_largest_that_fits_and_is_said_and_stored(window):
    assert f"--active_fraction is {SIXTH}, the largest up to 0.25 that fits" in window.printed
    assert read_record(window.path).config.method.active_fraction == SIXTH


@pytest.mark.parametrize(
    ("given", "room_for", "said"),
    [
        ({}, {}, None),
        ({}, {"grad_accum": 2}, "`grad_accum` 2"),
        ({}, {"grad_accum": 4, "remat": True}, "`grad_accum` 4 `remat`"),
        ({"grad_accum": 1}, {"remat": True}, "`remat`"),
        ({"lora": 2}, {"grad_accum": 4}, "`grad_accum` 4"),
        ({"lora": 2}, LEANEST, "`resting_precision` fp8 `grad_accum` 4 `remat`"),
        ({}, LEANEST, "`resting_precision` fp8 `grad_accum` 4 `remat`"),
    ],
)
def test_it_accumulates_rematerialises_and_takes_one_byte_as_little_as_fits_before_it_narrows_the_window(
    bases, text, tmp_path, no_compiling, monkeypatch, given, room_for, said
):
    # In a model of two blocks, the widened copy of one would take all that 8 bits save.
    monkeypatch.setattr("jsparse.models.footprint.Footprint._copied_weights", 0)

    def plan(**changes):
        settings = SHORT | {"data": text, "out": tmp_path, "init_from": bases / "gpt2", "data_parallel": 1}
        request, lines = resolve(settings | given | changes, "tune"), []
        job, trainer = plan_run(request, None, None, lines.append)
        return job.record.config, trainer, lines

    wanted, trainer, _ = plan(**room_for)
    needs = plan_memory(trainer)
    chosen, _, lines = plan(device_memory=(needs.total + (MARGIN - 1) * needs.activations + 1) / 2**30)
    assert updated(chosen, {"device_memory": None}) == wanted
    assert [line for line in lines if "to fit" in line] == [f"The run takes {said} to fit the devices"] * bool(said)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_fraction_on_a_larger_device_and_ends_bit_for_bit_alike(start, window, stopped):
    command = start("tune", "--out", stopped.path, "--resume", "--device_memory", 100).ends_with(0)
    assert "Resuming after step 5" in command.out
    stopped.assert_same_as(window, 12)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("has_base", [True, False], ids=["left to the base", "shared"])
def test_checkpoints_that_do_not_write_their_frozen_weights_again_resume_bit_for_bit(
    start, bases, tiny, text, tmp_path, run_at, precision, has_base
):
    settings = SHORT | {"lora": 1, "learning_rate": 0.01, "resting_precision": precision}
    command = ["tune", bases / "llama3", "--data", text] if has_base else [*tiny, "--no_train_embeddings"]
    words = *command, *flags(settings), "--resume", "--out"
    share = "import jsparse.store.checkpoints as c; c._MIN_SHARED_BYTES = 1\n"
    stop = "before_step(5, lambda state: os.kill(os.getpid(), signal.SIGTERM))"
    start(*words, tmp_path / "whole").ends_with(0)
    start(*words, tmp_path / "shared", prelude=share + stop).ends_with(143)
    start(*words, tmp_path / "shared", prelude=share).ends_with(0)
    whole, shared = run_at(tmp_path / "whole"), run_at(tmp_path / "shared")
    if has_base:
        assert not [name for name in shared.arrays(12) if name.endswith("weight")]
    else:
        assert (shared.checkpoint(12) / "frozen" / "_METADATA").stat().st_nlink > 1
    assert shared.untimed_rows == whole.untimed_rows
    assert bits(weights(shared.path)) == bits(weights(whole.path))


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh(start, window, stopped):
    mesh, devices = flags({"tensor_parallel": 3, "data_parallel": 2}), "jax.config.update('jax_num_cpu_devices', 6)"
    assert "2 x 3" in start("tune", "--out", stopped.path, "--resume", *mesh, prelude=devices).ends_with(0).out
    np.testing.assert_allclose(*([row["loss"] for row in run.rows[1:]] for run in (stopped, window)), rtol=1e-3)
    assert stopped.rows[-1]["val_loss"] == pytest.approx(window.rows[-1]["val_loss"], rel=1e-3)


def test_a_loaded_run_has_the_loss_that_training_ended_with(tuned):
    loss = jsparse.load(tuned.path, device="cpu").evaluate(data_parallel=1).loss
    assert loss == pytest.approx(tuned.rows[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("kind", ["hf", "safetensors", "delta"])
def test_every_export_holds_the_runs_weights(tuned, kind, tmp_path):
    jsparse.load(tuned.path).export(tmp_path / "export", kind)
    exported, held = weights(tmp_path / "export"), weights(tuned.path)
    if kind == "hf":  # It has the type of the base.
        for name, tensor in held.items():
            assert exported[name].dtype.name == "bfloat16"
            np.testing.assert_allclose(np.float32(exported[name]), np.float32(tensor), rtol=2**-7)
    else:
        assert bits({name: tensor.astype(held[name].dtype) for name, tensor in exported.items()}) == bits(held)


def test_a_windows_delta_holds_the_blocks_matrices_and_nothing_frozen(window, tmp_path):
    jsparse.load(window.path).export(tmp_path / "tuned.delta")
    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    stored = {name for name in open_source(tmp_path / "tuned.delta").delta.file if name.startswith("rows/")}
    assert stored == {f"rows/blocks.{block}.{layer}.weight" for block in (0, 1) for layer in layers}


def test_the_model_that_samples_holds_each_weight_plus_the_products_of_its_adapters(lora, bases):
    arrays, weight = lora.arrays(12), np.float64(weights(bases / "llama3")["blocks.1.mlp.c_fc.weight"])
    a, b = (np.float64(arrays[f"params.blocks.1.mlp.c_fc.{n}"]) for n in ("lora_a", "lora_b"))
    loaded = jsparse.load(lora.path, device="cpu").model.blocks[1].mlp.c_fc.weight[...]
    np.testing.assert_allclose(loaded - weight, np.vstack([b[:20] @ a[:2], b[20:] @ a[2:]]), atol=1e-6)
    assert np.abs(loaded - weight).max() > 1e-3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lora 2 --method window", "--lora and --method window are two methods"),
        ("--lora 2 --active_fraction 0.1", "--active_fraction has no effect with LoRA"),
        ("--lora 2 --reselect_interval 5", "--reselect_interval has no effect with LoRA"),
        ("--lora 2 --chunk_size 4", "--chunk_size has no effect with LoRA"),
        ("--lora 2 --relative_rate", "--relative_rate has no effect"),
        ("--lora 0", "--lora"),
        ("--policy random", "--policy has no effect with a window; leave it out, or train with --method chunks"),
        ("--method lora", "--method lora needs a rank"),
        ("--lora 2 --learning_rate auto", "--learning_rate auto needs a window"),
        ("--sparse_dx", "--sparse_dx has no effect with a window"),
        ("--optimizer_state compact", "--optimizer_state has no effect with a window"),
        ("--warmup_steps 50", "the learning rate's warm-up is --warmup_ratio"),
        ("--n_layer 1", "'--n_layer' is not an argument"),
        ("--lora 2 --device_memory 1e-6", "give a lower --lora"),
        ("--active_fraction 0.25 --device_memory 1e-6", "give a lower --active_fraction"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(refusal, bases, text, tmp_path, words, message):
    short = "--data", text, "--block_size", 16, "--out", tmp_path
    assert message in refusal("tune", bases / "gpt2", *short, *words.split())


def test_a_missing_model_is_named(refusal, text, tmp_path):
    assert "the model to tune is missing" in refusal("tune", "--data", text, "--out", tmp_path)


def notes_on(bases, steps, **settings):
    config = resolve(settings | {"out": "run", "init_from": bases / "gpt2"}, "tune").config
    return list(make_trainer(LanguageTask(config.model), steps, {}, None, config).method.notes(steps))


def test_a_run_that_is_too_short_to_get_round_says_so(bases):
    assert "only 3 of its 4 places" in notes_on(bases, 30, reselect_interval=10)[0]
    assert not notes_on(bases, 31, reselect_interval=10)


def test_warmup_steps_of_chunks_that_were_likely_meant_for_the_learning_rate_get_a_note(bases):
    chunks = {"method": "chunks", "chunk_size": 4}
    assert not notes_on(bases, 60, **chunks)
    assert "every step is dense" in notes_on(bases, 60, **chunks, warmup_steps=60)[0]
    assert "the state holds every chunk" in notes_on(bases, 60, **chunks, warmup_steps=10)[0]


def test_the_default_relative_rate_is_not_taken_for_an_absolute_one(bases):
    settings = {"out": "run", "init_from": bases / "gpt2"}
    relative, absolute = (resolve(settings | {"relative_rate": on}, "tune").config for on in (True, False))
    assert absolute.optimizer.learning_rate < relative.optimizer.learning_rate
