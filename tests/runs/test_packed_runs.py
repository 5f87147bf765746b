"""Runs and evaluations on packed rows, and on records that are longer than the usual row."""

import json
import shutil

import numpy as np
import pytest

import jsparse
from jsparse.cli.main import main
from jsparse.runs.settings import resolve
from jsparse.store.folder import read_record
from jsparse.training.trainer import Trainer

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 32, "log_interval": 1}
RECORDS = [{"prompt": f"{i} {'+' * (i % 7)}", "completion": str(i * i)} for i in range(24)]
NARROW = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 8, "n_head": 1, "dropout": 0.0, "attention_dropout": 0.0}
NARROW |= {"batch_size": 4, "data_parallel": 1, "log_interval": 1, "log": None}
SHORT = [{"prompt": f"{i}+1=", "completion": str(i + 1)} for i in range(8)]
LONG = [{"prompt": "x" * 500, "completion": "long"}]


def test_a_long_record_trains_whole_in_a_step_of_its_own(tmp_path, monkeypatch):
    def watched(self, state, batches, indices):
        steps.append((batches.inputs.shape[1:], int(np.sum(batches.targets >= 0))))
        return take_steps(self, state, batches, indices)

    steps, take_steps = [], Trainer.take_steps
    monkeypatch.setattr(Trainer, "take_steps", watched)
    jsparse.train(data=SHORT + LONG, out=tmp_path, val_fraction=0, **NARROW)
    assert steps == [((4, 64), 8), ((1, 512), 5), ((4, 64), 8)]
    config = read_record(tmp_path).config
    assert (config.model.block_size, config.dataset.short_block_size) == (512, 256)


@pytest.mark.slow
def test_a_packed_run_with_a_long_record_resumes_bit_for_bit_and_its_losses_are_the_unpacked_ones(tmp_path, run_at):
    held_out, file = [record | {"completion": "no"} for record in SHORT + LONG], tmp_path / "held_out.jsonl"
    file.write_text("\n".join(map(json.dumps, held_out)))
    settings = NARROW | {"data": SHORT + LONG, "val_data": held_out, "epochs": 2, "pack": True, "data_parallel": 2}
    whole = run_at(jsparse.train(out=tmp_path / "whole", steps_per_call=2, save_interval=3, **settings))
    last, cut = whole.rows[-1], run_at(shutil.copytree(whole.path, tmp_path / "cut"))
    shutil.rmtree(cut.checkpoint(last["step"]))
    with pytest.raises(ValueError, match=r"`pack` False \(it was True\)"):
        jsparse.train(out=cut.path, resume=True, pack=False)
    lines = []
    jsparse.train(out=cut.path, resume=True, log=lines.append)
    assert "Resuming after step 3; compiling" in lines
    cut.assert_same_as(whole, last["step"])
    model = jsparse.load(whole.path, step=last["step"])
    for options in ({}, {"block_size": 512}):
        assert model.evaluate(file, data_parallel=1, **options).loss == pytest.approx(last["val_loss"], rel=1e-5)


def test_eval_gives_one_loss_for_records_apart_packed_by_it_and_packed_before(finished, tmp_path, capsys):
    def loss(records, *flags):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        main(["eval", str(finished.path), "--data", str(tmp_path / "a.jsonl"), "--json", "--data_parallel=1", *flags])
        return json.loads(capsys.readouterr().out)["loss"]

    lists = [list(text) for text in (b"green", b"bottles", b"on a", b"wall.", b"30")]
    row = {"input_ids": [id_ for ids in lists for id_ in ids], "seq_lengths": list(map(len, lists))}
    assert loss([row], "--pack") == pytest.approx(loss(lists), rel=1e-5)


@pytest.mark.slow
def test_packed_rows_on_a_mesh_give_the_losses_and_gradients_of_one_record_a_row(tmp_path, capsys):
    settings = TINY | {"data": RECORDS, "val_fraction": 0, "batch_size": 24, "steps": 3, "dropout": 0}
    apart = jsparse.train(out=tmp_path / "apart", data_parallel=1, **settings)
    packed = jsparse.train(
        out=tmp_path / "packed", pack=True, data_parallel=2, tensor_parallel=2, grad_accum=2, **settings
    )
    assert capsys.readouterr().out.count("packed: a step holds 24.0 records") == 1
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([row[name] for row in run.metrics] for run in (packed, apart)), rtol=1e-4)


def test_only_tune_packs_unasked_and_it_keeps_enough_rows_unless_their_length_is_given():
    def packing(tuning, **given):
        data = resolve({"out": "run", **given}, "tune" if tuning else "train").config.dataset
        return data.pack, data.pack_min_rows

    assert [packing(False), packing(True), packing(True, lora=4)] == [(False, 1), (True, 512), (True, 512)]
    assert packing(True, block_size=256) == (True, 1)
