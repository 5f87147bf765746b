"""Runs with sparse weights, from their settings to their exports, and `prune`."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import jsparse
from jsparse.cli.main import main
from jsparse.config.pruning import Pruning
from jsparse.data.batches import Batch
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.parameters import stored_shapes
from jsparse.io.weights import Header, write_weights
from jsparse.models.sparse import SparseMatrix
from jsparse.runs.pruning import input_norms, kept_cells
from jsparse.runs.settings import resolve
from jsparse.store.sources import open_source
from jsparse.tasks.pruned import PrunedTask

FAMILY = {"norm": "rms", "use_rope": True, "use_bias": False, "use_swiglu": True, "weight_tying": True, "dropout": 0}
LLAMA = jsparse.GPTConfig(257, 16, 2, 2, 32, n_kv_head=1, swiglu_intermediate_size=48, **FAMILY)
TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 32, "n_head": 2, "block_size": 16, "batch_size": 4}
ALONE = {"data_parallel": 1, "device": "cpu"}


def llama_inputs(weights, config, tokens):
    """What each linear layer reads for the sequence `tokens`, by a Llama written in NumPy's float64."""
    n, size, inputs = len(tokens), config.head_size, {}
    angles = np.arange(n)[:, None, None] * config.rope_theta ** (-np.arange(0, size, 2) / size)

    def linear(name, x):
        inputs[name] = x
        return x @ weights[f"{name}.weight"].astype(np.float64).T

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * weights[f"{name}.weight"].astype(float)

    def rotated(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["tok_emb.weight"][tokens].astype(np.float64)
    for block in (f"blocks.{i}" for i in range(config.n_layer)):
        heads = linear(f"{block}.attn.c_attn", norm(f"{block}.ln1", x)).reshape(n, -1, size)
        q, k, v = np.split(heads, [config.n_head, config.n_head + config.kv_heads], axis=1)
        k, v = (part.repeat(config.n_head // config.kv_heads, axis=1) for part in (k, v))
        scores = np.einsum("thd,shd->hts", rotated(q), rotated(k)) / size**0.5 + np.triu(np.full((n, n), -np.inf), 1)
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        attended = np.einsum("hts,shd->thd", odds / odds.sum(-1, keepdims=True), v)
        x = x + linear(f"{block}.attn.c_proj", attended.reshape(n, -1))
        gate, up = np.split(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln2", x)), 2, axis=1)
        x = x + linear(f"{block}.mlp.c_proj", gate / (1 + np.exp(-gate)) * up)
    return inputs


def llama_norms(weights, config, sequences):
    read = [llama_inputs(weights, config, tokens) for tokens in sequences]
    return {layer: np.linalg.norm(np.vstack([inputs[layer] for inputs in read]), axis=0) for layer in read[0]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("base") / "llama.safetensors"
    weights = {name: rng.normal(0, 0.3, shape).astype("float32") for name, shape in stored_shapes(LLAMA).items()}
    write_weights(path, weights, Header(LLAMA, "bytes", load_tokenizer("bytes").fingerprint))
    return path, weights


@pytest.fixture(scope="module")
def sparse(text, tmp_path_factory):
    """Its blocks move before steps 4, 7, 10 and 13."""
    settings = {"weight_density": 0.5, "weight_block": 16, "prune_interval": 3, "regrow_share": 0.9, "steps": 20}
    settings |= {"learning_rate": 0.01, "save_interval": 6, "keep_checkpoints": 9, "log_interval": 1, "gelu": "tanh"}
    out = tmp_path_factory.mktemp("sparse") / "run"
    return jsparse.train(data=text, out=out, log=None, weight_tying=True, **TINY, **ALONE, **settings)


def test_activations_are_measured_as_numpy_does_with_prompts_and_without_padding(base):
    tokens, lengths = np.random.default_rng(1).integers(256, size=(2, 2, 16), dtype="int32"), [[16, 9], [5, 0]]
    places = np.arange(16)
    targets = np.where((places > 2) & (places < np.array(lengths)[..., None]), tokens, -1)
    task = PrunedTask(Pruning(0.5, sparse_layers="all"), LLAMA)
    found = input_norms(open_source(base[0]).weights(LLAMA), task, map(Batch, tokens, targets), "float32")
    wanted = llama_norms(base[1], LLAMA, [tokens[0, 0], tokens[0, 1, :9], tokens[1, 0, :5]])
    assert found.keys() == wanted.keys()
    for layer, norms in wanted.items():
        np.testing.assert_allclose(found[layer], norms, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_each_row_keeps_its_cells_with_the_largest_weight_times_input_and_pruning_again_changes_nothing(seed):
    rng, block = np.random.default_rng(seed), [1, 16][seed % 2]
    (rows, columns), density = rng.integers(2, 9, size=2), rng.uniform(0.01, 0.99)
    weight, norms = rng.normal(size=(rows * block, columns * block)), rng.exponential(size=columns * block)
    matrix = SparseMatrix("layer", weight.shape, block, density)
    kept = kept_cells(matrix, weight, norms).reshape(rows, columns)
    scores = np.array([[np.linalg.norm(b) for b in np.hsplit(row, columns)] for row in np.vsplit(weight * norms, rows)])
    assert kept.sum() == max(round(density * rows * columns), 1)
    assert np.ptp(kept.sum(axis=1)) <= 1
    assert (np.where(kept, scores, np.inf).min(axis=1) > np.where(kept, 0, scores).max(axis=1)).all()
    uneven = rng.permutation(kept.ravel())
    again = weight * np.kron(uneven.reshape(rows, columns), np.ones((block, block)))
    np.testing.assert_array_equal(kept_cells(matrix, again, norms), uneven)


@pytest.mark.slow
def test_prune_keeps_numpys_choice_and_reports_the_losses_of_the_stored_models(base, text, tmp_path, capsys):
    (tmp_path / "held.txt").write_text("No green bottles hanging on a wall.\n" * 3)
    out = tmp_path / "run"
    words = ["--data", text, "--val_data", tmp_path / "held.txt", "--out", out, "--steps", 6]
    words += ["--density", 0.25, "--learning_rate", 0.01, "--data_parallel", 1, "--device", "cpu"]
    main(list(map(str, ["prune", base[0], *words])))
    printed, weights = capsys.readouterr().out, open_source(out).own_weights()

    tokens = np.frombuffer(text.read_bytes(), np.uint8)  # Its 49 rows are fewer than those that are measured.
    norms = llama_norms(base[1], LLAMA, np.split(tokens, range(16, len(tokens), 16)))
    one_shot = dict(base[1])
    for layer in (layer for layer in norms if ".mlp." in layer):
        name = f"{layer}.weight"
        scores = abs(base[1][name]) * norms[layer]
        kept = scores > np.quantile(scores, 0.75, axis=1, keepdims=True)
        np.testing.assert_array_equal(weights[name] != 0, kept)
        one_shot[name] = base[1][name] * kept
    write_weights(tmp_path / "one_shot", one_shot, Header(LLAMA, "bytes", load_tokenizer("bytes").fingerprint))
    losses = [
        jsparse.load(source, device="cpu").evaluate(tmp_path / "held.txt", data_parallel=1).loss
        for source in (base[0], tmp_path / "one_shot", out)
    ]
    run = jsparse.prune(out=out, resume=True, log=None)
    assert [run.loss_before, run.loss_pruned, run.loss_recovered] == pytest.approx(losses, abs=1e-4)
    assert losses[2] < losses[1]
    assert f"{run.loss_before:.4f} before pruning, {run.loss_pruned:.4f} after pruning" in printed
    assert f"Size: {sum(map(np.count_nonzero, weights.values())):,} of " in printed
    assert "ms a step" in printed


def test_a_sparse_run_loads_and_exports_as_ordinary_matrices_with_zeros(sparse, tmp_path, run_at):
    model = jsparse.load(sparse, device="cpu", log=print)
    assert model.evaluate(data_parallel=1).loss == pytest.approx(sparse.metrics[-1]["val_loss"], abs=1e-5)
    model.export(tmp_path / "hf", "hf")
    tensors = safetensors.numpy.load_file(tmp_path / "hf" / "model.safetensors")
    matrix = next(tensor for name, tensor in tensors.items() if name.endswith("mlp.c_fc.weight"))
    stored, blocks = run_at(sparse.path).arrays(20), matrix.T.reshape(8, 16, 2, 16).swapaxes(1, 2).reshape(16, 16, 16)
    mask = np.unpackbits(stored["params.blocks.0.mlp.c_fc.mask"]) == 1
    np.testing.assert_array_equal(blocks[mask], stored["params.blocks.0.mlp.c_fc.values"])
    assert (mask.sum(), blocks[~mask].any()) == (8, False)
    np.testing.assert_array_equal(matrix.T, model.model.blocks[0].mlp.c_fc.weight[...])


@pytest.mark.slow
def test_a_run_resumed_just_before_a_move_ends_bit_for_bit_as_the_unbroken_one(sparse, tmp_path, run_at):
    unbroken, run = run_at(sparse.path), run_at(shutil.copytree(sparse.path, tmp_path / "run"))
    for step in (12, 18, 20):
        shutil.rmtree(run.checkpoint(step))
    jsparse.train(out=run.path, resume=True, log=None)
    run.assert_same_as(unbroken, 20)
    masks = [run.arrays(step)["params.blocks.0.mlp.c_fc.mask"].tobytes() for step in (6, 20)]
    assert masks[0] != masks[1]


def test_a_run_from_a_sparse_one_stays_sparse_unless_it_is_told_otherwise(sparse):
    def pruning(tuning=False, **given):
        return resolve({"init_from": sparse, "out": "new", **given}, "tune" if tuning else "train").config.pruning

    assert pruning() == Pruning(0.5, 16, prune_interval=3, regrow_share=0.9)
    assert pruning(weight_schedule="fixed") == Pruning(0.5, 16, weight_schedule="fixed")
    assert pruning(weight_density=0.25).weight_block == 16
    assert pruning(weight_density=1) == pruning(lora=2) == pruning(tuning=True) == Pruning()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--weight_density 0", "--weight_density must lie in (0, 1]"),
        ("--weight_block 16", "--weight_block has no effect without a --weight_density"),
        ("--weight_density 0.5 --weight_block 8", "one of 1, 16, 32, 64, 128"),
        ("--weight_density 0.5 --weight_block 32", "(16, 64); use one of 1, 16"),
        ("--weight_density 0.5 --lora 2", "LoRA needs dense matrices"),
        ("--weight_density 0.5 --method window", "a window needs dense matrices"),
        ("--weight_density 0.5 --active_fraction 0.5", "chunk-sparse training needs dense matrices"),
        ("--weight_density 0.5 --tensor_parallel 2", "--tensor_parallel needs dense matrices"),
        ("--weight_density 0.5 --chunk_size 8", "--chunk_size has no effect with"),
        ("--weight_density 0.5 --calibration_rows 8", "no effect with random weights"),
        ("--weight_density 0.5 --weight_schedule fixed --prune_interval 5", "no effect with --weight_schedule fixed"),
    ],
)
def test_what_cannot_go_with_sparse_weights_is_refused(words, message, tiny, refusal, tmp_path):
    assert message in refusal(*tiny, *words.split(), "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("MODEL", "--density is missing"),
        ("MODEL --density 1", "--density must lie in (0, 1)"),
        ("--density 0.5", "the model to prune is missing"),
        ("MODEL --density 0.5 --weight_schedule gradual", "use train"),
    ],
)
def test_prune_says_what_it_lacks(words, message, base, text, refusal, tmp_path):
    words = [base[0] if word == "MODEL" else word for word in words.split()]
    assert message in refusal("prune", *words, "--data", text, "--out", tmp_path / "run")


def test_patience_lets_gradual_pruning_reach_its_density_and_no_denser_step_is_best(text, tmp_path):
    settings = {"weight_density": 0.25, "weight_block": 16, "weight_schedule": "gradual", "prune_interval": 2}
    settings |= {"steps": 12, "eval_interval": 1, "patience": 2, "learning_rate": 1e-9, "keep_checkpoints": 1}
    run = jsparse.train(data=text, out=tmp_path / "run", log=None, **TINY, **ALONE, **settings)
    assert [row["step"] for row in run.metrics if "pruning" in row] == list(range(1, 10))
    assert run.metrics[-1]["step"] == 12
    best = jsparse.load(tmp_path / "run", step="best", device="cpu")
    assert np.mean(best.model.blocks[0].mlp.c_fc.weight[...] != 0) == 0.25
