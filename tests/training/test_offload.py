"""Offloaded runs, against resident ones."""

import dataclasses

import jax
import jax.extend
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.bench.shapes import BLOCK_LISTS
from jsparse.config.methods import Full, LoRA, Window
from jsparse.config.training import Optimizer
from jsparse.io.hub_config import parse_config
from jsparse.layers.stacks import is_on_host
from jsparse.names import named_leaves
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.saver import Saver
from tests.pretrained.test_families import settings_of
from tests.training.helpers import drawn_state, make_trainer, train, uneven_batches
from tests.training.test_stacks import DEEP, LLAMA, MIXED, MUON, WINDOW, stored

PLAIN = dataclasses.replace(DEEP, n_layer=3)
SCANNED = {"remat": True, "quick_start": True}
WITH_NORMS = Window(0.4, reselect_interval=2, train_embeddings=True)
MAPPED = {"host_memory": 1e-6}
# The model, the method, the optimizer, and the settings of both runs, of the resident one and of the offloaded one.
RUNS = {
    "fp8": (PLAIN, WINDOW, MUON, {"resting_precision": "fp8"}, {}, {"offload_optimizer": True} | MAPPED),
    "int8": (PLAIN, WINDOW, MUON, {"precision": "int8"}, {}, {"offload": True, "offload_activations": True}),
    "bf16": (MIXED, WITH_NORMS, Optimizer(), {}, SCANNED, {"offload_optimizer": True}),
    "lora": (PLAIN, LoRA(2), MUON, {"resting_precision": "fp8"}, SCANNED, {"offload": True} | MAPPED),
}


def as_bytes(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


def whole_and_resumed(trainer, source, folder):
    """Return the last checkpoint's arrays of a run of five steps, and those of one that is resumed after three."""
    state = stored(trainer, train(trainer, source, 3)[0], folder / "half")[0]
    starts = {"whole": state, "resumed": Saver(trainer, Checkpoints(folder / "half")).restore(3, {})[0]}
    return [stored(trainer, train(trainer, source, 5, start)[0], folder / name)[1] for name, start in starts.items()]


@pytest.mark.parametrize("name", RUNS)
def test_an_offloaded_run_is_the_resident_one_bit_for_bit_through_moves_and_a_resume(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    model, method, optimizer, shared, *own = RUNS[name]
    resident, offloaded = (make_trainer(model, method, optimizer, steps=5, device="cpu", **shared, **o) for o in own)
    assert offloaded.quantized.mapped == ("host_memory" in own[1])
    source = uneven_batches(model, [6, 3, 5, 6])
    wanted = stored(resident, train(resident, source, 5)[0], tmp_path / "resident")[1]
    for got in whole_and_resumed(offloaded, source, tmp_path):
        assert as_bytes(got) == as_bytes(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma4_unified"])
def test_other_kinds_of_block_are_offloaded_with_the_resident_result_but_for_rounding(family, tmp_path, monkeypatch):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    half = parse_config(settings_of(family))[1]
    lists = {name: getattr(half, name) for name in BLOCK_LISTS.split()}
    twice = {name: (*blocks, *(block + half.n_layer for block in blocks)) for name, blocks in lists.items()}
    model = dataclasses.replace(half, n_layer=2 * half.n_layer, block_size=8, **twice)
    source, results = uneven_batches(model, [8, 3, 5, 6]), []
    for offload in (False, True):
        options = SCANNED | {"offload_optimizer": offload, "offload_activations": offload}
        trainer = make_trainer(model, WINDOW, MUON, device="cpu", resting_precision="fp8", **options)
        assert any(map(is_on_host, trainer.placed_state.params.values())) == offload
        state, _ = train(trainer, source, 4, drawn_state(trainer, model))
        arrays = stored(trainer, state, tmp_path / str(offload))[1]
        results.append(jax.tree.map(np.float32, arrays))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=1e-5, atol=1e-6), *results)


def test_the_host_holds_the_stacked_matrices_and_only_on_request_their_optimizer_state():
    def on_host(**options):
        state = make_trainer(MIXED, WINDOW, MUON, device="cpu", **options).placed_state
        return {name for name, leaf in named_leaves(state).items() if is_on_host(leaf)}

    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    matrices = [f"blocks.{block}.{layer}.weight" for block in (0, 1) for layer in layers]
    assert on_host(offload=True) == {f"params.{name}" for name in matrices}
    more = on_host(offload_optimizer=True) - on_host(offload=True)
    assert sorted(name[name.index("blocks") :] for name in more) == sorted(2 * matrices)


def test_micro_batches_share_one_pass_and_give_the_resident_sums():
    source, results = uneven_batches(MIXED, [6, 3, 1, 5]), []
    for offload in (False, True):
        trainer = make_trainer(MIXED, WINDOW, MUON, device="cpu", grad_accum=2, offload=offload)
        state, records = train(trainer, source, 1, drawn_state(trainer, MIXED))
        squares = [leaf for name, leaf in named_leaves(state.opt_state).items() if name.endswith("input_squares")]
        masters = trainer.layers.stacks.unstacked(state.method_state.master)
        results.append((records[0].loss, records[0].grad_norm, squares, masters))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=1e-4, atol=1e-6), *results)

    def copies_from_the_host(jaxpr):
        """Count them with every turn of a loop."""
        count = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "device_put":
                count += sum(var.aval.memory_space == jax.memory.Space.Host for var in equation.invars)
            inner = sum(map(copies_from_the_host, jax.extend.core.jaxprs_in_params(equation.params)))
            count += equation.params.get("length", 1) * inner
        return count

    once = make_trainer(MIXED, WINDOW, MUON, device="cpu", offload=True)
    assert copies_from_the_host(trainer.trace(None).jaxpr) == copies_from_the_host(once.trace(None).jaxpr) > 0


@pytest.mark.parametrize(
    ("model", "method", "options", "cause"),
    [
        (PLAIN, Full(), {}, "needs `method` window or `lora`"),
        (PLAIN, WINDOW, {"data_parallel": 2}, "runs on one device"),
        (PLAIN, WINDOW, {"tensor_parallel": 2}, "runs on one device"),
        (dataclasses.replace(PLAIN, n_layer=1), WINDOW, {}, "needs a model whose blocks repeat"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_with_its_cause(model, method, options, cause):
    with pytest.raises(ValueError, match=f"`offload` {cause}"):
        make_trainer(model, method, device="cpu", offload=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (WINDOW, {"precision": "fp8", "offload_activations": True}),
        (WINDOW, {"precision": "int8", "grad_accum": 2}),
        (WITH_NORMS, {}),
        (LoRA(8), {"precision": "fp8"}),
    ],
)
def test_a_card_streams_the_same_run_and_resumes_it_exactly(method, options, tmp_path):
    model = GPTConfig(512, 128, 4, 4, 256, **LLAMA)
    resident, offloaded = (
        make_trainer(model, method, MUON, steps=5, device="gpu", remat=True, offload_optimizer=offload, **options)
        for offload in (False, True)
    )
    source = uneven_batches(model, [128, 60, 100, 128])
    first = stored(resident, resident.init(0), tmp_path / "first")[1]
    wanted = stored(resident, train(resident, source, 5)[0], tmp_path / "resident")[1]
    whole, resumed = whole_and_resumed(offloaded, source, tmp_path)
    assert as_bytes(whole) == as_bytes(resumed)
    for name in (name for name in wanted if name.startswith("params.") and wanted[name].ndim == 2):
        start, theirs, ours = (np.float32(arrays[name]) for arrays in (first, wanted, whole))
        assert np.linalg.norm(ours - theirs) <= 0.4 * np.linalg.norm(theirs - start), name
    losses = [trainer.losses(trainer.init(0).weights, source(9)).sum() for trainer in (resident, offloaded)]
    np.testing.assert_allclose(*losses, rtol=2e-3)
