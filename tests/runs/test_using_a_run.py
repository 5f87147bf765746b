"""`jsparse eval`, `sample`, `export` and `info`, `--init_from`, and the files that earlier versions stored."""

import itertools
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from flax import nnx

from jsparse import GPTConfig, load, read_nfv1, write_nfv1
from jsparse.cli.main import main
from jsparse.data.tokenizers.loading import ByteTokenizer, TiktokenTokenizer, load_tokenizer
from jsparse.io.hub_export import write_hub_folder
from jsparse.io.parameters import build_model, stored_shapes
from jsparse.io.tensors import bfloat16
from jsparse.store.sources import open_source

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def exports(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    main(["export", str(finished.path), "--out", str(folder / "model.safetensors")])
    main(["export", str(finished.path), "--format", "nfv1", "--out", str(folder / "model.bin")])
    return {"safetensors": folder / "model.safetensors", "nfv1": folder / "model.bin", "run": finished.path}


def logits_of(run, ids):
    config = open_source(run).model
    model = build_model(config, open_source(run).weights(config), "float32")
    return np.asarray(nnx.jit(lambda model: model(np.array([ids])))(model)[0], np.float64)


def test_eval_gives_the_runs_own_validation_loss(start, finished):
    result = json.loads(start("eval", finished.path, "--json").ends_with(0).out)
    assert result["loss"] == pytest.approx(finished.rows[-1]["val_loss"], rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_eval_of_a_text_is_the_mean_cross_entropy_of_its_tokens(start, finished, tmp_path):
    (tmp_path / "short.txt").write_text("9 green walls")
    ids = [*b"9 green walls", 256]
    expected = -scipy.special.log_softmax(logits_of(finished.path, ids[:-1]), axis=1)[range(13), ids[1:]].mean()
    words = start("eval", finished.path, "--data", tmp_path / "short.txt").ends_with(0).out.split()
    assert words[::2] == ["loss", "perplexity"]
    assert float(words[1]) == pytest.approx(expected, abs=1e-4)


def test_eval_gives_a_huge_perplexity_as_a_power_of_ten(start, finished):
    prelude = "import jsparse.inference.evaluation as evaluation; evaluation.mean_loss = lambda *_: 290.6"
    assert start("eval", finished.path, prelude=prelude).ends_with(0).out == "loss 290.6000  perplexity 1.6e+126\n"


def test_sample_continues_the_prompt_and_prints_no_terminal_escape(start, finished):
    prompt = "\x1b[2J[b] green"
    command = start("sample", finished.path, "--prompt", prompt, "--temperature", 0, "--max_new_tokens", 1)
    likeliest = chr(logits_of(finished.path, list(prompt.encode()))[-1].argmax())
    assert command.ends_with(0).out == f"\\x1b[2J[b] green{likeliest}\n"


def test_the_seed_decides_the_sample(start, finished):
    first, again, other = (
        start("sample", finished.path, "--top_k", 8, "--seed", s).ends_with(0).out for s in (1, 1, 2)
    )
    assert first == again != other


def test_exports_hold_the_checkpoints_weights_without_padding(exports, finished):
    arrays = finished.arrays(30)
    weights = {name.removeprefix("params."): array for name, array in arrays.items() if name.startswith("params.")}
    for tensors in (safetensors.numpy.load_file(exports["safetensors"]), read_nfv1(exports["nfv1"])):
        assert tensors.keys() == weights.keys()
        assert tensors["tok_emb.weight"].shape == tensors["lm_head.weight"].shape == (257, 16)
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(tensor, weights[name][:257])


@pytest.mark.parametrize("kind", ["run", "safetensors", "nfv1"])
def test_init_from_starts_at_the_same_weights(start, tiny, exports, finished, tmp_path, run_at, kind):
    model = tiny[3:] if kind == "nfv1" else ["--batch_size", 4]
    still = ["--steps", 1, "--learning_rate", 1e-30, "--val_fraction", 0]
    start(*tiny[:3], *model, *still, "--init_from", exports[kind], "--out", tmp_path).ends_with(0)
    arrays = run_at(tmp_path).arrays(1)
    for name, array in finished.arrays(30).items():
        if name.startswith("params."):
            np.testing.assert_array_equal(arrays[name], array)


def test_init_from_names_what_does_not_fit(refusal, tiny, exports, tmp_path):
    def refused(origin, *flags):
        return refusal(*tiny, "--out", tmp_path / "run", "--init_from", origin, *flags)

    assert "--n_head 4 (it was 2)" in refused(exports["safetensors"], "--n_head", 4)
    assert "pos_emb.weight is [16, 16] and not [8, 16]" in refused(exports["run"], "--block_size", 8)
    assert "pos_emb.weight is not in the model" in refused(exports["nfv1"], "--use_rope")
    *kept, (lost, _) = read_nfv1(exports["nfv1"]).items()
    write_nfv1(tmp_path / "between.nfv1", dict(kept))
    assert f"between.nfv1 does not fit the model: {lost} is missing" in refused(tmp_path / "between.nfv1")
    for kind in ("nfv1", "safetensors"):
        (tmp_path / f"cut.{kind}").write_bytes(exports[kind].read_bytes()[:-5])
        assert f"cut.{kind} is cut off" in refused(tmp_path / f"cut.{kind}")


def test_commands_say_what_is_wrong_with_a_run_and_replace_no_other_file(refusal, unfinished, text, tmp_path):
    assert "is not a run" in refusal("eval", tmp_path)
    assert "--top_p must" in refusal("sample", unfinished.path, "--top_p", 0)
    assert "is not an export" in refusal("export", unfinished.path, "--out", text, "--format", "safetensors")
    theirs = shutil.copy(Path(__file__).parents[1] / "golden" / "tiny.nfv1", tmp_path)
    assert "is not an export" in refusal("export", unfinished.path, "--out", theirs)
    assert "no format ends in .gguf" in refusal("export", unfinished.path, "--out", tmp_path / "model.gguf")
    shutil.rmtree(unfinished.path / "checkpoints")
    assert "in another folder" in refusal("train", "--out", unfinished.path, "--resume", "--learning_rate", 1e-5)
    assert "no checkpoint yet" in refusal("sample", unfinished.path)
    (unfinished.path / "jsparse_run.json").write_text('{"version": 99}')
    assert "version 99" in refusal("export", unfinished.path, "--out", tmp_path / "model")
    (unfinished.path / "jsparse_run.json").write_text('{"vers')
    assert "jsparse_run.json is damaged" in refusal("train", "--out", unfinished.path, "--resume")


def test_info_names_the_versions_and_devices(capsys):
    main(["info", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["jax"] == jax.__version__
    assert facts["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    assert facts["kernels"] == ("triton" if jax.default_backend() == "gpu" else "xla")


def test_a_stored_run_of_version_1_resumes_to_the_end_that_it_reached_then(start, tmp_path, run_at):
    run = run_at(shutil.copytree(STORED, tmp_path / "stored") / "run_v1")
    rows = run.untimed_rows
    command = start("train", "--out", "run_v1", "--resume", folder=run.path.parent).ends_with(0)
    assert "Resuming after step 2" in command.out
    assert len(rows) == 4
    assert run.untimed_rows == [pytest.approx(row, rel=1e-4) for row in rows]


@pytest.mark.slow
def test_stored_compact_state_resumes_on_two_shards_through_its_next_selection(start, tmp_path, run_at):
    run = run_at(shutil.copytree(STORED, tmp_path / "stored") / "compact_v1")
    rows, words = run.untimed_rows, ["train", "--out", "compact_v1", "--resume", "--tensor_parallel", 2]
    command = start(*words, folder=run.path.parent, prelude="jax.config.update('jax_num_cpu_devices', 2)")
    assert "Resuming after step 2" in command.ends_with(0).out
    assert len(rows) == 6
    assert run.untimed_rows == [pytest.approx(row, rel=1e-3) for row in rows]


@pytest.mark.parametrize("name", ["weights_v1.safetensors", "weights_v1.nfv1"])
def test_stored_exports_of_version_1_hold_the_stored_runs_weights(run_at, name):
    config, arrays = open_source(STORED / "weights_v1.safetensors").model, run_at(STORED / "run_v1").arrays(2)
    assert (config.n_embd, config.weight_tying) == (4, True)
    for tensor, weight in open_source(STORED / name).weights(config).items():
        np.testing.assert_array_equal(weight, arrays[f"params.{tensor}"])


TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TUNING = "--block_size 32 --batch_size 4 --chunk_size 8 --warmup_steps 0 --anneal_steps 0 --val_fraction 0"
COMPACT = "--optimizer_state compact --active_fraction 0.4 --policy random --steps 2 --learning_rate 0.01"
BEGIN, END = 257, 258


def write_base(folder, change=lambda tensors: None):
    """A float32 Llama with more ids than its tokenizer, which puts a token before every text."""
    llama = {"use_rope": True, "use_swiglu": True, "norm": "rms", "use_bias": False, "use_head_bias": False}
    config, rng = GPTConfig(260, 4096, 1, 2, 16, swiglu_intermediate_size=32, **llama), np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape).astype("float32") for name, shape in stored_shapes(config).items()}
    change(tensors)
    content = json.loads(ByteTokenizer().hub_files()["tokenizer.json"])
    for token, id_ in (("<s>", BEGIN), ("<end>", END)):
        content["model"]["vocab"][token] = id_
        content["added_tokens"].append(content["added_tokens"][0] | {"content": token, "id": id_})
    frame = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<s>": {"id": "<s>", "ids": [BEGIN], "tokens": ["<s>"]}}
    pair = [*frame, {"Sequence": {"id": "B", "type_id": 0}}]
    content["post_processor"] = {"type": "TemplateProcessing", "single": frame, "pair": pair, "special_tokens": special}
    files = {"tokenizer.json": json.dumps(content).encode()}
    write_hub_folder(folder, tensors, config, files, begin_id=BEGIN, stop_ids=[256])
    return folder


def bits(tensors):
    return {name: (tensor.dtype.name, tensor.tobytes()) for name, tensor in tensors.items()}


def checkpoint_bits(run, step):
    return bits({n.removeprefix("params."): a for n, a in run.arrays(step).items() if n.startswith("params.")})


@pytest.fixture(scope="module")
def tuned(start, tmp_path_factory):
    """A folder with a `run` that fine-tuned `base` on chats, and its exports. `base` has since become `moved`."""
    folder = tmp_path_factory.mktemp("tuned")
    write_base(folder / "base")
    turns = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n + 1}"}] for n in range(8)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    (folder / "template").write_text(TEMPLATE)
    words = f"train --init_from base --data chats.jsonl --chat_template template --out run {TUNING} {COMPACT}"
    start(*words.split(), folder=folder).ends_with(0)
    for kind in ("hf", "delta", "safetensors"):
        main(["export", str(folder / "run"), "--format", kind, "--out", str(folder / kind)])
    (folder / "base").rename(folder / "moved")
    return SimpleNamespace(folder=folder, words=words.split(), base=str(folder / "moved"))


@pytest.mark.parametrize("kind", ["run", "hf", "delta", "safetensors"])
def test_every_export_of_a_tuned_run_gives_its_weights_bit_for_bit_and_its_tokenizer(tuned, run_at, kind):
    origin, base = tuned.folder / kind, tuned.base if kind == "delta" else None
    source = open_source(origin, base)
    model, name, pretrained = source.model, source.own_tokenizer, source.is_pretrained
    weights, tokenizer = dict(source.weights()), load_tokenizer(name)
    if kind in ("hf", "safetensors"):  # They have the bits of the float32 base that the run rounded away.
        assert {tensor.dtype.name for tensor in weights.values()} == {"float32"}
        weights |= {name: tensor.astype(bfloat16()) for name, tensor in weights.items() if tensor.ndim == 2}
    assert bits(weights) == checkpoint_bits(run_at(tuned.folder / "run"), 2)
    assert (model.vocab_size, model.positions, pretrained) == (260, 4096, kind != "run")
    assert (tokenizer.chat_template, tokenizer.begin_of_text, tokenizer.stop_ids) == (TEMPLATE, BEGIN, (256, END))


def test_a_delta_leaves_out_what_the_base_has_and_a_folder_names_its_stop_ids(tuned):
    stored = safetensors.numpy.load_file(tuned.folder / "delta")
    rows = sum(tensor.size for name, tensor in stored.items() if name.startswith("rows/") and tensor.ndim == 2)
    assert 0 < rows < 0.5 * (64 * 16 + 3 * 32 * 16)
    assert b"pre_tokenizer" in (tuned.folder / "safetensors").read_bytes()
    assert b"pre_tokenizer" not in (tuned.folder / "delta").read_bytes()
    ids = json.loads((tuned.folder / "hf" / "generation_config.json").read_text())
    assert ids == {"bos_token_id": BEGIN, "eos_token_id": [256, END]}


def test_nfv1_widens_a_tuned_run(tuned, run_at, tmp_path):
    main(["export", str(tuned.folder / "run"), "--out", str(tmp_path / "model.nfv1")])
    arrays = run_at(tuned.folder / "run").arrays(2)
    for name, tensor in read_nfv1(tmp_path / "model.nfv1").items():
        np.testing.assert_array_equal(tensor, arrays[f"params.{name}"][:260].astype("float32"))


def test_a_run_resumes_by_its_first_command_though_its_origin_is_gone(start, tuned):
    assert "has finished" in start(*tuned.words, "--resume", folder=tuned.folder).ends_with(0).out


def test_a_run_from_a_delta_begins_at_its_weights_and_shares_its_base(start, tuned, run_at, tmp_path):
    origin = ["--init_from", tuned.folder / "delta", "--base", tuned.base, "--data", tuned.folder / "chats.jsonl"]
    still = "--optimizer_state full --active_fraction 1 --steps 1 --learning_rate 1e-30"
    start("train", *origin, *TUNING.split(), *still.split(), "--out", tmp_path / "run").ends_with(0)
    first = {n: a.astype("float32") for n, a in run_at(tuned.folder / "run").arrays(2).items() if "params." in n}
    main(["export", str(tmp_path / "run"), "--out", str(delta := tmp_path / "second.delta")])
    weights = open_source(delta).weights()
    assert bits(weights) == checkpoint_bits(run_at(tmp_path / "run"), 1)
    assert bits({f"params.{name}": tensor for name, tensor in weights.items()}) == bits(first)
    assert safetensors.numpy.load_file(delta).keys() == safetensors.numpy.load_file(tuned.folder / "delta").keys()


def test_a_base_that_has_moved_or_changed_is_refused_until_it_is_pointed_to(refusal, tuned, finished, tmp_path):
    export = ["export", str(tuned.folder / "run"), "--out", str(tmp_path / "new.delta")]
    changed = write_base(tmp_path / "changed", lambda tensors: tensors["ln_f.weight"].fill(1))
    assert "with --base" in refusal(*export)
    assert "its weights have changed" in refusal(*export, "--base", changed)
    assert "--base can point to" in refusal("sample", tuned.folder / "delta")
    assert "is not a delta" in refusal("sample", tuned.base, "--base", changed)
    assert "base is not known" in refusal("export", finished.path, *export[2:])
    assert not (tmp_path / "new.delta").exists()
    main([*export, "--base", tuned.base])
    assert open_source(tmp_path / "new.delta").is_pretrained


def test_a_model_that_lacks_something_says_what_to_give(refusal, tuned, finished, exports, text, tmp_path):
    (write_base(tmp_path / "bare") / "tokenizer.json").unlink()
    train = ["train", "--data", text, "--out", tmp_path / "run", "--init_from"]
    assert "with --tokenizer" in refusal(*train, tmp_path / "bare")
    assert "with --tokenizer" in refusal("sample", tmp_path / "bare")
    assert "and its tokenizer 259" in refusal(
        "sample", Path(__file__).parents[1] / "pretrained/gpt2", "--tokenizer", tuned.base
    )
    assert "4096 positions" in refusal(*train, tuned.base, "--block_size", 5000)
    assert "give --data" in refusal("eval", tuned.base)
    assert "give --parse_special_tokens" in refusal("sample", tuned.folder / "hf", "--prompt", "u:hi<end>a:")
    assert "give --prompt" in refusal("sample", tuned.base, "--chat")
    assert "does not say what model" in refusal("sample", exports["nfv1"])
    assert "--use_head_bias True" in refusal("export", finished.path, "--format", "hf", "--out", tmp_path / "hf")
    assert "is not an export" in refusal("export", finished.path, "--out", tmp_path / "bare" / "model.safetensors")
    swapped = {"pat_str": ".", "mergeable_ranks": {bytes([255 - i]): i for i in range(256)}, "special_tokens": {}}
    TiktokenTokenizer("other", **swapped).save(tmp_path / "other")
    assert "another --tokenizer" in refusal(*train, tuned.base, "--tokenizer", tmp_path / "other")


def test_eval_of_a_hugging_face_folder_is_the_cross_entropy_of_the_answer(start, tuned, tmp_path):
    (tmp_path / "one.jsonl").write_text((tuned.folder / "chats.jsonl").read_text().splitlines()[0])
    ids = [*b"u:0?", END, *b"a:1", END]
    logits = logits_of(tuned.folder / "hf", ids[:-1])
    expected = -scipy.special.log_softmax(logits[-2:], axis=1)[[0, 1], ids[-2:]].mean()
    command = start("eval", tuned.folder / "hf", "--data", tmp_path / "one.jsonl", "--json").ends_with(0)
    assert json.loads(command.out)["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "prompt", "printed"),
    [
        (["--chat"], [*b"u:hi", END, *b"a:"], "o\n"),
        ([], [BEGIN, *b"hi"], "hio<end>k\n"),
        (["--prompt", "<s>u:<end>", "--parse_special_tokens"], [BEGIN, *b"u:", END], "<s>u:<end>o<end>k\n"),
        (["--prompt", "u:<end>", "--special_tokens_as_text"], [BEGIN, *b"u:<end>"], "u:<end>o<end>k\n"),
    ],
)
def test_a_chat_stops_at_the_end_of_its_turn_and_a_text_at_its_own(tuned, monkeypatch, capsys, flags, prompt, printed):
    def generate(model, prompts, sampler, seeds, max_new_tokens, stop_ids, on_token):
        assert (prompts, model.config.block_size) == ([prompt], 4096)
        return [list(itertools.takewhile(lambda id_: id_ not in stop_ids, [*b"o", END, *b"k", 256, *b"!"]))]

    monkeypatch.setattr("jsparse.models.sampling.generate", generate)
    monkeypatch.setattr("jsparse.cli.compile_cache.keep_compiled_steps", lambda: None)
    main(["sample", str(tuned.folder / "delta"), "--base", tuned.base, "--prompt", "hi", *flags])
    assert capsys.readouterr().out == printed


def test_neither_an_export_nor_a_run_takes_the_place_of_a_model(tuned, tmp_path, refusal):
    model, run = (shutil.copytree(tuned.folder / name, tmp_path / name) for name in ("hf", "run"))
    base = json.loads((run / "jsparse_base.json").read_text())
    (run / "jsparse_base.json").write_text(json.dumps(base | {"name": str(model)}))
    assert "the run's own base" in refusal("export", run, "--format", "hf", "--out", model)
    assert "holds a model" in refusal("train", "--data", tuned.folder / "chats.jsonl", "--out", model)


def test_a_damaged_record_of_the_base_does_not_stop_an_export_to_a_new_file(tuned, tmp_path, refusal):
    run = shutil.copytree(tuned.folder / "run", tmp_path / "run")
    (run / "jsparse_base.json").write_text("{")
    assert "jsparse_base.json is damaged" in refusal("export", run, "--out", tmp_path / "model.delta")
    for folder, name in ((run, "saved"), (tuned.folder / "run", "sound")):
        main(["export", str(folder), "--out", str(tmp_path / f"{name}.nfv1")])
    assert (tmp_path / "saved.nfv1").read_bytes() == (tmp_path / "sound.nfv1").read_bytes()


def test_a_loaded_delta_exports_as_its_run_does_and_keeps_its_base(tuned, tmp_path):
    delta = load(tuned.folder / "delta", base=tuned.base)
    for kind, file in (("delta", ""), ("safetensors", ""), ("hf", "model.safetensors")):
        folders = delta.export(tmp_path / kind, kind).path, tuned.folder / kind
        ours, theirs = (bits(safetensors.numpy.load_file(folder / file)) for folder in folders)
        assert ours == theirs
    assert open_source(tmp_path / "delta").is_pretrained
    with pytest.raises(ValueError, match="the delta's own base"):
        delta.export(tuned.base, "hf")
