"""Runs and evaluations on packed rows, beside the same on one record a row."""

import contextlib
import json

import numpy as np
import pytest

import jsparse
from jsparse.cli.main import main
from jsparse.runs.settings import resolve

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 32, "log_interval": 1}
RECORDS = [{"prompt": f"{i} {'+' * (i % 7)}", "completion": str(i * i)} for i in range(24)]


def untimed(run):
    return [{name: value for name, value in row.items() if name != "tokens_per_second"} for row in run.metrics]


@pytest.mark.slow
def test_a_packed_run_resumes_bit_for_bit_and_its_validation_loss_is_the_unpacked_one(tmp_path, capsys):
    def stop(row):
        if row["step"] == 2:
            raise InterruptedError

    lines, held_out = [], tmp_path / "held_out.jsonl"
    held_out.write_text("\n".join(json.dumps(record | {"prompt": "?"}) for record in RECORDS))
    settings = TINY | {"data": RECORDS, "val_data": held_out, "pack": True, "batch_size": 2, "epochs": 2}
    settings |= {"data_parallel": 1, "steps_per_call": 1}
    whole = jsparse.train(out=tmp_path / "whole", log=lines.append, **settings)
    with contextlib.suppress(InterruptedError):
        jsparse.train(out=tmp_path / "broken", callback=stop, **settings)
    with pytest.raises(ValueError, match=r"`pack` False \(it was True\)"):
        jsparse.train(out=tmp_path / "broken", resume=True, pack=False)
    assert untimed(jsparse.train(out=tmp_path / "broken", resume=True)) == untimed(whole)
    assert "Resuming after step" in capsys.readouterr().out
    assert f"packed: a step holds {2 * 24 / len(whole.metrics):.1f} records" in lines[0]
    apart = jsparse.load(whole.path).evaluate(held_out, data_parallel=1)
    assert apart.loss == pytest.approx(whole.metrics[-1]["val_loss"], rel=1e-5)


def test_eval_gives_one_loss_for_records_apart_packed_by_it_and_packed_before(finished, tmp_path, capsys):
    def loss(records, *flags):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        main(["eval", str(finished.path), "--data", str(tmp_path / "a.jsonl"), "--json", "--data_parallel=1", *flags])
        return json.loads(capsys.readouterr().out)["loss"]

    lists = [list(text) for text in (b"green", b"bottles", b"on a", b"wall.", b"30")]
    row = {"input_ids": [id_ for ids in lists for id_ in ids], "seq_lengths": list(map(len, lists))}
    assert loss([row], "--pack") == pytest.approx(loss(lists), rel=1e-5)


@pytest.mark.slow
def test_packed_rows_on_a_mesh_give_the_losses_and_gradients_of_one_record_a_row(tmp_path):
    settings = TINY | {"data": RECORDS, "val_fraction": 0, "batch_size": 24, "steps": 3, "dropout": 0}
    apart = jsparse.train(out=tmp_path / "apart", data_parallel=1, **settings)
    packed = jsparse.train(
        out=tmp_path / "packed", pack=True, data_parallel=2, tensor_parallel=2, grad_accum=2, **settings
    )
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([row[name] for row in run.metrics] for run in (packed, apart)), rtol=1e-4)


def test_only_tune_packs_unasked_and_it_keeps_enough_rows_unless_their_length_is_given():
    def packing(tuning, **given):
        data = resolve({"out": "run", **given}, "tune" if tuning else "train").config.dataset
        return data.pack, data.pack_min_rows

    assert [packing(False), packing(True), packing(True, lora=4)] == [(False, 1), (True, 512), (True, 512)]
    assert packing(True, block_size=256) == (True, 1)
