"""What `jsparse train` writes, and what it refuses."""

import json
import math
import re
import shlex
import shutil

import filelock
import numpy as np
import pytest

from jsparse.cli.train import _next_command
from jsparse.data.batches import ShuffledEpochs, TextRows
from jsparse.data.tokenizers.loading import load_tokenizer


def test_a_run_learns_and_logs_every_step_with_the_schedule_of_its_true_length(finished):
    rows = finished.rows
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert abs(rows[0]["loss"] - math.log(257)) < 0.5
    assert [row["step"] for row in rows if "val_loss" in row] == [10, 20, 30]
    assert rows[-1]["val_loss"] < rows[9]["val_loss"] < rows[0]["loss"] - 0.5
    cosine = 0.1 + 0.45 * (1 + np.cos(np.pi * np.arange(29) / 29))
    np.testing.assert_allclose([row["lr"] for row in rows], 0.01 * np.append(1, cosine), rtol=1e-5)
    assert [row["active_fraction"] for row in rows] == [1] * 3 + [7 / 18] * 27
    assert all(row["tokens_per_second"] > 0 for row in rows)


def test_an_epochs_loss_is_the_mean_over_its_tokens(finished):
    source = ShuffledEpochs(TextRows(np.zeros(774 - 77, int), 16), 4, seed=42)
    targets = np.array([(source(step).targets >= 0).sum() for step in range(22)]).reshape(2, 11)
    losses = np.array([row["loss"] for row in finished.rows[:22]]).reshape(2, 11)
    ends = [row for row in finished.rows if "epoch" in row]
    assert [(row["epoch"], row["step"]) for row in ends] == [(1, 11), (2, 22)]
    assert targets.min() < targets.max()
    np.testing.assert_allclose([row["epoch_loss"] for row in ends], np.average(losses, 1, targets), rtol=1e-12)


def test_a_log_gets_plain_lines_and_the_folder_gets_plots_and_the_last_checkpoints(finished):
    assert re.search(r"step 30/30  loss \d\.\d{4}  [\d,]+ tokens/s  0:00:00 left\n", finished.printed)
    assert re.search(r"ms a step over 29 steps", finished.printed)
    assert f"{2 * 257 * 16 + 257 + 16 * 16 + 12 * 16**2 + 15 * 16:,} parameters" in finished.printed
    assert "\x1b" not in finished.printed
    assert finished.checkpoints == ["24", "28", "30"]
    assert all((finished.path / name).read_bytes().startswith(b"\x89PNG") for name in ("loss.png", "chunks.png"))
    settings = json.loads((finished.path / "jsparse_run.json").read_text())["settings"]
    assert (settings["vocab_size"], settings["n_embd"], settings["adam_beta2"]) == (257, 16, 0.95)


def test_nothing_compiles_after_the_first_step(finished):
    assert "late:" not in finished.printed


@pytest.mark.slow
def test_odd_relative_paths_and_a_run_inside_its_data_resume_from_anywhere(start, tiny, text, tmp_path, run_at):
    home = tmp_path / "a [b]"
    (home / "my $books; *").mkdir(parents=True)
    shutil.copy(text, home / "my $books; *")
    out = "my $books; */run [red]\x1b[2J"
    flags = ["--epochs", 2, "--warmup_ratio", 1, "--val_fraction", 0.003, "--save_interval", 20]
    first = start("train", *tiny[3:], "--data", "my $books; *", "my*/**/*.txt", "--out", out, *flags, folder=home)
    assert "run [red]\\x1b[2J" in first.ends_with(0).out
    run = run_at(home / out)
    rows = run.untimed_rows
    assert [row["step"] for row in rows] == [1, 2, 4, 8, 10, 13, 20, 26]
    assert rows[-1]["lr"] == pytest.approx(0.01)
    assert 0 < rows[-1]["val_loss"] < 20  # Of a single target.
    shutil.rmtree(run.checkpoint(26))
    assert "Resuming after step 20" in start("train", "--out", run.path, "--resume").ends_with(0).out
    assert run.untimed_rows == rows


def test_a_run_refuses_to_overwrite_another(refusal, standard, unfinished):
    before = unfinished.files
    assert re.search("--resume .* or --overwrite", refusal(*standard, "--out", unfinished.path))
    assert unfinished.files == before


def test_a_run_refuses_a_folder_whose_files_it_would_replace(refusal, standard, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "metrics.jsonl would be lost" in refusal(*standard, "--out", tmp_path, "--resume")
    assert "give a folder" in refusal(*standard, "--out", tmp_path / "metrics.jsonl")
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_run_refuses_the_folder_of_a_live_one(start, refusal, standard, tmp_path):
    hold = "Trainer.begin_compiling = lambda *_, **__: print('held', flush=True) or time.sleep(600)"
    live = start(*standard, "--out", tmp_path, prelude=hold)
    live.wait_until(lambda: live.logs[0].exists() and "held" in live.out)
    assert "live run" in refusal(*standard, "--out", tmp_path, "--resume")
    live.process.kill()
    live.ends_with(-9)
    with filelock.FileLock(tmp_path / ".jsparse_run.lock", blocking=False) as lock:
        assert lock.is_locked


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--n_layer 2", "--n_layer 2 (it was 1)"),
        ("--learning_rate 5e-4", "--learning_rate 0.0005 (it was 0.01)"),
        ("--epochs 3", "--epochs 3.0 (it was unset)"),
        ("--seed 1 --use_rope", "--seed 1 (it was 42), --use_rope True (it was False)"),
        ("--val_fraction 0.3", "--val_fraction 0.3 (it was unset)"),
    ],
)
def test_resuming_with_a_conflicting_setting_names_it(refusal, unfinished, flags, named):
    before = unfinished.files
    assert named in refusal("train", "--out", unfinished.path, "--resume", *flags.split())
    assert unfinished.files == before


def test_resuming_on_other_tokens_is_refused(refusal, unfinished, text, tmp_path):
    (tmp_path / "edited.txt").write_text(text.read_text().replace("green", "brown"))
    assert "edited.txt" in refusal("train", "--out", unfinished.path, "--resume", "--data", tmp_path / "edited.txt")
    words = {"version": "1.0", "model": {"type": "WordLevel", "vocab": {"?": 0, "</s>": 1}, "unk_token": "?"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(words))
    message = refusal("train", "--out", unfinished.path, "--resume", "--tokenizer", tmp_path / "tokenizer.json")
    assert re.search("--tokenizer .* trained with another", message)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--steps 2 --epochs 1", "--steps and --epochs"),
        ("--epochs 1e12", "--epochs"),
        ("--save_interval -1", "--save_interval"),
        ("--vocab_size 300", "--vocab_size"),
        ("--grad_accum 3", "--grad_accum 3 does not divide"),
        ("--active_fraction 0.5", "--chunk_size 64"),
        ("--init_from nowhere", "nowhere: it is no folder or file"),
        ("--coordinator 127.0.0.1:1", "--num_processes and --process_id"),
    ],
)
def test_bad_settings_are_named_and_leave_the_folder_free(refusal, tiny, tmp_path, flags, named, run_at):
    assert named in refusal(*tiny, "--out", tmp_path, *flags.split())
    assert not run_at(tmp_path).files


@pytest.mark.slow
def test_a_run_on_chats_resumes_from_elsewhere_after_its_template_is_gone(start, tiny, text, tmp_path, run_at):
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}
    (tmp_path / "chats.jsonl").write_text((json.dumps(chat) + "\n") * 20)
    template = tmp_path / "t.jinja"
    template.write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    words = ["chats.jsonl" if word == text else word for word in tiny]
    words += ["--chat_template", "t.jinja", "--steps", 3, "--out", "run"]
    send = "before_step(2, lambda state: os.kill(os.getpid(), signal.SIGTERM))"
    start(*words, folder=tmp_path, prelude=send).ends_with(143)
    template.unlink()
    start("train", "--out", tmp_path / "run", "--resume").ends_with(0)
    assert run_at(tmp_path / "run").rows[-1]["step"] == 3


def test_the_next_command_is_a_chat_if_the_model_has_a_template(unfinished):
    run = str(unfinished.path)
    assert _next_command(run, None) == shlex.join(["jsparse", "sample", run])
    load_tokenizer("bytes").with_template("{{ messages[-1].content }}").save(unfinished.path)
    assert _next_command(run, "my_model") == "jsparse chat my_model"
