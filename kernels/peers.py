"""Time the PyTorch programs that jsparse is compared with. Run it beside `jsparse bench`, on the same card.

python kernels/peers.py gpt --shape gpt2 wide
python kernels/peers.py csr --density 0.001 0.005
python kernels/peers.py llama --shape llama-1b --method lora
python kernels/peers.py llama --float8 --liger loss

It needs torch, and for `llama` transformers and peft. `--liger` needs liger-kernel, `--float8` torchao, and `--unsloth`
unsloth and a card. Weights and tokens are random.
"""

import dataclasses
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional

from jsparse.bench.shapes import LLAMAS, SHAPES, Shape, shape_of
from jsparse.checks import check_range
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.config.model import GPTConfig
from jsparse.config.recipes import DEFAULT_BETA
from jsparse.io.hub_config import hub_settings
from jsparse.models.families import FAMILIES

WARM_UP, REPEATS, CALLS = 5, 3, 10
WIDEST_FUSED_HEAD = 256
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    """Time a PyTorch peer of jsparse."""

    peer: tyro.conf.Positional[Literal["gpt", "csr", "llama"]]
    """gpt: a dense step. csr: cuSPARSE and cuBLAS, forward and backward. llama: a fine-tuning step."""
    shape: tuple[str, ...] = ()
    """Shapes of jsparse bench. Default: shakespeare for gpt, and llama-1b for llama, which takes a config.json too."""
    method: Literal["lora", "full"] = "lora"
    """llama: PEFT's adapters on every linear layer of the blocks, or all weights in float32."""
    objective: Literal["sft", "dpo"] = "sft"
    """llama: with dpo each row is a pair, and a step's time includes the forward pass that gave its reference."""
    layers: int | None = None
    """llama: only the first so many blocks, for a model that does not fit."""
    rank: int = 16
    """llama: the adapters' rank."""
    liger: tuple[Literal["blocks", "loss"], ...] = ()
    """llama: Liger's kernels for the blocks' norms, rotary positions and gates, or for the head with its loss."""
    float8: bool = False
    """llama: torchao's 8-bit matmuls in the blocks, with one scale a tensor. The adapters and the head keep theirs."""
    unsloth: bool = False
    """llama: Unsloth's model and adapters, in bfloat16 and without its recomputation, which would be slower."""
    remat: bool = False
    """llama: gradient checkpointing. Without it, PEFT keeps a merged copy of every expert for the backward pass."""
    attention: Literal["sdpa", "flex_attention", "eager"] | None = None
    """llama: Transformers' implementation. Default: its own choice, which is eager for gpt-oss."""
    density: tuple[float, ...] = (0.005,)
    """csr: shares of non-zeros."""
    features: int = 3072
    """csr: rows and columns of the matrix."""
    tokens: int = 1024
    """csr: inputs in the batch."""
    compile: bool = True
    """Use torch.compile."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        check_range(self, "layers rank features tokens", 1)
        if self.peer != "llama" and not set(self.shape) <= set(SHAPES):
            raise ValueError(f"--shape must be among: {', '.join(SHAPES)}")
        if self.peer != "llama" and (self.liger or self.float8 or self.unsloth or self.remat or self.attention):
            raise ValueError("--liger, --float8, --unsloth, --remat and --attention are only for llama")
        if self.unsloth and (self.remat or self.attention):
            raise ValueError("--unsloth has an attention of its own, and keeps its activations; leave out the others")
        if self.unsloth and (self.liger or self.float8 or self.method != "lora"):
            raise ValueError("--unsloth has kernels of its own, for LoRA; leave out --liger, --float8 and --method")
        if self.objective == "dpo" and (self.peer != "llama" or self.unsloth or "loss" in self.liger):
            raise ValueError("--objective dpo is only for llama, without --unsloth and --liger loss")
        if self.float8 and self.method == "lora" and not self.compile:
            raise ValueError("--float8 needs --compile, or torchao computes the frozen weights' gradients too")
        if not all(0 < density <= 1 for density in self.density):
            raise ValueError("--density must be above 0 and at most 1")


def on_gpu() -> bool:
    return torch.cuda.is_available()


def clock_seconds(call: Callable[[], object]) -> float:
    """Time one call by the median over bursts, as `jsparse bench train` does."""
    bursts = []
    for calls in [WARM_UP] + [CALLS] * REPEATS:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu():
            torch.cuda.synchronize()
        bursts.append((time.perf_counter() - start) / calls)
    return statistics.median(bursts[1:])


def microseconds(call: Callable[[], object]) -> float:
    """Time one call, on a GPU by its kernels alone, as `jsparse bench csr` does."""
    seconds = clock_seconds(call)
    if not on_gpu():
        return 1e6 * seconds
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(REPEATS * CALLS):
            call()
        torch.cuda.synchronize()
    return sum(kernel.device_time_total for kernel in trace.key_averages()) / (REPEATS * CALLS)


def time_training(loss: Callable[[Tensor, Tensor], Tensor], adam: torch.optim.Optimizer, shape: Shape) -> Row:
    device = "cuda" if on_gpu() else "cpu"
    inputs, targets = torch.randint(
        shape.model.vocab_size, (2, shape.batch_size, shape.model.block_size), device=device
    )
    trained = [weight for group in adam.param_groups for weight in group["params"]]

    def step() -> None:
        adam.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu()):
            value = loss(inputs, targets)
        value.backward()
        adam.step()

    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
    row = {"step_ms": 1e3 * clock_seconds(step), "trained_weights": sum(weight.numel() for weight in trained)}
    row |= {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu() else {}
    if not all(weight.isfinite().all() for weight in trained):
        raise FloatingPointError("a timed step was not finite, so its time says nothing")
    return row


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        attended = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPTLoss(nn.Module):
    """jsparse's default GPT, with the same padding of the vocabulary."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        width, rows = config.n_embd, config.padded_vocab_size
        self.tokens, self.positions = nn.Embedding(rows, width), nn.Parameter(torch.randn(config.block_size, width))
        blocks = (Block(width, config.n_head) for _ in range(config.n_layer))
        self.to_logits = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, rows))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return mean_loss(self.to_logits(self.tokens(inputs) + self.positions), targets)


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(end_dim=-2), targets.flatten())


def time_gpt(shape: Shape, options: Options) -> Row:
    with torch.device("cuda" if on_gpu() else "cpu"):
        model = GPTLoss(shape.model)
    if options.compile:
        model.compile(mode="reduce-overhead", dynamic=False)  # CUDA graphs, or the host limits a small model.
    return time_training(model, torch.optim.Adam(model.parameters(), 5e-4, fused=True), shape)


def random_model(shape: Shape, dtype: torch.dtype, attention: str | None = None) -> Any:
    import transformers

    settings = hub_settings(dataclasses.replace(shape.model, use_head_bias=False))
    config = transformers.AutoConfig.for_model(**settings, use_cache=False, pad_token_id=None)
    # Unless it is named, the grouped matmul may silently give way to a loop over the experts.
    paths = {
        "attn_implementation": attention,
        "experts_implementation": "grouped_mm" if shape.model.n_experts else None,
    }
    with torch.device("cuda" if on_gpu() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **paths)


def speed_up_wide_heads(model: Any) -> None:
    """Give Gemma 4's global layers plain matmuls. Their heads are too wide for all but SDPA's slowest kernel."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = model.config._attn_implementation
    usual = ALL_ATTENTION_FUNCTIONS[name]

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *mask: Any, scaling: float, **others: Any) -> Any:
        if q.shape[-1] <= WIDEST_FUSED_HEAD:
            return usual(layer, q, k, v, *mask, scaling=scaling, **others)
        scores = scaling * torch.einsum("bhgqd,bhkd->bhgqk", q.unflatten(1, (k.shape[1], -1)), k)
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        shares = scores.masked_fill(later, -torch.inf).softmax(-1).to(v.dtype)
        return torch.einsum("bhgqk,bhkd->bqhgd", shares, v).flatten(2, 3), None

    ALL_ATTENTION_FUNCTIONS[name] = attend


def choose_kernels(model: Any) -> Row:
    """Give DeltaNet the kernels of flash-linear-attention, if it is installed, and name those that the model takes."""
    row = {"attention": model.config._attn_implementation}
    if "linear_attention" not in (getattr(model.config, "layer_types", None) or ()):
        return row
    if not (on_gpu() and importlib.util.find_spec("fla")):
        return row | {"delta_net": "torch"}
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def mixed(*qkv: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
        return chunk_gated_delta_rule(*qkv, g=g, beta=beta, use_qk_l2norm_in_kernel=True)

    # Transformers' own choice can silently fall back to plain PyTorch in a compiled block.
    layers: Any = sys.modules[type(model).__module__]
    layers.causal_conv1d_fn, layers.torch_chunk_gated_delta_rule = map(torch.compiler.disable, (convolved, mixed))
    return row | {"delta_net": "fla"}


def time_unsloth(shape: Shape, options: Options) -> Row:
    """Unsloth loads only from a folder with a tokenizer, and shifts the targets itself."""
    from unsloth import FastLanguageModel  # Before Transformers, which it patches.

    # isort: split
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    with tempfile.TemporaryDirectory() as folder:
        random_model(shape, torch.bfloat16).save_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
        tokenizer.save_pretrained(folder)
        plain: Row = {"max_seq_length": shape.model.block_size, "use_gradient_checkpointing": False}
        model, _ = FastLanguageModel.from_pretrained(folder, dtype=torch.bfloat16, load_in_4bit=False, **plain)
    model = FastLanguageModel.get_peft_model(model, r=options.rank, **plain).train()
    return time_training(lambda inputs, targets: model(input_ids=inputs, labels=targets).loss, adamw(model), shape)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW((weight for weight in model.parameters() if weight.requires_grad), 1e-5, fused=True)


def time_llama(shape: Shape, options: Options) -> Row:
    if options.unsloth:
        return time_unsloth(shape, options)
    import peft

    lora, cap = options.method == "lora", shape.model.logit_softcap
    model = random_model(shape, torch.bfloat16 if lora and on_gpu() else torch.float32, options.attention)
    blocks = getattr(model.base_model, FAMILIES[model.config.model_type].blocks)
    if model.config.model_type == "gemma4_text" and options.attention != "eager":
        speed_up_wide_heads(model)
    if "blocks" in options.liger:
        use_liger(model)
    if options.float8:  # Before the adapters exist, so that they are left out.
        from torchao import float8

        float8.convert_to_float8_training(blocks, config=float8.Float8LinearConfig(emulate=not on_gpu()))
    if lora:
        targets: Row = {"target_modules": "all-linear"}
        if shape.model.n_experts:  # They are no linear modules.
            linear = {name.rpartition(".")[2] for name, layer in blocks.named_modules() if isinstance(layer, nn.Linear)}
            targets["target_modules"] = sorted(linear)  # All-linear would adapt Qwen's router too.
            targets["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        peft.inject_adapter_in_model(peft.LoraConfig(r=options.rank, **targets), model)
        # At every call PEFT gives the experts a new class, which would be compiled until PyTorch gives up.
        for block in blocks if shape.model.n_experts else []:
            block.mlp.experts.forward = torch.compiler.disable(block.mlp.experts.forward)
    if options.remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.get_output_embeddings()(hidden)
        logits = logits if cap is None else cap * torch.tanh(logits / cap)
        return summed_log_probs(logits, targets) if options.objective == "dpo" else mean_loss(logits, targets)

    # The blocks share one compiled program. The head is compiled with the loss, so its logits are never float32.
    for block in blocks if options.compile else []:
        block.compile(dynamic=False)
    scored = torch.compile(head, dynamic=False, disable=not options.compile)
    if "loss" in options.liger:
        scored = liger_loss(model.get_output_embeddings().weight, cap)
    timed = time_dpo if options.objective == "dpo" else time_training
    return choose_kernels(model) | timed(
        lambda inputs, targets: scored(model.base_model(inputs).last_hidden_state, targets), adamw(model), shape
    )


def summed_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(1)


def time_dpo(log_probs: Callable[[Tensor, Tensor], Tensor], adam: torch.optim.Optimizer, shape: Shape) -> Row:
    """Each half of a row of `shape` is a sequence. The first step times the pass for the reference, and keeps it."""
    halves = dataclasses.replace(shape.model, block_size=shape.model.block_size // 2)
    found: Row = {}

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        if not found:
            with torch.no_grad():
                found.update(
                    ms=1e3 * clock_seconds(lambda: log_probs(inputs, targets)), sums=log_probs(inputs, targets)
                )
        chosen, rejected = (log_probs(inputs, targets) - found["sums"]).chunk(2)
        return -functional.logsigmoid(DEFAULT_BETA * (chosen - rejected)).mean()

    row = time_training(loss, adam, Shape(halves, 2 * shape.batch_size))
    return row | {"step_ms": row["step_ms"] + found["ms"], "reference_ms": found["ms"]}


def use_liger(model: Any) -> None:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    family = model.config.model_type
    if family not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise ValueError(f"Liger has no kernels for the blocks of {family}; leave out --liger blocks")
    MODEL_TYPE_TO_APPLY_LIGER_FN[family](model=model)


def liger_loss(head: Tensor, cap: float | None) -> Callable[[Tensor, Tensor], Tensor]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(softcap=cap)
    return lambda hidden, targets: loss(head, hidden.flatten(end_dim=-2), targets.flatten())


def time_csr(options: Options) -> Iterator[Row]:
    device, size = "cuda" if on_gpu() else "cpu", options.features
    x, dy = torch.randn(2, options.tokens, size, device=device, dtype=torch.bfloat16)
    weight = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    yield {
        "name": "dense",
        "forward_us": microseconds(lambda: functional.linear(x, weight)),
        "backward_us": microseconds(lambda: (dy @ weight, dy.T @ x)),
    }
    for density in options.density:
        kept = torch.randperm(size * size, device=device).view(size, size) < max(round(density * size * size), 1)
        yield {"name": "sparse", "density": density} | time_sparse(kept, x, dy)


def time_sparse(kept: Tensor, x: Tensor, dy: Tensor) -> Row:
    """Time float32 values at `kept` [out, in], with `x` [tokens, in] and `dy` [tokens, out]. Indices are made once."""
    pattern = kept.float().to_sparse_csr()
    values = torch.randn_like(pattern.values())
    numbers = kept.flatten().cumsum(0).view(kept.shape) * kept  # From 1, as zeros would be left out.
    flipped = numbers.T.contiguous().to_sparse_csr()
    order = flipped.values() - 1

    def filled(like: Tensor, entries: Tensor) -> Tensor:
        indices = like.crow_indices(), like.col_indices()
        return torch.sparse_csr_tensor(*indices, entries, like.shape, check_invariants=False)

    def forward() -> Tensor:
        return torch.sparse.mm(filled(pattern, values), x.float().T).T.to(x.dtype)

    def backward() -> tuple[Tensor, Tensor]:
        wide = dy.float().T
        dx = torch.sparse.mm(filled(flipped, values[order]), wide).T.to(x.dtype)
        return dx, torch.sparse.sampled_addmm(pattern, wide, x.float(), beta=0).values()

    dense = filled(pattern, values).to_dense()
    wanted = x.float() @ dense.T, dy.float() @ dense, (dy.float().T @ x.float())[kept]
    for found, right in zip((forward(), *backward()), wanted, strict=True):
        torch.testing.assert_close(found.float(), right, rtol=0.01, atol=0.01)
    return {"forward_us": microseconds(forward), "backward_us": microseconds(backward)}


def measure(options: Options) -> Iterable[Row]:
    if options.peer == "csr":
        return time_csr(options)
    if options.peer == "gpt":
        return ({"name": name} | time_gpt(SHAPES[name], options) for name in options.shape or ["shakespeare"])
    extras = [name for name in ("float8", "unsloth", "remat") if getattr(options, name)]
    method = "+".join([options.method, *extras, *(f"liger-{part}" for part in options.liger)])
    shapes = {name: LLAMAS.get(name) or shape_of(name) for name in options.shape or ["llama-1b"]}
    return (
        {"name": name, "method": method} | time_llama(shape.with_layers(options.layers), options)
        for name, shape in shapes.items()
    )


def main(options: Options) -> None:
    warnings.filterwarnings("ignore", "Sparse ", UserWarning)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # Past the usual 8, further kinds of block would run uncompiled.
    setting = {"device": torch.cuda.get_device_name() if on_gpu() else "cpu", "torch": torch.__version__}
    if options.json:
        print(json.dumps(setting | {"results": list(measure(options))}))
        return
    print("{device}, PyTorch {torch}".format(**setting))
    for row in measure(options):
        print("  ".join(f"{key} {f'{value:.5g}' if type(value) is float else value}" for key, value in row.items()))


if __name__ == "__main__":
    with one_line_errors("peers.py"):
        main(parse(Options, sys.argv[1:], prog="peers.py"))
