"""Gives each parser damaged input, under caps on time and memory. It may read it, or refuse it with a `ValueError`.

python tests/fuzz.py [--cases N] [--first SEED] [TARGET ...]
"""

import argparse
import csv
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import safetensors
import safetensors.numpy

from jsparse.config.data import DataConfig
from jsparse.data.chat.worker import CappedWriter
from jsparse.data.dataset import load_dataset
from jsparse.data.in_memory import as_paths
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.hub_config import hub_settings, parse_config
from jsparse.store.folder import read_record
from jsparse.store.metrics import LossCurve, read_rows
from jsparse.store.sources import open_source

TESTS, SECONDS, BYTES = Path(__file__).parent, 10, 4 * 2**30
CHATS, STORED = TESTS / "data" / "chats", TESTS / "store" / "stored"
NUMBERS = [0, 1, -1, 2, -100, 0.5, 1e-320, 1e308, 10**6, 2**31, 2**62, 10**400, float("nan"), float("inf")]
TEXTS = ["", " ", "\0", "\ud800", "assistant", "tool", "<think>", "{", "[1]", "[" * 3000, "x" * 5000]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [{}]]
ASK, CALL = {"role": "user", "content": "Why?"}, {"name": "f", "arguments": '{"a": 1}'}
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
RECORDS = [
    {"text": "Some words."},
    {"prompt": "Why?", "completion": " So.", "label": True},
    {"prompt": [ASK], "completion": [{"role": "assistant", "content": [{"type": "text", "text": "So."}]}]},
    {"instruction": "Say", "input": "it", "output": "So.", "system": "Be brief.", "history": [["a", "b"]]},
    {
        "messages": [ASK, {"role": "assistant", "content": "So.", "reasoning": "Hm.", "weight": 1}],
        "chat_template_kwargs": {"a": 1},
    },
    {
        "messages": [
            ASK,
            {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
            {"role": "assistant", "content": "So."},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    {"messages": [ASK, {"role": "assistant", "content": None, "function_call": CALL}], "functions": [TOOL]},
    {
        "conversations": [{"from": "human", "value": "Why?"}, {"from": "function_call", "value": json.dumps(CALL)}],
        "tools": json.dumps([TOOL]),
    },
    {"instruction": "Say", "context": "it", "response": 2.5, "system_prompt": "Be brief.", "kto_tag": True},
    {
        "messages": [ASK, {"role": "assistant", "content": "<think>Hm.</think>So.", "loss_weight": 1}] * 2,
        "input": "Why?",
    },
    {"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3, 4], "attention_mask": [1, 1, 1, 0]},
    {"input_ids": [1, 2, 3, 4], "completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2], "position_ids": [0, 1, 0, 1]},
]
ANY_TURN = "{% for m in messages %}{{ m.role }}: {{ m|tojson }}{{ eos_token }}{% endfor %}{{ tools|tojson }}"


def parts(value):
    yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts(part)


def mutated(value, rng, others=()):
    """A copy in which a few parts are odd, missing, doubled, or taken from elsewhere in it or in `others`."""
    value, pool = json.loads(json.dumps(value)), list(parts([value, *others]))
    for _ in range(rng.choice([1, 1, 2, 3])):
        holders = [part for part in parts(value) if isinstance(part, dict | list) and part]
        if not holders:
            break
        (holder,) = rng.choices(holders, [min(len(part), 30) for part in holders])
        key, how = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder))), rng.random()
        if how < 0.15:
            del holder[key]
        elif how < 0.3 and isinstance(holder, dict):
            donor = rng.choice([part for part in pool if isinstance(part, dict) and part])
            holder[key] = json.loads(json.dumps(donor[key := rng.choice(list(donor))]))
        else:
            holder[key] = json.loads(json.dumps(rng.choice(ODD if how < 0.8 else pool)))
    return value


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = (rng.randrange(len(content) + 1) for _ in range(2))
        new = [
            b"",
            rng.randbytes(1),
            b"\xff\xff\xff\x7f",
            content[other : other + 20],
            rng.choice(b'"\n,[{\\\0').to_bytes(),
        ]
        piece = rng.choice(new)
        content[at : at + rng.choice([len(piece), len(piece), 0, 10**9])] = piece
    return bytes(content)


def some_records(rng):
    return [record := rng.choice(RECORDS), mutated(record, rng, RECORDS), record]


def read_data(path, rng):
    (template := path.with_name("any.jinja")).write_text(ANY_TURN)
    template = rng.choice([None, str(template), str(CHATS / "thinking.jinja"), str(CHATS / "tagged.jinja")])
    switches = {name: rng.random() < 0.3 for name in ("skip_bad_records", "parse_special_tokens", "pack")}
    data = load_dataset(DataConfig((str(path),), "bytes", chat_template=template, val_fraction=0.5, **switches), 512)
    data.train.take([0])
    "".join(data.notes).encode()


def records(rng, folder):
    (path := folder / "a.jsonl").write_text("\n".join(map(json.dumps, some_records(rng))))
    read_data(path, rng)


def in_memory(rng, folder):
    read_data(Path(shutil.copy(as_paths(some_records(rng), "data")[0], folder / "a.jsonl")), rng)


def json_text(rng, folder):
    rows = [rng.choice(RECORDS)] * 3
    text = rng.choice([json.dumps(rows), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))])
    (path := folder / "a.json").write_bytes(damaged(text.encode(rng.choice(["utf-8", "utf-8", "utf-16"])), rng))
    read_data(path, rng)


def table(rng, folder):
    rows, text, (ending, mark) = some_records(rng), io.StringIO(), rng.choice(["c,", "c;", "t\t"])
    cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
    csv.writer(text, delimiter=mark).writerows([list(rows[0]), *cells])
    content = text.getvalue().encode(errors="replace")
    (path := folder / f"a.{ending}sv").write_bytes(damaged(content, rng) if rng.random() < 0.6 else content)
    read_data(path, rng)


def arrow(rng, folder):
    try:
        rows = pyarrow.Table.from_pylist(some_records(rng)[1:2] * 3)
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        rows = pyarrow.Table.from_pylist([rng.choice(RECORDS)] * 3)
    writers = [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_stream, pyarrow.ipc.new_file]
    path = folder / ("a.arrow" if (kind := rng.randrange(3)) else "a.parquet")
    try:
        with writers[kind](path, rows.schema) as writer:
            writer.write_table(rows)
    except pyarrow.ArrowException:
        return
    if rng.random() < 0.8:
        path.write_bytes(damaged(path.read_bytes(), rng))
    read_data(path, rng)


def card(rng, folder):
    files = [{"split": "train", "path": ["*.jsonl"]}, {"split": "validation", "path": "**/b.jsonl"}]
    configs = mutated([{"config_name": "a", "default": True, "data_dir": "d", "data_files": files}], rng)
    (inside := folder / "set" / "d").mkdir(parents=True, exist_ok=True)
    for name in "ab":
        (inside / f"{name}.jsonl").write_text(json.dumps({"text": name * 2}))
    (inside.parent / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    read_data(inside.parent, rng)


def config(rng, folder):
    configs = [json.loads(path.read_text()) for path in sorted(TESTS.glob("pretrained/**/config.json"))]
    values = rng.choice(configs)
    number = rng.choice([name for name, value in values.items() if type(value) in (int, float)])
    values = mutated(values, rng, configs) if rng.random() < 0.5 else values | {number: rng.choice(NUMBERS)}
    model = parse_config(values)[1]
    rotaries = filter(None, map(model.rotary, range(model.n_layer)))
    assert all(0 <= each < float("inf") for rotary in rotaries for each in rotary.frequencies)
    hub_settings(model)


def tokenizer(rng, folder):
    shutil.copytree(CHATS / rng.choice(["byte_level", "metaspace"]), folder, dirs_exist_ok=True)
    more = {
        "added_tokens_decoder": {"0": {"content": "<end>", "special": True, "normalized": False}},
        "extra_special_tokens": {"eot_token": "<end>"},
        "chat_template": [{"name": name, "template": ANY_TURN} for name in ("default", "tool_use")],
    }
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {name: value for name, value in more.items() if rng.random() < 0.5}
    (folder / "tokenizer_config.json").write_text(json.dumps(mutated(settings, rng)))
    (folder / "special_tokens_map.json").write_text(json.dumps(mutated({"pad_token": {"content": "<end>"}}, rng)))
    loaded = load_tokenizer(folder)
    loaded.encode_chat([ASK]), loaded.stop_ids, loaded.hub_files()


def template(rng, folder):
    source = damaged(rng.choice(sorted(CHATS.glob("*.jinja"))).read_bytes(), rng).decode(errors="replace")
    CappedWriter(source, {"eos_token": "."}, "(<s>)").call(
        "prompt", [ASK, {"role": "assistant", "content": "So."}, ASK]
    )


def export(rng, folder):
    with safetensors.safe_open(STORED / "checksums_v1.safetensors", "numpy") as file:
        entries = {name: json.loads(text) for name, text in sorted(file.metadata().items())}
    entries = mutated(entries if rng.random() < 0.5 else {"jsparse": entries["jsparse"]}, rng)
    tensors, path = safetensors.numpy.load_file(STORED / "checksums_v1.safetensors"), folder / "m.safetensors"
    safetensors.numpy.save_file(tensors, path, {name: json.dumps(entry) for name, entry in entries.items()})
    source = open_source(path)
    if source.model is not None:
        _ = source.own_tokenizer  # The property unpacks it.
        dict(source.weights())


def adapter(rng, folder):
    with zipfile.ZipFile(TESTS / "pretrained" / "adapters.zip") as archive:
        name = rng.choice(["patterns", "dora", "own_rows", "tied_pairs", "biases", "one_block"])
        settings = json.loads(archive.read(f"{name}/adapter_config.json"))
        tensors = safetensors.numpy.load(archive.read(f"{name}/adapter_model.safetensors"))
    base, key = TESTS / "pretrained" / settings["base_model_name_or_path"], rng.choice(sorted(tensors))
    if rng.random() < 0.7:
        settings = mutated(settings, rng)
    else:
        tensor = tensors.pop(key)
        key = rng.choice([key, damaged(key.encode(), rng).decode(errors="replace")])
        tensors[key] = rng.choice([tensor, tensor[:1], tensor[:0], tensor.reshape(-1), tensor.sum(), tensor > 0])[...]
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    dict(open_source(folder, base).weights())


def run_record(rng, folder):
    record = json.loads((STORED / rng.choice(["window_v2", "lora_v2"]) / "jsparse_run.json").read_text())
    (folder / "jsparse_run.json").write_text(json.dumps(mutated(record, rng)))
    sorted(set(read_record(folder).objects))


def metrics(rng, folder):
    rows = [{"step": step, "loss": step**2 + 1.0, "val_loss": 3.0 + step} for step in range(4)]
    content = "\n".join(map(json.dumps, mutated(rows, rng))).encode()
    (folder / "metrics.jsonl").write_bytes(damaged(content, rng) if rng.random() < 0.3 else content)
    for row in (rows := read_rows(folder)):
        json.dumps(row, allow_nan=False)
    LossCurve(rows).advice(3, [1, 2, 3])


OF_DATA = records, in_memory, json_text, table, arrow, card
TARGETS = {
    target.__name__: target for target in (*OF_DATA, config, tokenizer, template, export, adapter, run_record, metrics)
}


def work(name, seeds, current, findings, scratch):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    warnings.simplefilter("ignore")
    for current.value in seeds:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            os.environ |= {"JSPARSE_CACHE_DIR": f"{folder}/cache", "JSPARSE_OFFLINE": "1"}
            try:
                TARGETS[name](random.Random(current.value), Path(folder))
            except Exception as error:
                *_, last = frames = traceback.extract_tb(error.__traceback__)
                # One that a library raised does not say which file is at fault.
                refused = "jsparse" in Path(last.filename).parts and "raise" in last.line
                if not (refused and isinstance(error, ValueError)):
                    findings.value += 1
                    *_, ours = (frame for frame in frames if "site-packages" not in frame.filename)
                    print(f"{name} {current.value}: {ours.name}:{ours.lineno} {error!r:.150}", flush=True)


def fuzz(name, seeds):
    """The number of findings. A case that ends its process is one, and the others go on in a new process."""
    context = multiprocessing.get_context("fork")
    current, findings = context.Value("q"), context.Value("q")
    while seeds:
        with tempfile.TemporaryDirectory() as scratch:
            (process := context.Process(target=work, args=(name, seeds, current, findings, scratch))).start()
            process.join()
        if process.exitcode:
            findings.value += 1
            print(f"{name} {current.value}: ended with {process.exitcode}", flush=True)
        seeds = range(current.value + 1, seeds.stop)
    return findings.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    options = parser.parse_args()
    found = sum(fuzz(name, range(options.first, options.first + options.cases)) for name in options.targets)
    print(f"{found} findings in {options.cases} cases for each of {len(options.targets)} parsers")
    sys.exit(bool(found))
