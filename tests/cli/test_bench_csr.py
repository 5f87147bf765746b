import json
import re

import jax
import numpy as np
import pytest

from jsparse.cli.main import main

SMALL = ["bench", "csr", "--in_features", "20", "--out_features", "10", "--tokens", "4"]


@pytest.fixture
def jobs(monkeypatch):
    """All that the command would time. A job's time is its place in this list, from 1."""
    jobs = []

    def time_jobs(given):
        jobs.extend(given)
        return [float(place) for place in range(1, len(jobs) + 1)]

    monkeypatch.setattr("jsparse.bench.csr.time_jobs", time_jobs)
    return jobs


def test_each_time_is_that_of_a_whole_forward_and_backward_pass_over_the_named_matrix(jobs, tmp_path, capsys):
    (matrix := tmp_path / "a.smtx").write_text("2, 3, 3\n0 1 3\n1 0 2\n")
    main([*SMALL, "--density", "0.1", "--matrix", str(matrix), "--dtype", "float32", "--detail", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["name"], r["shape"], r["nnz"]) for r in results] == [("random", [10, 20], 20), ("a.smtx", [2, 3], 3)]
    assert len(results[1]["microseconds"]) == 6
    entries = [0, 1, 1], [1, 0, 2]
    for contender, time in results[1]["microseconds"].items():
        function, arguments = jobs[int(time) - 1].function, jobs[int(time) - 1].args
        dy, x, values = map(np.asarray, arguments[:3])
        y, dx, dw = jax.tree.leaves(jax.jit(function)(*arguments))
        if contender in ("feature_major", "jax_sparse"):
            dy, x, y, dx = dy.T, x.T, y.T, dx.T
        trained, weight = ... if contender == "dense" else entries, np.zeros((2, 3))
        weight[trained] = values
        for found, wanted in ((y, x @ weight.T), (dx, dy @ weight), (dw, (dy.T @ x)[trained])):
            np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=contender)


def test_the_table_has_each_time_under_its_name_and_the_gain_over_dense(jobs, tmp_path, capsys):
    main([*SMALL, "--density", "0.1", "0", "--plot", str(tmp_path / "plot.svg")])
    rows = [re.findall(r"[\w.-]+(?: [\w.]+)*", line) for line in capsys.readouterr().out.splitlines()[1:]]
    names, *rows = (row for row in rows if len(row) > 1)
    shown = [[row[names.index(name)] for name in ("csr_linear", "dense", "jax_sparse", "vs dense")] for row in rows]
    assert shown == [["1.0", "2.0", "3.0", "2.00x"], ["4.0", "5.0", "-", "1.25x"]]
    assert "jax.experimental.sparse" in (tmp_path / "plot.svg").read_text()


def test_the_real_clock_gives_every_contender_a_time(capsys):
    main([*SMALL, "--density", "0.1", "--json"])
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [name for name, time in result["microseconds"].items() if time > 0] == ["csr_linear", "dense", "jax_sparse"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--density", "5"], "density must be between 0 and 1"),
        (["--matrix", "gone.mtx"], "gone.mtx does not exist"),
        (["--tokens", "0"], "--tokens is 0"),
        (["--plot", "plot.txt"], ".png or .svg"),
    ],
)
def test_bad_flags_end_in_one_line(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "csr", *flags])
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1
