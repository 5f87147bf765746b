"""Fine-tune a Hugging Face model with PEFT, on the batches and with the optimizer of `jsparse train`.

python kernels/peer_lora.py --model HuggingFaceTB/SmolLM2-135M --data my_books/ --steps 200 --rank 16

Records with chosen and rejected train by DPO, with the reference computed beforehand.
It needs torch, transformers and peft, and no JAX.
"""

import dataclasses
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import peft
import torch
import transformers

from jsparse.checks import check_range
from jsparse.cli.flags import given_flags
from jsparse.cli.main import one_line_errors
from jsparse.config.data import DataConfig
from jsparse.config.recipes import DEFAULT_BETA
from jsparse.config.run import Initialisation, Preference, RunLength
from jsparse.config.settings import flatten, settings_of, updated
from jsparse.config.training import Optimizer
from jsparse.data.batches import IGNORE, Examples, NumberedBatch, ShuffledEpochs, in_order
from jsparse.data.dataset import Dataset, load_dataset
from jsparse.data.scored import sample_starts
from jsparse.store.sources import PRETRAINED_BLOCK_SIZE, open_source


@dataclasses.dataclass(frozen=True)
class Options:
    """Fine-tune with PEFT's LoRA, and give the held-out loss before and after. The tokenizer is the model's own."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A name on the Hugging Face Hub, or a folder."""
    rank: int = 16
    """The rank of the adapters, which sit on every linear layer and expert. 0 trains all weights instead."""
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
    preference: Preference = dataclasses.field(default_factory=Preference)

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
            experts = {name.partition(".mlp.")[2] for name, weight in model.named_parameters() if weight.ndim == 3}
            adapters = peft.LoraConfig(
                r=options.rank,
                lora_alpha=options.alpha or options.rank,
                target_modules="all-linear",
                target_parameters=sorted(name for name in experts if name.startswith("experts.")) or None,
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

    def step(self, batch: Any, lr: float) -> float:
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.zero_grad()
        loss = self._loss(batch, self._summed) / max(_targets(batch), 1)
        loss.backward()
        if self.config.grad_clip:
            torch.nn.utils.clip_grad_norm_(self.trained, self.config.grad_clip)
        self.adam.step()
        return loss.item()

    def evaluate(self, examples: Examples, batch_size: int) -> float:
        with torch.no_grad():
            sums = [(self._loss(b, self._summed_loss).item(), _targets(b)) for b in in_order(examples, batch_size)]
        return sum(loss for loss, _ in sums) / sum(count for _, count in sums)

    def _loss(self, batch: Any, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Sum the loss of `batch` with `_summed_loss`, which `function` is, maybe compiled."""
        return function(*self._placed(batch.inputs, batch.targets))

    def _placed(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        return [torch.from_numpy(array).to(self.device, torch.int64) for array in arrays]

    def _summed_loss(self, inputs: torch.Tensor, targets: torch.Tensor, positions: Any = None) -> torch.Tensor:
        """With `positions`, each token's loss is left unsummed."""
        reduction = "sum" if positions is None else "none"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            logits = self.model(input_ids=inputs, position_ids=positions, use_cache=False).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(
                logits, targets.flatten(), ignore_index=IGNORE, reduction=reduction
            )


class PairTuner(Tuner):
    """The samples of a pair have an odd number and the next. Transformers parts a row where positions restart."""

    def __init__(self, options: Options, data: Dataset) -> None:
        assert data.samples is not None
        super().__init__(options)
        self.beta = options.preference.beta or DEFAULT_BETA
        self.reference = torch.zeros(data.samples.size, device=self.device)
        with torch.no_grad():
            for examples in filter(None, (data.train, data.validation)):
                for batch in in_order(examples, options.length.batch_size):
                    sums = self._log_probs(batch, self._summed)
                    self.reference = torch.where(sums != 0, sums, self.reference)

    def _loss(self, batch: Any, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        ratios, (chosen,) = self._log_probs(batch, function) - self.reference, self._placed(_chosen(batch))
        return -torch.nn.functional.logsigmoid(self.beta * (ratios[chosen] - ratios[chosen + 1])).sum()

    def _log_probs(self, batch: Any, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Return each sample's sum by its number, and zero for those of other batches."""
        places = np.arange(batch.inputs.shape[1])
        positions = places - np.maximum.accumulate(places * sample_starts(batch), axis=1)
        *tokens, numbers = self._placed(batch.inputs, batch.targets, positions, batch.numbers.ravel())
        return torch.zeros_like(self.reference).index_add(0, numbers, -function(*tokens))


def fine_tune(options: Options) -> dict[str, Any]:
    data, length = load_dataset(options.dataset, options.block_size), options.length
    if data.validation is None:
        raise ValueError("there is no held-out data to score; give --val_data or --val_fraction")
    source = ShuffledEpochs(data.train, length.batch_size, options.seed)
    if data.objective not in ("sft", "dpo") or data.sources:
        raise ValueError("this peer trains by sft or dpo, and without --data_weights")
    steps = length.count_steps(source.steps_per_epoch)
    tuner = PairTuner(options, data) if data.objective == "dpo" else Tuner(options)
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


def _targets(batch: Any) -> int:
    return len(_chosen(batch)) if isinstance(batch, NumberedBatch) else int((batch.targets != IGNORE).sum())


def _chosen(batch: NumberedBatch) -> np.ndarray:
    return np.unique(batch.numbers[batch.numbers % 2 == 1])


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
