import dataclasses
import re

import jax
import pytest

from jsparse import GPTConfig
from jsparse.bench.shapes import LLAMAS
from jsparse.bench.train import peak_bytes, tuning_trainer
from jsparse.config.methods import COMPACT_RECIPE, Chunks, Full, Window
from jsparse.config.run import RunConfig
from jsparse.config.training import GIB, MEMORY_OPTIONS
from jsparse.kernels import dispatch
from jsparse.parallel.mesh import abstract_mesh
from jsparse.runs.device_fit import fit_to_devices
from jsparse.training import memory as planning
from jsparse.training.memory import MARGIN, check_memory, plan_memory
from tests.training.helpers import make_trainer

MODEL = GPTConfig(vocab_size=256, block_size=64, n_layer=2, n_head=2, n_embd=128, dropout=0)
DENSE, COMPACT = Full(), Chunks(**COMPACT_RECIPE | {"active_fraction": 0.1})


def trainer_for(method=DENSE, model=MODEL, batch_size=8, **execution):
    return make_trainer(model, method, batch_size=batch_size, steps=1, device="cpu", **execution)


@pytest.mark.parametrize("method", [COMPACT, Window()], ids=["compact", "window"])
@pytest.mark.slow
def test_the_plan_knows_the_state_that_xla_sees_and_is_at_most_a_tenth_over_the_whole(method):
    trainer = trainer_for(method, GPTConfig(64, 16, n_layer=3, n_head=1, n_embd=64, dropout=0), batch_size=64)
    plan, compiled = plan_memory(trainer), trainer.compiled(0)
    batch_count_and_schedule = 2 * 64 * 16 * 4 + 4 + sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.schedule))
    arguments = compiled.memory_analysis().argument_size_in_bytes
    assert plan.weights + plan.optimizer == pytest.approx(arguments - batch_count_and_schedule, abs=64)
    assert plan.total <= 1.1 * peak_bytes(compiled)
    if isinstance(method, Window):  # `tune` chooses its fraction by this.
        assert peak_bytes(compiled) <= plan.total + (MARGIN - 1) * plan.activations


@pytest.mark.slow
def test_a_cpu_step_that_is_mostly_weights_holds_fewer_temporaries_than_with_xlas_defaults(monkeypatch):
    def temporaries():
        return (
            trainer_for(model=dataclasses.replace(MODEL, block_size=4)).compiled(0).memory_analysis().temp_size_in_bytes
        )

    ours = temporaries()
    monkeypatch.setattr(dispatch, "compiler_options", lambda _, tuned: {})
    assert ours < 0.9 * temporaries()


def test_compact_state_takes_two_bytes_a_weight_and_twelve_more_an_active_one():
    blocks, tables = 2 * 12 * 128**2, (2 * 256 + 64) * 128
    whole, halved = (plan_memory(trainer_for(COMPACT, tensor_parallel=shards)) for shards in (1, 2))
    assert whole.weights == pytest.approx(2 * (blocks + tables), rel=0.02)
    assert whole.optimizer == pytest.approx(12 * 0.1 * blocks, rel=0.05)
    assert halved.weights == pytest.approx(whole.weights / 2, rel=0.04)


@pytest.mark.parametrize(("share", "advice"), [(0.8, "`grad_accum` 2$"), (0.17, "`grad_accum` 4 `remat`$")])
def test_activations_that_do_not_fit_are_refused_with_flags_that_do(share, advice):
    model = dataclasses.replace(MODEL, n_layer=6)
    plan = plan_memory(trainer_for(COMPACT, model))
    memory = (plan.total - (1 - share) * plan.activations) / GIB
    with pytest.raises(ValueError, match=f"needs at least .*activations .*; give {advice}") as refusal:
        check_memory(trainer_for(COMPACT, model, device_memory=memory))
    parts, remat = int(re.search(r"accum` (\d+)", str(refusal.value))[1]), "remat" in advice
    assert "weights" in check_memory(trainer_for(COMPACT, model, device_memory=memory, grad_accum=parts, remat=remat))


@pytest.mark.parametrize(("method", "advice"), [(DENSE, "`optimizer_state` compact"), (COMPACT, "`active_fraction`")])
def test_a_state_larger_than_this_machine_is_refused_without_allocating_it(method, advice):
    with pytest.raises(ValueError, match=f"{advice}.*`tensor_parallel`"):
        check_memory(trainer_for(method, dataclasses.replace(MODEL, n_embd=2**16, n_layer=1, vocab_size=2**23)))


def on_an_h100(tokens, rows, *, short=True, **settings):
    shape = LLAMAS["llama-8b-untied"].with_rows_of(tokens)._replace(batch_size=rows, short=short)
    window = {} if "lora" in settings else {"active_fraction": 0.1}
    return tuning_trainer(shape, window | {"precision": "fp8"} | settings, abstract_mesh(1, 1, "NVIDIA H100"))


@pytest.mark.parametrize(
    ("tokens", "rows", "settings", "compiled"),
    [
        (2048, 2, {}, 26.81),
        (256, 1, {"remat": True}, 16.89),
        (16384, 1, {"remat": True, "precision": "bf16"}, 28.95),
        (65536, 1, {"tile_mlp": True, "offload_activations": True}, 19.44),
        (256, 1, {"remat": True, "precision": "int8"}, 19.54),
        (8192, 1, {"lora": 16, "remat": True, "precision": "int8"}, 14.84),
        (2048, 2, {"lora": 16, "remat": True}, 11.24),
        (2048, 8, {"offload": True}, 15.04),
        (2048, 8, {"offload_optimizer": True, "offload_activations": True, "grad_accum": 8}, 5.22),
    ],
)
def test_the_plan_is_at_most_a_tenth_over_what_xla_compiles_for_an_h100(tokens, rows, settings, compiled):
    """`kernels/compile_step.py llama-8b-untied --short` gave these GiB under JAX 0.11.2."""
    assert compiled <= plan_memory(on_an_h100(tokens, rows, **settings)).total / GIB <= 1.1 * compiled


@pytest.mark.parametrize(
    ("tokens", "gib", "taken"),
    [
        (65536, 60, {"remat"}),
        (65536, 42, {"remat", "tile_mlp"}),
        (65536, 22, {"remat", "tile_mlp", "offload_activations"}),
        (2048, 1, {"remat", "offload_activations"}),
    ],
)
def test_a_long_record_takes_tiles_and_then_the_host_only_if_it_must(tokens, gib, taken):
    def build(config):
        options = {name: getattr(config.execution, name) for name in MEMORY_OPTIONS}
        return on_an_h100(tokens, 1, device_memory=gib, host_memory=128, **options)

    config, _ = fit_to_devices(RunConfig(), set(MEMORY_OPTIONS), build, [0.1], lambda _: None)
    assert {name for name in MEMORY_OPTIONS if getattr(config.execution, name) is True} == taken


@pytest.mark.parametrize(
    ("device", "host", "taken", "mapped"),
    [
        (22, 64, set(), False),
        (11, 64, {"offload"}, False),
        (7, 64, {"offload", "offload_optimizer"}, False),
        (7, 32, {"offload", "offload_optimizer"}, True),
    ],
)
def test_a_small_card_offloads_no_more_than_it_must_and_a_small_host_maps_the_originals(device, host, taken, mapped):
    auto = {"offload", "offload_optimizer", "remat"}

    def build(config):
        options = {name: getattr(config.execution, name) for name in auto}
        return on_an_h100(2048, 1, device_memory=device, host_memory=host, **options)

    config, trainer = fit_to_devices(RunConfig(), auto, build, [0.1], lambda _: None)
    assert {name for name in auto - {"remat"} if getattr(config.execution, name)} == taken
    assert trainer.quantized.mapped == mapped == ("in mapped files" in check_memory(trainer))


def test_a_host_that_cannot_hold_the_blocks_inputs_is_refused(monkeypatch):
    trainer = trainer_for(offload_activations=True, device_memory=1)
    needed = 2 * 8 * 64 * 128 * 4 + planning.host_plan(trainer).saving
    monkeypatch.setattr("jsparse.training.host_memory.host_capacity", lambda: needed)
    assert "on the host: activations" in check_memory(trainer)
    monkeypatch.setattr("jsparse.training.host_memory.host_capacity", lambda: needed - 1)
    with pytest.raises(ValueError, match=r"needs .* on the host .activations.*shorter `block_size`"):
        check_memory(trainer)


def test_the_hosts_plan_covers_the_peak_that_a_30b_run_had_on_an_h100():
    settings = {"active_fraction": 0.1, "precision": "fp8", "remat": True, "device_memory": 72, "host_memory": 128}
    shape = LLAMAS["qwen3-30b-a3b"]._replace(short=True)
    trainer = tuning_trainer(shape, settings, abstract_mesh(1, 1, "NVIDIA H100"))
    assert 89.9 <= planning.host_plan(trainer).total / GIB <= 92
