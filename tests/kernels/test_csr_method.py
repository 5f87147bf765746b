import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from jsparse import CSRPattern, csr_linear
from jsparse.kernels import choice, dispatch
from jsparse.kernels.choice import choose_method, crossover

TABLE = {"sides": [100, 10000], "tokens": [10, 1000], "float32": [[0.4, 0.1], [0.04, 0.01]]}


@pytest.mark.parametrize(
    ("shape", "tokens", "want"),
    [((100, 100), 10, 0.4), ((10, 1000), 100, 0.2), ((1000, 1000), 1000, 0.001**0.5), ((10**5, 10**5), 1, 0.04)],
)
def test_the_crossover_is_interpolated_in_logarithms_and_held_at_the_edges(monkeypatch, shape, tokens, want):
    monkeypatch.setattr(dispatch, "tiles", lambda _: {"xla_crossover": TABLE})
    assert crossover(shape, tokens, "float32", "xla") == pytest.approx(want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("density", "faster"), [(0.0005, "sparse"), (0.5, "dense")])
def test_density_picks_the_method_unless_one_is_named(dtype, density, faster):
    pattern = CSRPattern.random(jax.random.key(0), (2048, 1024), density)
    assert choose_method(pattern, 1024, dtype) == faster
    assert [choose_method(pattern, 1024, dtype, method=m) for m in ("sparse", "dense")] == ["sparse", "dense"]


def test_a_matrix_too_large_is_never_densified(monkeypatch):
    monkeypatch.setattr(choice, "crossover", lambda *_: 0.0)
    pattern = CSRPattern.from_coordinates([5], [7], (2**15, 2**15))
    x = np.arange(2**15, dtype=np.float32)
    assert choose_method(pattern, 1, "float32") == "sparse"
    assert np.asarray(csr_linear(x, [3.0], pattern))[4:7].tolist() == [0, 21, 0]
    with pytest.raises(ValueError, match=r"32768 x 32768.*leave method out"):
        csr_linear(x, [3.0], pattern, method="dense")


def test_the_tuner_writes_a_table_that_the_dispatch_can_read(tmp_path, monkeypatch):
    tuner = runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "tune_csr.py"))
    assert tuner["meeting_point"]((0.01, 0.05), np.array([10, 50]), np.array([29, 33])) == 0.031
    assert tuner["meeting_point"]((0.01, 0.05), np.array([10, 10]), np.array([30, 40])) == 0.25

    (path := tmp_path / "csr.json").write_text('{"default": {}}')
    with jax.default_device(jax.devices("cpu")[0]):
        tuner["run"](tuner["Options"](sides=(32,), tokens=(4,), table=path))
        table = json.loads(path.read_text())[dispatch.target()[1]]
    monkeypatch.setattr(dispatch, "tiles", lambda _: table)
    assert crossover((32, 32), 4, "bfloat16", "xla") == pytest.approx(table["xla_crossover"]["bfloat16"][0][0])
