"""The stored samples, tiny base models, and helpers that the tests of stored models share."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from jsparse import GPTConfig
from jsparse.cli.main import main
from jsparse.data.tokenizers.loading import ByteTokenizer
from jsparse.io.hub_export import write_hub_folder
from jsparse.io.parameters import stored_shapes
from jsparse.io.tensors import bfloat16
from jsparse.store.sources import open_source

STORED = Path(__file__).parent / "stored"
PRETRAINED = Path(__file__).parents[1] / "pretrained"
ONE_CPU = {"device": "cpu", "data_parallel": 1, "log": None}
ON_ONE_CPU = ["--device", "cpu", "--data_parallel", "1"]

LLAMA_TRAITS = {"norm": "rms", "use_rope": True, "use_bias": False, "use_swiglu": True, "use_head_bias": False}
LLAMA = GPTConfig(260, 4096, 1, 2, 16, swiglu_intermediate_size=32, **LLAMA_TRAITS)
BEGIN, END = 257, 258
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PIECES = b"\xff a stand-in"


def write_base(folder, dtype="float32", change=lambda name, tensor: tensor, template=None):
    """Write a Llama with more ids than its tokenizer, which reads bytes and puts a token before every text."""
    rng = np.random.default_rng(0)
    tensors = {n: change(n, rng.normal(0, 0.3, shape)).astype(dtype) for n, shape in stored_shapes(LLAMA).items()}
    content = json.loads(ByteTokenizer().hub_files()["tokenizer.json"])
    for token, id_ in (("<s>", BEGIN), ("<end>", END)):
        content["model"]["vocab"][token] = id_
        content["added_tokens"].append(content["added_tokens"][0] | {"content": token, "id": id_})
    frame = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}}
    pair = [*frame, {"Sequence": {"id": "B", "type_id": 0}}]
    content["post_processor"] = {"type": "TemplateProcessing", "single": frame, "pair": pair, "special_tokens": special}
    files = {"tokenizer.json": json.dumps(content).encode(), "tokenizer.model": PIECES}
    if template is not None:
        files["chat_template.jinja"] = template.encode()
    write_hub_folder(folder, tensors, LLAMA, files, begin_id=BEGIN, stop_ids=[256])
    return folder


def export(source, out, *flags):
    """Run `jsparse export` in this process."""
    main(["export", str(source), "--out", str(out), *map(str, flags)])
    return out


def bits(tensors):
    return {name: (tensor.dtype.name, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def weights_of(source, base=None):
    return dict(open_source(source, base).own_weights())


def tensors_in(path):
    """Read a safetensors file, or a folder that has one, without the package's own code."""
    bfloat16()
    return safetensors.numpy.load_file(path / "model.safetensors" if path.is_dir() else path)


def checkpoint_weights(run, step):
    return {name.removeprefix("params."): array for name, array in run.arrays(step).items() if name[:7] == "params."}
