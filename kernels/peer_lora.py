"""Fine-tune a Hugging Face model with PEFT, on the batches and with the optimizer of `jsparse train`.

python kernels/peer_lora.py --model HuggingFaceTB/SmolLM2-135M --data my_books/ --steps 200 --rank 16

It needs torch, transformers and peft, and no JAX.
"""

import dataclasses
import json
import math
import statistics
import sys
import time
from typing import Any, Literal

import peft
import torch
import transformers

from jsparse.checks import check_range
from jsparse.cli.flags import given_flags
from jsparse.cli.main import one_line_errors
from jsparse.config.data import DataConfig
from jsparse.config.run import Initialisation, RunLength
from jsparse.config.settings import flatten, settings_of, updated
from jsparse.config.training import Optimizer
from jsparse.data.batches import IGNORE, Batch, Examples, ShuffledEpochs, in_order
from jsparse.data.dataset import load_dataset
from jsparse.store.sources import PRETRAINED_BLOCK_SIZE, open_source


@dataclasses.dataclass(frozen=True)
class Options:
    """Fine-tune with PEFT's LoRA, and give the held-out loss before and after. The tokenizer is the model's own."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A name on the Hugging Face Hub, or a folder."""
    rank: int = 16
    """The rank of the adapters, which sit on every linear layer of the blocks. 0 trains all weights instead."""
    alpha: float | None = None
    """The adapters are scaled by alpha / rank. Default: the rank."""
    block_size: int = PRETRAINED_BLOCK_SIZE
    """Context, in tokens; at most the model's own."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one. Matmuls are bfloat16 there, and float32 on a CPU."""
    compile: bool = False
    """Pass the loss through torch.compile."""
    json: bool = False
    """Print one JSON object."""
    dataset: DataConfig = dataclasses.field(default_factory=DataConfig)
    length: RunLength = dataclasses.field(default_factory=RunLength)
    seed: int = Initialisation.seed
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)

    def __post_init__(self) -> None:
        check_range(self, "rank", 0)


def learning_rate(step: int, steps: int, config: Optimizer) -> float:
    """Compute `jsparse.optim.schedules.warmup_cosine`, without JAX."""
    warmup = max(1, math.floor(round(steps * config.warmup_ratio, 6)))
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    fallen = (1 - math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.learning_rate * (1 - (1 - config.lr_min_ratio) * fallen)


class Tuner:
    def __init__(self, options: Options) -> None:
        self.config = config = options.optimizer
        gpu = options.device == "cuda" or (options.device == "auto" and torch.cuda.is_available())
        self.device = torch.device("cuda" if gpu else "cpu")
        torch.manual_seed(options.seed)
        dtype = torch.bfloat16 if gpu and options.rank else torch.float32  # PEFT keeps the adapters in float32.
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        if options.rank:
            adapters = peft.LoraConfig(
                r=options.rank,
                lora_alpha=options.alpha or options.rank,
                target_modules="all-linear",
                fan_in_fan_out=model.config.model_type == "gpt2",
            )
            model = peft.get_peft_model(model, adapters)
        self.model = model.to(self.device).eval()  # jsparse fine-tunes without dropout.
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in self.trained if (weight.ndim > 1) == matrix], "weight_decay": decay}
            for matrix, decay in ((True, config.weight_decay), (False, 0.0))
        ]
        betas = config.adam_beta1, config.adam_beta2
        self.adam = torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True)
        self._summed = torch.compile(self._summed_loss, dynamic=False, disable=not options.compile)

    def step(self, batch: Batch, lr: float) -> float:
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.zero_grad()
        loss = self._summed(*self._placed(batch)) / max(_targets(batch), 1)
        loss.backward()
        if self.config.grad_clip:
            torch.nn.utils.clip_grad_norm_(self.trained, self.config.grad_clip)
        self.adam.step()
        return loss.item()

    def evaluate(self, examples: Examples, batch_size: int) -> float:
        with torch.no_grad():
            sums = [(self._summed_loss(*self._placed(b)).item(), _targets(b)) for b in in_order(examples, batch_size)]
        return sum(loss for loss, _ in sums) / sum(count for _, count in sums)

    def _placed(self, batch: Batch) -> list[torch.Tensor]:
        return [torch.from_numpy(part).to(self.device, torch.int64) for part in (batch.inputs, batch.targets)]

    def _summed_loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            logits = self.model(input_ids=inputs, use_cache=False).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")


def fine_tune(options: Options) -> dict[str, Any]:
    data, length = load_dataset(options.dataset, options.block_size), options.length
    if data.validation is None:
        raise ValueError("there is no held-out data to score; give --val_data or --val_fraction")
    source = ShuffledEpochs(data.train, length.batch_size, options.seed)
    steps, tuner = length.count_steps(source.steps_per_epoch), Tuner(options)
    before, losses, seconds = tuner.evaluate(data.validation, length.batch_size), [], []
    for step in range(steps):
        start = time.perf_counter()
        losses.append(tuner.step(source(step), learning_rate(step, steps, options.optimizer)))
        seconds.append(time.perf_counter() - start)
        if step % 10 == 9:
            print(f"step {step + 1} of {steps}  loss {losses[-1]:.4f}", file=sys.stderr)
    return {
        "device": torch.cuda.get_device_name() if tuner.device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "peft": peft.__version__,
        "data_fingerprint": data.fingerprint,
        "trained_weights": sum(weight.numel() for weight in tuner.trained),
        "steps": steps,
        "val_loss_before": before,
        "val_loss_after": tuner.evaluate(data.validation, length.batch_size),
        "seconds_per_step": statistics.median(seconds),
        "losses": losses,
    }


def _targets(batch: Batch) -> int:
    return int((batch.targets != IGNORE).sum())


def main(words: list[str]) -> None:
    unused = "bias_correction", "optimizer", "input_scaling"
    settings = {name: setting for name, setting in settings_of(Options).items() if name not in unused}
    given = given_flags(settings, words, prog="peer_lora.py", description=Options.__doc__)
    name = given.get("model", Options.model)
    source = open_source(name)
    if source.kind not in ("hub", "delta"):
        raise ValueError(f"--model {name} is not a Hugging Face model; give a name on the hub, or a folder")
    given["tokenizer"] = source.tokenizer_name(given.get("tokenizer"))
    given.setdefault("block_size", source.described_model().block_size)
    options = updated(Options(), given)
    result = fine_tune(options)
    if options.json:
        print(json.dumps({"settings": flatten(options)} | result))
    else:
        print(
            "held-out loss {val_loss_before:.4f} before and {val_loss_after:.4f} after {steps:,} steps; "
            "{seconds_per_step:.3f} s a step on {device}, with {trained_weights:,} weights in training".format(**result)
        )


if __name__ == "__main__":
    with one_line_errors("peer_lora.py"):
        main(sys.argv[1:])
