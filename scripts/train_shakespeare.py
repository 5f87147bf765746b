"""Train a GPT on Tiny Shakespeare, dense and chunk-sparse, and compare the runs. See `--help`."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Runs from a checkout that is not installed, too.

from jsparse.atomic import atomic_write
from jsparse.checks import check_range
from jsparse.cli.flags import fields_for, parse
from jsparse.cli.main import one_line_errors
from jsparse.config.methods import Chunks, updated_method
from jsparse.config.model import GPTConfig
from jsparse.config.training import MODES, PLAIN_ADAM, Execution, Mode
from jsparse.implementations import ImplementationOrAuto

if TYPE_CHECKING:
    from jsparse.chunks.layout import ChunkLayout
    from scripts.shakespeare.modes import Outcome

PROG = "train_shakespeare.py"
SMALL = {
    "steps": 80,
    "batch_size": 4,
    "block_size": 32,
    "n_layer": 2,
    "n_head": 4,
    "n_embd": 64,
    "chunk_size": 16,
    "warmup_steps": 10,
    "anneal_steps": 20,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Train one GPT on Tiny Shakespeare with dense and with chunk-sparse gradients, and compare time and loss.

    Without an accelerator, a small preset replaces the defaults of the sizes and step counts.
    """

    steps: int = 1000
    """Steps in each mode."""
    batch_size: int = 8
    """Sequences in a step."""
    block_size: int = 256
    """Context, in tokens."""
    n_layer: int = 6
    """Transformer blocks."""
    n_head: int = 8
    """Attention heads."""
    n_embd: int = 512
    """Width."""
    dropout: float = 0.1
    """Dropout rate after each MLP."""
    attention_dropout: float = 0.0
    """Dropout rate on attention probabilities; above 0 the fused kernel cannot be used."""
    chunk_size: int = 64
    """Output rows in a chunk."""
    active_fraction: float = 0.1
    """Share that trains in a step, after annealing."""
    warmup_steps: int = 50
    """Dense steps at the start."""
    anneal_steps: int = 200
    """Steps from dense down to active_fraction."""
    policy: str = "predicted_magnitude"
    """predicted_magnitude, random or oracle_current."""
    budget: Literal["chunks", "weights"] = "chunks"
    """What active_fraction counts."""
    modes: tuple[Mode, ...] = ("dense_baseline", "sparse_full_dX", "sparse_sparse_dX")
    """The rows of the table."""
    data: Path | None = None
    """A text file. Default: Tiny Shakespeare from $JSPARSE_DATA_DIR, the cache or a download."""
    encoding: str | None = None
    """The file's encoding, if it is not UTF-8."""
    tokenizer: str | None = None
    """Default: gpt2, or bytes if that cannot be had."""
    out: Path = Path("out/shakespeare")
    """Folder for metrics.jsonl, results.json and the plots; earlier ones there are replaced."""
    seed: int = 42
    """The seed of the weights, the batches, dropout and selection."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: 10 for a small model on an accelerator, else 1."""
    benchmark_sync: bool = False
    """Changes nothing: the clock always waits for the device."""


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    with one_line_errors(PROG):
        options = parse(Options, words, prog=PROG)
        from jsparse.parallel.mesh import find_devices

        if find_devices(fields_for(Execution, options).device)[0].platform == "cpu":
            small = parse(Options, words, prog=PROG, default=Options(**SMALL))  # type: ignore[arg-type]
            changed = [f"--{name} {SMALL[name]}" for name in SMALL if getattr(small, name) != getattr(options, name)]
            if changed:
                print(f"No accelerator, so a small preset is used: {' '.join(changed)}")
            options = small
        run(options)


def run(options: Options) -> None:
    check_range(options, "steps batch_size", 1)
    if not options.modes:
        raise ValueError(f"--modes is empty; name some of {', '.join(MODES)}")
    model, chunks = fields_for(GPTConfig, options), fields_for(Chunks, options)
    execution = fields_for(Execution, options, data_parallel=1)

    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.tasks.language import LanguageTask
    from jsparse.training.trainer import Trainer
    from scripts.shakespeare.corpus import load_shakespeare
    from scripts.shakespeare.modes import run_mode

    keep_compiled_steps()
    corpus = load_shakespeare(options.data, options.block_size, tokenizer=options.tokenizer, encoding=options.encoding)
    model = dataclasses.replace(model, vocab_size=corpus.tokenizer.vocab_size)
    task, rows, steps = LanguageTask(model), options.batch_size, options.steps
    trainers: dict[str, Trainer] = {
        mode: Trainer(task, updated_method(chunks, MODES[mode]), PLAIN_ADAM, execution, batch_size=rows, steps=steps)
        for mode in options.modes
    }
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"--out {options.out}: {error.strerror}; give a folder that can be written") from None
    device = trainers[options.modes[0]].device_kind
    print(f"Data: {corpus.description}")
    print(f"Model: {model.n_layer} layers, width {model.n_embd}, batches of {options.batch_size} x {model.block_size}")
    print(f"Sparsity: {chunks.active_fraction:.0%} of the {chunks.budget}, by {chunks.policy}; device: {device}")

    steady = chunks.warmup_steps + chunks.anneal_steps
    timed_from = max(steady, 1) if steady < options.steps else 1  # The first step loads the program.
    print("Compiling", flush=True)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda trainer: trainer.compile(range(options.steps)), trainers.values()))
    outcomes = {}
    for mode, trainer in trainers.items():
        outcomes[mode] = run_mode(
            mode, trainer, corpus, seed=options.seed, timed_from=min(timed_from, options.steps - 1)
        )

    print(f"\n{'Run':>20} | {'Time (s)':>10} | {'Step (ms)':>10} | {'Val Loss':>8}\n{'-' * 57}")
    for mode, outcome in outcomes.items():
        print(f"{mode:>20} | {outcome.seconds:10.2f} | {outcome.step_ms:10.2f} | {outcome.val_loss:8.4f}")
    span = "after annealing" if steady < options.steps else "with warm-up and annealing, as the run ends before they do"
    print(f"\nTimes cover the last {outcome.timed_steps} steps, {span}. They leave out compilation.")
    if corpus.fallback:
        print(f"These losses are not comparable with published ones. Data: {corpus.description}")
    layouts = {mode: layout for mode, trainer in trainers.items() if (layout := trainer.method.chunk_layout)}
    _save(options, outcomes, layouts, data=corpus.description, device=device)
    print(f"Metrics and plots are in {options.out}")


def _save(
    options: Options, outcomes: dict[str, "Outcome"], layouts: dict[str, "ChunkLayout"], *, data: str, device: str
) -> None:
    from jsparse.runs.hooks.plot import plot_activity, plot_losses

    results = {m: {"seconds": o.seconds, "step_ms": o.step_ms, "val_loss": o.val_loss} for m, o in outcomes.items()}
    with atomic_write(options.out / "results.json") as file:
        report = {"options": dataclasses.asdict(options), "data": data, "device": device, "results": results}
        file.write(json.dumps(report, indent=2, default=str).encode())
    with atomic_write(options.out / "metrics.jsonl") as file:
        file.writelines(f"{json.dumps({'mode': m} | row)}\n".encode() for m, o in outcomes.items() for row in o.rows)
    curves = {f"{mode} ({outcome.step_ms:.2f} ms a step)": outcome.rows for mode, outcome in outcomes.items()}
    plot_losses(curves, options.out / "loss.png", f"{data}; {device}")
    if layouts:
        shares = {mode: outcomes[mode].activity.shares for mode in layouts}
        plot_activity(shares, next(iter(layouts.values())), options.steps, options.out / "chunks.png")


if __name__ == "__main__":
    main()
