"""The share of a GPU that a command takes. But for the last test, the driver is a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jsparse.cli import gpu_memory
from jsparse.cli.main import main

GIB = 2**30
SETTINGS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "JAX_PLATFORMS"


class Driver:
    """Has cards of so many free and total GiB, and counts the contexts that are held."""

    def __init__(self, *cards, broken=None):
        self.cards, self.broken, self.card, self.held = cards, broken, None, 0

    def __getattr__(self, name):
        def call(*arguments):
            if name == self.broken:
                return 2
            self.held += {"cuDevicePrimaryCtxRetain": 1, "cuDevicePrimaryCtxRelease_v2": -1}.get(name, 0)
            if name == "cuDeviceGetCount":
                arguments[0][0] = len(self.cards)
            elif name == "cuDeviceGet":
                self.card = self.cards[arguments[1]]
            elif name == "cuMemGetInfo_v2":
                arguments[0][0], arguments[1][0] = (int(size * GIB) for size in self.card)
            return 0

        return call


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in SETTINGS})
    return lambda driver: monkeypatch.setattr(gpu_memory, "_open_driver", lambda: driver)


@pytest.mark.parametrize(
    ("cards", "share"),
    [
        ([(78.7, 79.2)], "0.91"),
        ([(5.5, 8)], "0.56"),  # A display has the rest.
        ([(0.5, 24)], "0.01"),
        ([(23.5, 24), (21, 24)], "0.8"),
        ([(23.5, 24), (1, 24)], "0.75"),
    ],
)
def test_jax_starts_with_what_is_free_less_some_to_spare(install, monkeypatch, cards, share):
    install(driver := Driver(*cards))
    at_the_start = []
    monkeypatch.setattr(jax, "devices", lambda: at_the_start.append((os.environ.get(SETTINGS[0]), driver.held)))
    gpu_memory.take_free_memory()
    assert at_the_start == [(share, len(cards))]
    assert driver.held == 0


@pytest.mark.parametrize(
    ("free", "said"), [(23, ""), (5, "note: other programs leave only 5.0 GiB of a GPU's 24.0 GiB free\n")]
)
def test_a_busy_card_is_named_as_the_cause_of_a_small_share(install, capsys, free, said):
    install(Driver((free, 24)))
    gpu_memory.take_free_memory()
    assert capsys.readouterr().err == said


@pytest.mark.parametrize("given", [{SETTINGS[0]: "0.3"}, {SETTINGS[1]: "0.3"}, {SETTINGS[2]: "cpu"}])
def test_what_the_user_chose_stays(install, given):
    install(Driver((78, 80)))
    os.environ.update(given)
    gpu_memory.take_free_memory()
    assert {name: os.environ[name] for name in SETTINGS if name in os.environ} == given


@pytest.mark.parametrize("broken", ["cuInit", "cuDevicePrimaryCtxRetain", "cuMemGetInfo_v2"])
def test_a_driver_that_fails_leaves_jax_its_default(install, broken):
    install(driver := Driver((78, 80), broken=broken))
    gpu_memory.take_free_memory()
    assert (os.environ.get(SETTINGS[0]), driver.held) == (None, 0)


@pytest.mark.parametrize(
    "command",
    [
        "tune missing_model --data pyproject.toml --out {out}",
        "train --dry_run --tokenizer bytes --n_layer 0",
        "bench finetune --layers 1000",
    ],
)
def test_a_command_asks_before_it_plans(install, tmp_path, command):
    install(Driver((40, 80)))
    os.environ["JSPARSE_OFFLINE"] = "1"
    with pytest.raises(SystemExit):
        main(command.format(out=tmp_path / "run").split())
    assert os.environ[SETTINGS[0]] == "0.46"


@pytest.mark.gpu
def test_jax_takes_that_share_of_a_real_card():
    program = """
import os, jax
from jsparse.cli.gpu_memory import take_free_memory
take_free_memory()
print(jax.devices()[0].memory_stats()["bytes_limit"] / float(os.environ["XLA_CLIENT_MEM_FRACTION"]) / 2**20)
"""
    environment = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    whole = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=environment)
    total = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"])
    assert float(whole) == pytest.approx(float(total.split()[0]), rel=0.05)
