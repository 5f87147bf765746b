"""`wandb`, in its offline mode."""

import json
import socket
import struct
import sys

import pytest

import jsparse

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 8, "batch_size": 2, "log": None}
SETTINGS = TINY | {"data": [{"text": "one two three " * 20}], "steps": 4, "log_interval": 1, "data_parallel": 1}


def records(path):
    """A `.wandb` file is a header and LevelDB's log format. These few records lie in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = path.read_bytes(), 7
    while start < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, start)
        assert kind == 1
        yield Record.FromString(content[start + 7 : start + 7 + length])
        start += 7 + length


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_the_settings_and_every_row_and_nothing_else_reach_wandb_under_one_id_across_a_resume(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "beans"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    data = tmp_path / "counting.txt"
    data.write_text("one two three " * 20)
    settings = SETTINGS | {"data": data, "log": lambda line: print("on the console:", line)}
    with pytest.raises(ZeroDivisionError):
        jsparse.train(out=tmp_path / "run", wandb=True, callback=lambda row: 1 / (row["step"] - 1), **settings)
    run = jsparse.train(out=tmp_path / "run", resume=True, **settings)
    found = [record for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    starts = [record.run for record in found if record.HasField("run")]
    assert len(starts) >= 2
    assert {(start.run_id, start.project, start.display_name) for start in starts} == {
        (starts[0].run_id, "beans", "run")
    }
    assert values(starts[0].config.update)["n_embd"] == 8
    rows = [values(record.history.item) for record in found if record.HasField("history")]
    assert [(row["step"], row["loss"]) for row in rows] == [(row["step"], row["loss"]) for row in run.metrics]
    assert values(starts[0].config.update)["data"] == ["counting.txt"]
    sent = "".join(map(str, found))
    for private in ("on the console", tmp_path.name, sys.prefix, f'"{socket.gethostname()}"'):
        assert private not in sent
    assert not list(run.path.glob("wandb/offline-run-*/files/*"))


@pytest.mark.parametrize("package", ["tensorboard", "wandb"])
def test_a_missing_tracker_is_named_before_anything_is_written(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=f"install jsparse with its {package} extra"):
        jsparse.train(out=tmp_path / "run", **SETTINGS | {package: True})
    assert not (tmp_path / "run").exists()
