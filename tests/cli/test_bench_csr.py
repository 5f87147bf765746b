import json

import pytest

from jsparse.cli.main import main

SMALL = ["bench", "csr", "--in_features", "20", "--out_features", "10", "--tokens", "4"]


def test_reports_every_contender_for_densities_and_files_and_draws_them(tmp_path, capsys):
    (matrix := tmp_path / "a.smtx").write_text("2, 3, 3\n0 1 3\n1 0 2\n")
    main([*SMALL, "--density", "0.1", "--matrix", str(matrix), "--json", "--plot", str(tmp_path / "plot.svg")])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["name"], r["shape"], r["nnz"]) for r in results] == [("random", [10, 20], 20), ("a.smtx", [2, 3], 3)]
    assert all(list(r["microseconds"]) == ["csr_linear", "dense", "jax_sparse"] for r in results)
    assert "jax.experimental.sparse" in (tmp_path / "plot.svg").read_text()


def test_the_table_has_a_column_for_each_method_and_layout(capsys):
    main([*SMALL, "--density", "0.1", "--detail"])
    out = capsys.readouterr().out
    assert all(word in out for word in ("10 x 20", "sparse_method", "dense_method", "feature_major", "vs dense"))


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
