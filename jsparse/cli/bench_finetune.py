"""`jsparse bench finetune`."""

import dataclasses
from typing import Literal

from jsparse.bench.shapes import LLAMAS, shape_of
from jsparse.checks import check_range
from jsparse.cli.bench_train import report_times
from jsparse.config.recipes import window_fractions
from jsparse.config.settings import Settings
from jsparse.implementations import ImplementationOrAuto


@dataclasses.dataclass(frozen=True)
class Options:
    """Time the step of jsparse tune on one device, its moves and selections included, beside LoRA."""

    model: Literal[
        "llama-tiny",
        "llama-1b",
        "llama-8b",
        "llama-8b-untied",
        "llama-32b",
        "llama-70b",
        "qwen3-1.7b",
        "gemma3-1b",
        "qwen3.5-2b",
        "gemma4-e2b",
        "qwen3-30b-a3b",
        "qwen3.5-35b-a3b",
        "gpt-oss-20b",
    ] = "llama-1b"
    """The model and batch. The weights are random."""
    methods: tuple[Literal["window", "sparse", "lora", "dense"], ...] | None = None
    """window is the recipe of jsparse tune, sparse is chunks with compact state, and dense trains all weights.
    Default: sparse and lora, or with int8 or offload window and lora."""
    active_fraction: float | None = None
    """Share of the blocks' weights that trains in a sparse step. Default: tune's for the window, and else 0.1."""
    rank: int = 16
    """The rank of LoRA's adapters."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    grad_accum: int = 1
    """The micro-batches that each batch is cut into, to save memory."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    json: bool = False
    """Print one JSON object instead of the table."""
    optimizer: Literal["adam", "muon"] | None = None
    """The optimizer of every method. Default: muon for the window, and adam for the others."""
    precision: Literal["auto", "bf16", "fp8", "int8"] = "bf16"
    """The precision of the forward and dX matmuls, in every run that is compared."""
    config: str | None = None
    """In place of --model: any family's config.json, its folder or its hub name, on 8 x 1024 tokens."""
    batch_size: int | None = None
    """Sequences in a step. Default: the model's."""
    layers: int | None = None
    """Take only the first so many blocks."""
    target_share: float = 1.0
    """Share of the tokens that carry a loss. The others stand for prompts and padding."""
    objective: Literal["sft", "dpo"] = "sft"
    """With dpo each row is a pair, and a step's time includes its batch's share of the pass for the reference."""
    block_size: int | None = None
    """Tokens in a row. Default: the model's."""
    record_tokens: int | None = None
    """Pack each row with equal records of at most this length."""
    tile_mlp: bool = False
    """Run each MLP on a tile of tokens at a time, to save memory."""
    offload_activations: bool = False
    """Recompute each block, and keep its input in the host's memory until then."""
    offload: bool = False
    """Keep the blocks' matrices in the host's memory, with a window or LoRA."""
    offload_optimizer: bool = False
    """Keep a window's master weights and optimizer state there too."""
    short: bool = False
    """Take the step of a short run, which is not autotuned and scans the blocks of a deep model."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size block_size record_tokens grad_accum layers", 1)
        check_range(self, "target_share", 0, 1, ends="(]")


def run(options: Options) -> None:
    from jsparse.bench.train import RUN_STEPS, tuning_trainer
    from jsparse.cli.gpu_memory import take_free_memory

    take_free_memory()
    freezes = options.precision == "int8" or options.offload or options.offload_optimizer
    usual = "window" if freezes else "sparse", "lora"
    names = usual if options.methods is None else options.methods
    if not names:
        raise ValueError("--methods is empty; name at least one")
    shape = LLAMAS[options.model] if options.config is None else shape_of(options.config)
    of_window, of_chunks = window_fractions(shape.model.n_embd, RUN_STEPS)[0], 0.1
    if options.active_fraction is not None:
        of_window = of_chunks = options.active_fraction
    methods: dict[str, Settings] = {
        "window": {"method": "window", "active_fraction": of_window},
        "sparse": {"method": "chunks", "active_fraction": of_chunks},
        "lora": {"lora": options.rank},
        "dense": {"method": "full"},
    }
    shared = {name: getattr(options, name) for name in ("remat", "device", "implementation", "precision", "objective")}
    shared |= {name: getattr(options, name) for name in ("tile_mlp", "offload_activations", "offload_optimizer")}
    shared |= {"data_parallel": 1, "grad_accum": options.grad_accum, "offload": options.offload}
    if options.optimizer is not None:
        shared["optimizer"] = options.optimizer
    shape = shape.with_layers(options.layers)
    shape = shape._replace(batch_size=options.batch_size or shape.batch_size, target_share=options.target_share)
    shape = shape.with_rows_of(options.block_size)._replace(record_tokens=options.record_tokens, short=options.short)
    trainers = {str(name): tuning_trainer(shape, methods[name] | shared) for name in names}
    title = options.config or options.model
    report_times(trainers, "model", title, as_json=options.json, target_share=shape.target_share)
