"""`overwrite` replaces a run, and loses nothing else."""

import shutil

import filelock
import pytest

import jsparse
from jsparse.store.folder import read_record

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 8, "n_head": 2, "block_size": 8, "batch_size": 2, "dropout": 0}
TINY |= {"steps": 2, "val_fraction": 0, "device": "cpu", "data_parallel": 1, "log": None}
RECORDS = [{"text": f"{n} green bottles"} for n in range(12)]


@pytest.mark.slow
def test_a_cell_runs_twice_and_only_the_earlier_runs_own_files_go(unfinished, run_at):
    out = unfinished.path
    theirs = [out / "notes.txt", out / "checkpoints" / "README", out / "wandb" / "their_run", out / "model.safetensors"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(ValueError, match="holds a run; add `resume` to continue it or `overwrite` to replace it"):
        jsparse.train(data=RECORDS, out=out, **TINY)
    jsparse.train(data=RECORDS, out=out, overwrite=True, **TINY)
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert (unfinished.checkpoints, [row["step"] for row in unfinished.rows]) == (["2", "README"], [1, 2])
    assert not (out / "chunks.png").exists() and not list(out.glob("tensorboard/*"))
    assert [path.name for path in out.glob(".*")] == [".jsparse_run.lock"]

    before = unfinished.files
    with pytest.raises(ValueError, match="needs at least"):  # Its other records must not replace the kept tokens.
        jsparse.train(data=RECORDS[:6], out=out, overwrite=True, device_memory=1e-6, **TINY)
    assert unfinished.files == before
    jsparse.train(out=out, resume=True, log=None)  # It has the tokens of its records.


@pytest.mark.slow
def test_a_source_whose_weights_do_not_load_costs_no_run(unfinished, bases, text, tmp_path):
    source, before = shutil.copytree(bases / "gpt2", tmp_path / "source"), unfinished.files
    with (source / "model.safetensors").open("r+b") as file:
        file.seek(-64, 2)
        file.write(b"\xff" * 64)
    with pytest.raises(ValueError, match="not finite"):
        jsparse.tune(source, data=text, out=unfinished.path, overwrite=True, block_size=16, data_parallel=1, log=None)
    assert unfinished.files == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--resume", "--resume continues a run, and --overwrite replaces it"),
        ("--data nowhere", "does not exist"),
        ("--grad_accum 3", "--grad_accum 3 does not divide"),
        ("--data RUN/*.txt", "needs RUN/own.txt as --data"),
        ("--val_data LINK/own.txt", "needs LINK/own.txt as --val_data"),
        ("--tokenizer RUN", "needs RUN as --tokenizer"),
        ("--init_from LINK", "needs LINK as --init_from"),
    ],
)
def test_a_slip_or_a_run_that_the_new_one_needs_is_refused(refusal, unfinished, text, tmp_path, words, message):
    def in_full(template):
        return template.replace("RUN", str(unfinished.path)).replace("LINK", str(tmp_path / "link"))

    shutil.copy(text, unfinished.path / "own.txt")
    (tmp_path / "link").symlink_to(unfinished.path)
    before, flags = unfinished.files, {"--data": text, "--tokenizer": "bytes", "--out": unfinished.path}
    kept = [word for flag, value in flags.items() if flag not in words for word in (flag, value)]
    said = refusal("train", *kept, "--block_size", 16, "--overwrite", *map(in_full, words.split()))
    assert in_full(message) in said
    assert unfinished.files == before


@pytest.mark.slow
def test_a_run_that_another_began_from_stays_as_the_base_of_its_deltas(finished, text, tmp_path, run_at):
    base = run_at(shutil.copytree(finished.path, tmp_path / "base"))
    jsparse.train(init_from=base.path, data=text, out=tmp_path / "next", steps=1, data_parallel=1, log=None)
    before = base.files
    with pytest.raises(ValueError, match="another run began from it, and that run's deltas need it"):
        jsparse.train(data=text, out=base.path, overwrite=True, **TINY)
    assert base.files == before


def test_a_live_run_and_a_folder_that_is_no_run_are_refused(unfinished, text, tmp_path):
    with filelock.FileLock(unfinished.path / ".jsparse_run.lock"), pytest.raises(ValueError, match="live run"):
        jsparse.train(data=text, out=unfinished.path, overwrite=True, **TINY)
    assert read_record(unfinished.path).config.length.steps == 30
    (unfinished.path / "jsparse_run.json").unlink()
    with pytest.raises(ValueError, match="is not a run"):
        jsparse.train(data=text, out=unfinished.path, overwrite=True, **TINY)
    assert unfinished.checkpoints == ["24", "28"]
