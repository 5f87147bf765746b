import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jsparse.cli.main import main as jsparse
from jsparse.training.trainer import Trainer
from scripts.train_shakespeare import Options, main

SCRIPT = Path(__file__).parents[2] / "scripts" / "train_shakespeare.py"
TINY = ["--device", "cpu", "--n_layer", "1", "--n-embd", "16", "--chunk_size", "8", "--block_size", "16"]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my [plays] $HOME.txt"
    path.write_text("To be, or not to be, that is the question.\n" * 40)
    return path


def table(output):
    return {
        name: list(map(float, rest)) for name, *rest in re.findall(r"(\w+) \| +(\S+) \| +(\S+) \| +(\S+)\n", output)
    }


@pytest.mark.slow
def test_offline_it_trains_on_a_stand_in_and_gives_the_table_metrics_and_plots(tmp_path):
    schedule = ["--steps", "30", "--warmup_steps", "2", "--anneal_steps", "0", "--benchmark_sync"]
    output = subprocess.check_output([sys.executable, SCRIPT, *TINY, *schedule, "--out", tmp_path], text=True)
    before, after = output.split("Run |   Time (s) |  Step (ms) | Val Loss\n")
    assert "small preset is used: --batch_size 4 --n_head 4\n" in before
    assert "stand-in" in before
    assert "stand-in" in after

    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert list(table(after)) == ["dense_baseline", "sparse_full_dX", "sparse_sparse_dX"]
    for mode, (*_, val_loss) in table(after).items():
        own = [row for row in rows if row["mode"] == mode]
        assert [row["step"] for row in own] == list(range(1, 31))
        assert own[-1]["val_loss"] == pytest.approx(val_loss, abs=1e-4)
        assert val_loss < own[0]["loss"] - 0.3
        assert own[-1]["active_fraction"] == pytest.approx(1 if mode == "dense_baseline" else 1 / 18)
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("loss.png", "chunks.png"))


@pytest.mark.gpu
def test_on_a_gpu_it_loads_new_steps_in_mid_run_and_learns(text, tmp_path):
    model = ["--n_layer", "1", "--n_embd", "128", "--n_head", "2", "--block_size", "64", "--modes", "sparse_full_dX"]
    schedule = ["--steps", "100", "--warmup_steps", "20", "--anneal_steps", "40"]
    output = subprocess.check_output(
        [sys.executable, SCRIPT, "--device", "gpu", "--data", text, "--out", tmp_path, *model, *schedule], text=True
    )
    assert table(output)["sparse_full_dX"][2] < 1.5  # Without context, the text's bytes cost 2.54.


def test_a_run_shorter_than_its_warm_up_works(text, tmp_path, capsys):
    main([*TINY, "--data", str(text), "--steps", "1", "--modes", "sparse_full_dX", "--out", str(tmp_path)])
    output = capsys.readouterr().out
    assert 4 < table(output)["sparse_full_dX"][2] < 7
    assert "the run ends before they do" in output


def test_the_defaults_are_the_references():
    sizes = {"steps": 1000, "batch_size": 8, "block_size": 256, "n_layer": 6, "n_head": 8, "n_embd": 512}
    sparsity = {"chunk_size": 64, "active_fraction": 0.1, "warmup_steps": 50, "anneal_steps": 200}
    assert Options() == Options(**sizes, **sparsity, dropout=0.1, seed=42, policy="predicted_magnitude")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chunk_size 5", "--chunk_size 5 does not divide .* use one of 1, 2, 4, 8, 16$"),
        ("--n_head 3", "--n_head 3 does not divide --n_embd 16; use one of 1, 2, 4, 8, 16$"),
        ("--active_fraction 0", r"--active_fraction must lie in \(0, 1\], not 0"),
        ("--active_fraction 1.5", r"--active_fraction must lie in \(0, 1\]"),
        ("--active_fraction nan", r"--active_fraction must lie in \(0, 1\]"),
        ("--steps 0", "--steps must be at least 1"),
        ("--policy best", "--policy must be one of"),
        ("--device tpu", f"--device tpu: JAX finds none; use --device {jax.default_backend()}"),
        ("--device mps", "--device must be one of auto, cpu"),
        ("--data missing.txt", "--data missing.txt does not exist"),
        ("--data empty.txt", "empty.txt .* --data"),
        ("--block_size 500", "lower --block_size to"),
        ("--out empty.txt", "--out empty.txt: .* give a folder"),
    ],
)
def test_bad_input_stops_before_compiling_with_one_line(flags, message, text, capsys, monkeypatch):
    monkeypatch.chdir(text.parent)
    Path("empty.txt").touch()
    monkeypatch.setattr(Trainer, "lower", lambda *_: pytest.fail("it began to compile"))
    with pytest.raises(SystemExit, match="2"):
        main([*TINY, "--data", str(text), *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.slow
def test_bench_train_runs_the_real_step_at_the_fraction_that_was_asked_for(capsys):
    jsparse(["bench", "train", "--shape", "tiny", "--active_fraction", "0.5", "--modes", "sparse_full_dX", "--json"])
    result = json.loads(capsys.readouterr().out)["results"]["sparse_full_dX"]
    assert 0.4 < result["active_weights"] <= 0.5
    assert result["peak_gib"] * 2**30 > 3 * 4 * 12 * 128 * 128
