"""Runs on records of which a few are longer than the usual row."""

import contextlib
import json

import numpy as np
import pytest

import jsparse
from jsparse.store.folder import read_record
from jsparse.training.trainer import Trainer

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 8, "n_head": 1, "dropout": 0.0, "attention_dropout": 0.0}
TINY |= {"batch_size": 4, "data_parallel": 1, "log_interval": 1, "log": None}
SHORT = [{"prompt": f"{i}+1=", "completion": str(i + 1)} for i in range(8)]
LONG = [{"prompt": "x" * 500, "completion": "long"}]


def test_a_long_record_trains_whole_in_a_step_of_its_own(tmp_path, monkeypatch):
    def watched(self, state, batches, indices):
        steps.append((batches.inputs.shape[1:], int(np.sum(batches.targets >= 0))))
        return take_steps(self, state, batches, indices)

    steps, take_steps = [], Trainer.take_steps
    monkeypatch.setattr(Trainer, "take_steps", watched)
    jsparse.train(data=SHORT + LONG, out=tmp_path, val_fraction=0, **TINY)
    assert steps == [((4, 64), 8), ((1, 512), 5), ((4, 64), 8)]
    config = read_record(tmp_path).config
    assert (config.model.block_size, config.dataset.short_block_size) == (512, 256)


@pytest.mark.slow
def test_such_a_run_resumes_bit_for_bit_and_its_losses_are_those_of_full_rows(tmp_path):
    def stop(row):
        if row["step"] == 2:
            raise InterruptedError

    def untimed(run):
        return [{name: value for name, value in row.items() if name != "tokens_per_second"} for row in run.metrics]

    held_out = [record | {"completion": "no"} for record in SHORT + LONG]
    (file := tmp_path / "held_out.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    settings = TINY | {"data": SHORT + LONG, "val_data": held_out, "epochs": 2, "pack": True, "data_parallel": 2}
    whole = jsparse.train(out=tmp_path / "whole", steps_per_call=2, **settings)
    with contextlib.suppress(InterruptedError):
        jsparse.train(out=tmp_path / "broken", callback=stop, steps_per_call=2, **settings)
    assert untimed(jsparse.train(out=tmp_path / "broken", resume=True, log=None)) == untimed(whole)
    model = jsparse.load(whole.path, step=whole.metrics[-1]["step"])
    for options in ({}, {"block_size": 512}):
        loss = model.evaluate(file, data_parallel=1, **options).loss
        assert loss == pytest.approx(whole.metrics[-1]["val_loss"], rel=1e-5)
