"""DPO and KTO from the records to the gradients, beside what TRL gives."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import PartitionSpec as P

from jsparse.parallel.mesh import DATA
from jsparse.runs.plan import plan
from jsparse.runs.settings import resolve
from jsparse.store.sources import open_source
from jsparse.training.reference import score_reference
from tests.preference.trl_case import BETA, LABELLED, PAIRS, policy
from tests.training.helpers import unsharded

HERE = Path(__file__).parent
TRL = json.loads((HERE / "trl.json").read_text())
RECORDS = {"dpo": PAIRS, "kto": LABELLED}


def in_our_layout(tensors, base, folder, model):
    """Read tensors that have Transformers' names as the weights of a model."""
    folder.mkdir()
    shutil.copy(base / "config.json", folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return dict(open_source(folder).weights(model))


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize(
    "layout",
    [{"pack": False, "data_parallel": 1}, {"block_size": 128, "data_parallel": 2, "grad_accum": 2, "remat": True}],
    ids=["apart", "packed over replicas and micro-batches"],
)
def test_the_loss_the_metrics_and_the_gradients_are_those_of_trl(bases, tmp_path, no_compiling, objective, layout):
    base, want = bases / "llama3", TRL[objective]
    settings = {"objective": objective, "beta": BETA, "method": "full", "dtype": "float32", "val_fraction": 0}
    request = resolve({"init_from": base, "data": RECORDS[objective], "out": tmp_path, **settings, **layout}, "tune")
    job, trainer = plan(request, None, None, lambda line: None)
    model = job.record.config.model
    score_reference(trainer, trainer.init(0, job.first_weights()).weights, [job.source.records(0)], evaluated=False)
    stored = {name: x for file in base.glob("*.safetensors") for name, x in safetensors.numpy.load_file(file).items()}
    moved = {name: policy(tensor.astype("float32")) for name, tensor in stored.items()}
    state = trainer.init(0, in_our_layout(moved, base, tmp_path / "policy", model))

    def gradient(state, batch):
        found = trainer.method.gradient(state, batch, None)
        return found.loss, found.aux.metrics, found.grads

    specs = trainer.placement.specs(state)
    loss, metrics, grads = trainer.compiler.jit(gradient, (specs, P(DATA)), (P(), P(), specs.params))(
        state, job.source(0)
    )
    assert float(loss) == pytest.approx(want["loss"], abs=1e-5)
    metrics = job.task.reported(jax.tree.map(float, metrics))
    ours = {"logps/chosen": metrics["chosen_log_prob"], "logps/rejected": metrics["rejected_log_prob"]}
    if objective == "dpo":
        ours |= {"rewards/margins": BETA * metrics["margin"], "rewards/accuracies": metrics["ranking_accuracy"]}
    else:
        ours["kl"] = metrics["kl"]
    assert ours == pytest.approx({name: want[name] for name in ours}, rel=1e-6, abs=1e-5)

    theirs = safetensors.numpy.load_file(HERE / f"{objective}_gradients.safetensors")
    grads = unsharded(trainer, state._replace(params=grads)).params
    for name, tensor in in_our_layout(theirs, base, tmp_path / "gradients", model).items():
        assert np.abs(tensor).max() > 1e-3
        np.testing.assert_allclose(grads[name], tensor, rtol=0, atol=1e-5, err_msg=name)
