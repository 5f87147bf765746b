"""Runs with FSDP: who reads and keeps what, their checkpoints, and the plan of a dry run."""

import json
import re
import shutil

import numpy as np
import pytest

import jsparse
from jsparse.cli.main import main

SETTINGS = "--block_size 16 --batch_size 4 --steps 12 --log_interval 1 --save_interval 5 --reselect_interval 2"
TWO_DEVICES_AND_A_TALLY = """
jax.config.update("jax_num_cpu_devices", 2)
from jsparse.io.tensors import Safetensors
from jsparse.training.methods.quantized_windows import HostCopies

def read(self, *what, original=Safetensors._read_from):
    tensor = original(self, *what)
    print("read", tensor.size, file=sys.stderr)
    return tensor

def begin(self, matrices, *rest, original=HostCopies.__init__):
    print("kept", sum(matrix.size for matrix in matrices.values()), file=sys.stderr)
    original(self, matrices, *rest)

Safetensors._read_from, HostCopies.__init__ = read, begin
"""
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
LLAMA |= {"num_hidden_layers": 3, "vocab_size": 1024, "tie_word_embeddings": True}
BLOCKS, TABLE = 3 * 2048 * (4 * 2048 + 3 * 4096), 1024 * 2048


def tally(command, what):
    return sum(map(int, re.findall(rf"{what} (\d+)", command.err)))


@pytest.mark.slow
def test_each_process_reads_and_keeps_its_half_and_the_checkpoint_resumes_anywhere(
    start, start_two, bases, text, tmp_path, run_at
):
    run = run_at(tmp_path / "run")
    tune = "tune", bases / "llama3", "--data", text, *SETTINGS.split(), "--resting_precision", "fp8", "--shard_weights"
    first, second = (c.ends_with(0) for c in start_two(*tune, "--out", run.path, both=TWO_DEVICES_AND_A_TALLY))
    sizes = {name: array.size for name, array in run.arrays(12).items() if name.startswith("params.")}
    blocks = sum(size for name, size in sizes.items() if re.search(r"\.c_\w+\.weight$", name))
    assert "4 x 1 cpu" in first.out
    assert tally(first, "kept") == tally(second, "kept") == blocks // 2
    assert blocks // 2 < tally(second, "read") <= sum(sizes.values()) - blocks // 2

    together, alone = (run_at(shutil.copytree(run.path, tmp_path / name)) for name in ("together", "alone"))
    for copy in (together, alone):
        shutil.rmtree(copy.checkpoint(10)), shutil.rmtree(copy.checkpoint(12))
    for command in start_two("tune", "--out", together.path, "--resume", both=TWO_DEVICES_AND_A_TALLY):
        command.ends_with(0)
    together.assert_same_as(run, 12)

    assert "1 x 1 cpu" in start("tune", "--out", alone.path, "--resume", "--no_shard_weights").ends_with(0).out
    np.testing.assert_allclose(*([row["loss"] for row in each.rows[1:]] for each in (alone, run)), rtol=1e-3)
    before, mine, theirs = run.arrays(5), alone.arrays(12), run.arrays(12)
    for name in filter(re.compile(r"\.c_\w+\.weight$").search, sizes):
        learnt, apart = (np.linalg.norm(np.float64(arrays[name]) - theirs[name]) for arrays in (before, mine))
        assert apart < 0.1 * learnt, name


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_a_dry_run_needs_only_the_config_and_counts_what_arithmetic_gives(llama):
    plan = jsparse.plan(llama, data_parallel=4, num_processes=2, shard_weights=True, active_fraction=0.25, log=None)
    windows = BLOCKS // 4
    # Each weight goes round twice in one byte, but for the first layer's, which has no dX. The table goes once, in two.
    weights = 2 * BLOCKS - 3 * 2048 * 2048 + 2 * TABLE
    # Muon trades a replica's quarter of the rows out and back, filled up to four strips of 256 columns.
    muon = 2 * 2 * (3 * (5 * 2048 + 2 * 4096) // 4) * 4 * 256
    assert plan.sent == pytest.approx(3 / 4 * (weights + 2 * windows + muon), rel=0.001)
    assert plan.checkpoint == pytest.approx(2 * (BLOCKS + TABLE) + 6 * windows, rel=0.001)
    arrays = (plan.checkpoint + 2 * 2 * windows) / 2
    assert plan.host - 2.5 * 2**30 == pytest.approx(1.025 * arrays, rel=0.001)
    assert plan.fits
    assert [path.name for path in llama.iterdir()] == ["config.json"]


def test_a_dry_run_counts_on_the_cards_fused_attention_whose_memory_follows_the_tokens_alone(llama):
    short, long = (jsparse.plan(llama, batch_size=rows, block_size=2048 // rows, log=None) for rows in (8, 1))
    assert short.card == long.card


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--device_memory 0.2", "The run takes --shard_weights to fit.*It fits"),
        ("--device_memory 0.3 --no_shard_weights --active_fraction 0.25", "It does not fit: .* give --shard_weights"),
    ],
)
def test_tune_shards_the_weights_if_they_do_not_fit_otherwise(llama, capsys, words, said):
    main(["tune", str(llama), "--dry_run", "--data_parallel", "8", "--block_size", "64", *words.split()])
    assert re.search(said, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data_parallel 3", "--data_parallel 3 does not fit"),
        ("--data_parallel 4 --num_processes 3", "--num_processes 3 does not divide the 4 cards"),
        ("--num_processes 0", "--num_processes must be"),
        ("--data_parallel 3 --batch_size 3 --shard_weights", "not 3, but one of 1, 2, 4"),
        ("--shard_weights --method chunks", "neither chunks nor sparse weights"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(refusal, llama, words, message):
    assert message in refusal("tune", llama, "--dry_run", *words.split())


def test_what_needs_whole_matrices_is_refused(refusal, tiny, tmp_path):
    assert "needs whole matrices" in refusal(*tiny, "--out", tmp_path, "--shard_weights", "--optimizer", "muon")
    assert "it or --shard_weights" in refusal(*tiny, "--out", tmp_path, "--shard_weights", "--sample_prompt", "a")
