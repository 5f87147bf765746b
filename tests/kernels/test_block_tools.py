"""The benchmark and the tuner of block-sparse matmuls."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from jsparse.cli.main import main
from jsparse.kernels import dispatch
from jsparse.kernels.triton import block as triton
from jsparse.kernels.xla import block as xla

SMALL = ["bench", "csr", "--in_features", "64", "--out_features", "32", "--tokens", "4", "--block_size"]


def test_each_time_is_that_of_both_passes_over_the_reported_blocks(monkeypatch, capsys):
    jobs = []
    monkeypatch.setattr("jsparse.bench.csr.time_jobs", lambda given: jobs.extend(given) or range(1, len(jobs) + 1))
    main([*SMALL, "32", "16", "--dtype", "float32", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["block_size"], len(r["positions"])) for r in results] == [(32, 1)] * 3 + [(16, 1), (16, 2), (16, 4)]
    job = jobs[results[-1]["microseconds"]["block_linear"] - 1]
    (dy, x, values), cells = map(np.asarray, job.args[:3]), np.zeros((8, 16, 16))
    cells[results[-1]["positions"]] = values
    weight = np.block([list(cells[:4]), list(cells[4:])])
    dw = (dy.T @ x).reshape(2, 16, 4, 16).swapaxes(1, 2).reshape(8, 16, 16)[results[-1]["positions"]]
    for got, want in zip(
        jax.tree.leaves(jax.jit(job.function)(*job.args)), (x @ weight.T, dy @ weight, dw), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-4)

    jobs.clear()
    main([*SMALL, "16", "--density", "0.5"])
    assert "0.50x" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "cause"), [(["64"], "multiples of"), (["16", "--matrix", "a.mtx"], "leave out")])
def test_bad_flags_end_in_one_line(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, *flags])
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1


@pytest.mark.slow
def test_the_tuner_keeps_the_fastest_tiles_that_are_right_and_a_winner_at_each_density(tmp_path, monkeypatch, capsys):
    def candidate(pattern, dy, x, *, us):
        if us == 1:
            raise NotImplementedError("no such layout")
        return xla.sampled(pattern, dy, x) + (us == 2)

    run = runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "tune_block.py"))["run"]
    tuner, times = run.__globals__, iter([100, 20, 10, 100, 200])  # XLA, the right candidates, and again at 0.5.
    tuner["CANDIDATES"] = {("triton", "sampled"): ("us", [[], [], [(1,), (2,), (20,), (10,)]])}
    tuner |= {"KERNELS": ("dw",), "OTHER_DENSITIES": (0.5,), "kernel_microseconds": lambda *_: next(times)}
    tuner["time_jobs"] = lambda jobs: [100 if job.function.keywords["fill_in"] else 25 for job in jobs]
    monkeypatch.setattr(triton, "sampled_with_tiles", candidate)
    monkeypatch.setattr(dispatch, "kernel_backends", lambda: ["triton"])
    monkeypatch.setattr(dispatch, "tiles", lambda _: {"xla_crossover": {"16": 1 / 16}})
    monkeypatch.setattr(xla, "_fills_in", lambda _: True)
    (path := tmp_path / "block.json").write_text('{"default": {}}')
    run(tuner["Options"](block_size=(16,), features=64, tokens=64, table=path))

    assert json.loads(path.read_text())[dispatch.target()[1]] == {
        "xla_crossover": {"16": 0.25},
        "triton_dw_16": {"us": 10},
        "winner_dw_16": {"0.25": "triton", "0.5": "xla"},
    }
    printed = capsys.readouterr().out
    assert (printed.count("WRONG"), printed.count("no such layout")) == (1, 1)
