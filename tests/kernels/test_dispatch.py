import functools
import json
import runpy
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from jsparse.kernels import dispatch
from jsparse.kernels.choice import Problem, chunk_backend_name, mosaic_tiles
from jsparse.kernels.xla import chunk as xla

WIDE = Problem(8192, 8192, 2048, 64, np.dtype("bfloat16"))
SHIPPED = json.loads((dispatch.TABLES / "chunk.json").read_text())


@pytest.fixture
def card(monkeypatch):
    """`card(kind, capability, entry)` makes that the target, with `entry` as all that the table knows of it."""

    def insert(kind, capability, entry=None):
        device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda **_: [device])
        monkeypatch.setattr(dispatch, "_table", lambda _: {"default": SHIPPED["default"], kind: entry or {}})

    for name in ("has_triton", "_warn_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
    return insert


@pytest.mark.parametrize(
    ("kind", "capability"), [("Tesla T4", "7.5"), ("Quadro RTX 8000", "7.5"), ("Tesla V100", "7.0")]
)
def test_an_old_card_gets_xla_with_one_warning_and_a_named_back_end_is_refused(card, kind, capability):
    card(kind, capability)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {dispatch.resolve(None), chunk_backend_name("dw", WIDE, None), chunk_backend_name("dx", WIDE, None)} == {
            "xla"
        }
        assert not dispatch.on_nvidia()
    assert [kind in str(warning.message) for warning in caught] == [True]
    for name in ("triton", "mosaic"):
        with pytest.raises(ValueError, match=f"'{name}' needs .* not {kind}; leave it out"):
            chunk_backend_name("dw", WIDE, name)


@pytest.mark.parametrize(
    ("kind", "capability", "want"),
    [("NVIDIA X1", "12.0", "triton"), ("NVIDIA H20", "9.0", "triton"), ("AMD Instinct MI300X", "gfx942", "xla")],
)
def test_an_unknown_card_gets_default_tiles_and_never_mosaic(card, kind, capability, want):
    card(kind, capability)
    assert (chunk_backend_name("dw", WIDE, None), chunk_backend_name("dx", WIDE, None)) == (want, want)
    assert dispatch.tiles("chunk") == SHIPPED["default"]


def test_mosaic_runs_only_near_a_shape_where_it_won(card):
    won, lost = {"winner": "mosaic", "mosaic": {"rows": 192}}, {"winner": "triton", "mosaic": {"rows": 64}}
    card("NVIDIA H100", "9.0", {"dw_by_shape": {"8192 8192 2048": won, "8192 4096 2048": lost}})
    assert [chunk_backend_name("dw", WIDE._replace(n_out=n), None) for n in (16384, 6144, 5120)] == [
        "mosaic",
        "mosaic",
        "triton",
    ]
    assert [mosaic_tiles("dw", WIDE._replace(n_out=n)) for n in (8192, 4096)] == [won["mosaic"], lost["mosaic"]]
    assert chunk_backend_name("dx", WIDE, None) == chunk_backend_name("dw", WIDE, "triton") == "triton"
    for change in [{"tokens": 1024}, {"tokens": 8200}, {"n_in": 2056}, {"chunk_size": 32}, {"dtype": np.dtype("f")}]:
        assert chunk_backend_name("dw", WIDE._replace(**change), None) == "triton"
        assert chunk_backend_name("dw", WIDE._replace(**change), "mosaic") == "mosaic"
        assert mosaic_tiles("dw", WIDE._replace(**change)) == SHIPPED["default"]["mosaic_dw"]


def test_a_smaller_card_of_the_same_name_gets_no_more_programs_than_it_has_cores(card):
    card("NVIDIA H100 PCIe", "9.0")
    jax.local_devices()[0].core_count = 114
    assert mosaic_tiles("dw", WIDE) == SHIPPED["default"]["mosaic_dw"] | {"programs": 114}


@pytest.mark.parametrize(("capability", "want"), [("9.0", "mosaic"), ("8.0", "xla"), ("10.0", "xla")])
def test_without_triton_only_hopper_gets_mosaic_with_one_warning(card, monkeypatch, capability, want):
    card("NVIDIA", capability)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert chunk_backend_name("dw", WIDE, None) == want
        assert chunk_backend_name("dw", WIDE._replace(chunk_size=8), None) == dispatch.resolve(None) == "xla"
    assert ["no Pallas Triton" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("operation", ["chunk", "norm", "softmax", "csr"])
def test_what_mosaic_lacks_goes_to_the_best_other_back_end(card, operation):
    card("NVIDIA H100", "9.0")
    assert dispatch.backend(operation, "mosaic").__name__ == f"jsparse.kernels.triton.{operation}"


def test_the_tuner_keeps_the_fastest_candidate_that_is_right(tmp_path, monkeypatch, capsys):
    def candidate(pool, g, x, chunks, *, bias, fault, programs):
        if fault == "crash":
            raise NotImplementedError("no such layout")
        return xla.accumulate_dw(pool, g, x, chunks, bias=bias).at[-1, 0].add(fault)

    run = runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "tune_chunk.py"))["run"]
    tuner, times = run.__globals__, iter([100, 20, 10, 100, 20, 30])  # Dense, the rival, and the one right candidate.
    tuner["LAYERS"], tuner["MOSAIC"] = [[(64, 128, 64)], [(128, 128, 64)]], {"dw": []}
    tuner["MOSAIC"]["dw"] = [{"fault": fault} for fault in ("crash", 1.0, np.nan, 0.0)]
    tuner["_cores"], tuner["kernel_microseconds"] = lambda: 7, lambda *_: next(times)
    monkeypatch.setattr(tuner["mosaic_chunk"], "dw_with_tiles", candidate)
    for name, answer in {"on_nvidia": True, "on_hopper": True, "has_triton": False}.items():
        monkeypatch.setattr(dispatch, name, lambda answer=answer: answer)
    (path := tmp_path / "chunk.json").write_text('{"default": {}}')
    run(tuner["Options"](table=path))

    right = {"fault": 0.0, "programs": 7}
    assert json.loads(path.read_text())[dispatch.target()[1]]["dw_by_shape"] == {
        "64 128 64": {"winner": "mosaic", "mosaic": right},
        "128 128 64": {"winner": "xla", "mosaic": right},
    }
    printed = capsys.readouterr().out
    assert (printed.count("WRONG"), printed.count("no such layout"), printed.count("10.00x dense")) == (4, 2, 1)
