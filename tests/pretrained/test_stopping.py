"""A model's end ids, the ids that only it or only its tokenizer has, and the tokens that it never learnt."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jsparse
from jsparse import GPTConfig
from jsparse.config.methods import LoRA
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Batch
from jsparse.io.hub_export import write_hub_folder
from jsparse.io.hub_model import HubModel
from jsparse.io.parameters import build_model, padded, stored_shapes
from jsparse.io.tensors import bfloat16
from jsparse.names import named_leaves
from jsparse.ops.cross_entropy import Patch, cross_entropy
from jsparse.runs.unlearnt_tokens import unlearnt, with_tuned_rows
from jsparse.tasks.language import LanguageTask
from jsparse.training.loop import advance
from jsparse.training.trainer import Trainer

WORDS = "abcdefgh"
SPECIAL = ["<eos>", "<end>", "<spare 1>", "<spare 2>"]
EOS, END, ROWS = 8, 9, 12
TEMPLATE = "{% for m in messages %}{{ m.content + ('<end>' if m.role == 'assistant' else 'h') }}{% endfor %}"
CHATS = [{"messages": [{"role": "user", "content": w}, {"role": "assistant", "content": "bc"}]} for w in "adefg" * 2]
QUICK = {"batch_size": 4, "val_fraction": 0, "data_parallel": 1, "block_size": 8, "pack": False}


def write_tokenizer(folder, added=()):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokens = [{"id": EOS + i, "content": t, "special": t in SPECIAL, **flags} for i, t in enumerate([*SPECIAL, *added])]
    model = {"type": "BPE", "vocab": {word: id_ for id_, word in enumerate(WORDS)}, "merges": []}
    content = {"version": "1.0", "added_tokens": tokens, "model": model, "decoder": {"type": "Fuse"}}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_base(folder, *, rows=ROWS, tied=True, added=(), generation=None):
    """A Llama in which `<end>` and the spare tokens have one and the same row."""
    llama = {"use_rope": True, "use_swiglu": True, "norm": "rms", "use_bias": False, "use_head_bias": False}
    config, rng = GPTConfig(rows, 64, 1, 2, 16, weight_tying=tied, **llama), np.random.default_rng(0)
    tensors = {n: (rng.normal(0, 0.3, s) + (len(s) == 1)).astype(bfloat16()) for n, s in stored_shapes(config).items()}
    for table in config.tables:
        tensors[f"{table}.weight"][END:ROWS] = tensors[f"{table}.weight"][END]
    write_hub_folder(folder, tensors, config, {}, begin_id=None, stop_ids=[EOS])
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return write_tokenizer(folder, added)


def test_sampling_draws_no_id_that_the_tokenizer_lacks(tmp_path, monkeypatch):
    model, drawn = jsparse.load(write_base(tmp_path / "base", rows=100)), []
    monkeypatch.setattr(model.tokenizer, "decode", lambda ids: drawn.extend(ids) or "")
    model.generate(["a"] * 8, temperature=50, max_new_tokens=20)
    assert set(drawn) == set(range(ROWS)) - {EOS}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_every_end_id_stops_a_sample(file, tmp_path):
    folder, settings = write_base(tmp_path / "base"), {"temperature": 50, "max_new_tokens": 20}
    assert "c" in "".join(jsparse.load(folder).generate(["a"] * 8, **settings))
    (folder / "generation_config.json").write_text("{}")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"eos_token_id": [2, 3]}))
    model = jsparse.load(folder, tokenizer=write_tokenizer(tmp_path / "other"))
    written = "".join(model.generate(["a"] * 8, **settings) + model.chat([CHATS[0]["messages"][:1]] * 8, **settings))
    assert written
    assert not any(token in written.replace("<end>", "") for token in ("c", "d", "<eos>"))


@pytest.mark.parametrize("generation", [[], {"eos_token_id": "2"}, {"eos_token_id": [1.5]}])
def test_damaged_settings_for_generation_are_named(generation, tmp_path):
    with pytest.raises(ValueError, match=r"base: (.*generation_config.json is damaged|eos_token_id is)"):
        jsparse.load(write_base(tmp_path / "base", generation=generation))


def test_a_token_past_the_models_ids_is_refused_only_where_it_is_used(tmp_path):
    folder = write_base(tmp_path / "base", added=["<plot>"])
    model, refusal = jsparse.load(folder), "needs the token '<plot>' of id 12, and the model has only 12 ids"
    assert model.tokenizer.vocab_size == ROWS + 1
    for use in (
        lambda: model.generate("a<plot>"),
        lambda: model.evaluate([{"text": "a<plot>b"}]),
        lambda: jsparse.tune(folder, data=[{"input_ids": [0, 12, 1]}], out=tmp_path / "run", log=None, **QUICK),
    ):
        with pytest.raises(ValueError, match=refusal):
            use()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<plot>"}')
    with pytest.raises(ValueError, match=refusal):
        jsparse.load(folder)


def test_twins_and_rows_at_zero_or_at_the_mean_are_unlearnt():
    rng = np.random.default_rng(0)
    table = rng.normal(3, 1, (5000, 64))
    table[[1, 2, 4500]] = table[1] + rng.normal(0, 0.02, (3, 64))
    table[3], table[4], table[5] = 0, table.mean(axis=0), table[6]
    assert unlearnt(table, range(20)) == [1, 2, 3, 4]


def test_a_patched_head_has_the_loss_and_gradients_of_the_changed_one():
    rng, rows, targets = np.random.default_rng(0), np.array([2, 5, 7]), np.array([2, 5, 0, -1, 2, 6, 1, 3])
    hidden, weight, change = (rng.normal(size=(n, 4)).astype("float32") for n in (8, 7, 3))

    def ours(hidden, change):
        return cross_entropy(
            hidden, weight, jnp.zeros(7), targets, max_bytes=60, softcap=2.0, patch=Patch(rows, change)
        )

    def plain(hidden, change):
        logits = 2 * jnp.tanh(hidden @ jnp.asarray(weight).at[rows[:2]].add(change[:2]).T / 2)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, 7)).sum()

    got, want = (jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, change) for loss in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_on_a_mesh_tuned_rows_get_the_gradient_that_the_whole_table_would(tied, tmp_path):
    hub, ids = HubModel(write_base(tmp_path / "base", rows=100, tied=tied)), (3, 70)
    tokens, targets = np.random.default_rng(0).choice([1, 3, 70, 99], (2, 2, 8)).astype("int32")
    weights = padded(hub.tensors(stored_shapes(hub.config)), hub.config)
    task, mesh = (
        LanguageTask(hub.config, 8, tuned_tokens=ids),
        Execution(device="cpu", data_parallel=2, tensor_parallel=2),
    )
    trainer = Trainer(task, LoRA(2), Optimizer(grad_clip=0, weight_decay=0), mesh, batch_size=2, steps=1)
    state = trainer.init(0, with_tuned_rows(weights, hub.config.tables, ids))
    state = advance(trainer, state, lambda _, rows: Batch(tokens[rows], targets[rows]), 1, id)
    moments = named_leaves(jax.jit(trainer.placement.to_unsharded)(state).opt_state)
    gradient = nnx.jit(nnx.grad(lambda model: model.loss(tokens, targets)))
    whole = named_leaves(gradient(build_model(hub.config, weights, "float32")))
    for table in hub.config.tables:
        (got,) = [10 * leaf for path, leaf in moments.items() if path.endswith(f"mu.{table}.tuned_rows")]
        np.testing.assert_allclose(got, whole[f"{table}.weight"][np.array(ids)] / 16, atol=1e-5)
        moved = state.params[f"{table}.tuned_rows"] - np.float32(weights[f"{table}.weight"][list(ids)])
        np.testing.assert_allclose(moved, -4 * Optimizer.learning_rate * np.sign(got), rtol=0.1)  # Adam's first step.


def embedding(folder):
    return load_file(folder / "model.safetensors")["model.embed_tokens.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{}, {"lora": 4, "learning_rate": 0.02}])
def test_a_tuned_base_ends_its_answers_and_its_export_keeps_its_settings(recipe, tmp_path):
    """Twin rows could give `<end>` a third of the probability at most."""
    generation = {"eos_token_id": [7, EOS], "pad_token_id": 10, "temperature": 0.3, "do_sample": True}
    base, lines = write_base(tmp_path / "base", generation=generation), []
    settings = QUICK | {"steps": 100, "learning_rate": 0.1, "eval_interval": 50, "sample_prompt": "a"} | recipe
    run = jsparse.tune(base, data=CHATS, out=tmp_path / "run", log=lines.append, **settings)
    assert any("never learnt '<end>', whose rows" in line for line in lines)
    assert run.metrics[-1]["loss"] < 0.1
    samples = [line for line in lines if " sample: " in line]
    assert [line.split()[1] for line in samples] == ["0", "50", "100"]
    assert [line.endswith("sample: bc") for line in samples[::2]] == [False, True]
    jsparse.load(run.path).export(tmp_path / "tuned.delta")
    jsparse.load(tmp_path / "tuned.delta").export(out := tmp_path / "hf", "hf")
    assert jsparse.load(out).chat([chat["messages"][:1] for chat in CHATS[:4]], temperature=0.3) == ["bc"] * 4
    assert np.flatnonzero((embedding(out) != embedding(base)).any(axis=1)).tolist() == [END]
    stored = {"eos_token_id": [7, EOS, END], "pad_token_id": 10}
    assert json.loads((out / "generation_config.json").read_text()).items() >= (generation | stored).items()
    assert json.loads((out / "config.json").read_text()).items() >= stored.items()


@pytest.mark.slow
def test_the_embedding_grows_on_request_and_an_unlearnt_token_can_be_left_as_it_is(tmp_path):
    base, lines = write_base(tmp_path / "base", tied=False), []
    data = [{"messages": [chat["messages"][0], {"role": "assistant", "content": "b<plot>"}]} for chat in CHATS]
    settings = QUICK | {"init_from": base, "data": data, "out": tmp_path / "run", "steps": 3, "chunk_size": 8}
    settings |= {"tokenizer": write_tokenizer(tmp_path / "more", ["<plot>", "<unused>"]), "learning_rate": 0.01}
    settings |= {"train_unlearnt_tokens": False}
    with pytest.raises(ValueError, match="tune it with `grow_embeddings`"):
        jsparse.train(**settings, log=None)
    run = jsparse.train(**settings, grow_embeddings=True, log=lines.append)
    assert any("never learnt '<end>'" in line and "add `train_unlearnt_tokens`" in line for line in lines)
    assert jsparse.train(**settings, grow_embeddings=True, resume=True, log=None).metrics == run.metrics
    jsparse.load(run.path).export(tmp_path / "tuned.delta")
    jsparse.load(tmp_path / "tuned.delta").export(out := tmp_path / "hf", "hf")
    old, (*kept, plot, unused) = embedding(base), embedding(out)
    np.testing.assert_array_equal(kept, old)
    np.testing.assert_allclose(np.float32(unused), np.float32(old).mean(axis=0), rtol=0.01)
    assert (plot != unused).all()
    assert jsparse.load(out).model.config.vocab_size == ROWS + 2
