"""What `tune` chooses for a published shape on an H100 that need not be there."""

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jsparse.bench.shapes import LLAMAS
from jsparse.config.methods import Window
from jsparse.config.recipes import PLANNED, recipe
from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.runs.device_fit import fit_to_devices, make_trainer
from jsparse.tasks.language import LanguageTask
from jsparse.training import memory, trainer


@pytest.mark.parametrize("fraction", [None, "0.28"])
def test_gpt_oss_is_offloaded_to_fit_22_gib_and_an_unused_part_of_the_card_is_named(monkeypatch, fraction):
    card = AbstractMesh(
        (1, 1), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=AbstractDevice("NVIDIA H100", 1, "gpu")
    )
    monkeypatch.setattr(trainer, "make_mesh", lambda *_, **__: card)
    monkeypatch.setattr(memory, "_limit", lambda _: 22 * 2**30)
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    if fraction:
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
    model, lines = LLAMAS["gpt-oss-20b"].model, []
    asked = updated(
        RunConfig(model=model), recipe("tune", Window) | {"host_memory": 128, "batch_size": 8, "steps": 500}
    )

    def build(config):
        return make_trainer(LanguageTask(model), 500, {}, None, config)

    fit_to_devices(asked, set(PLANNED), build, [0.1], lines.append)
    (line,) = lines
    assert line.startswith("The run takes `offload` `offload_optimizer` to fit the devices")
    assert ("JAX takes only 75%" in line) == (fraction is None)
