"""The settings of a train step."""

import dataclasses
from typing import Any, Literal

from jsparse.checks import check_choices, check_range, check_size
from jsparse.implementations import ImplementationOrAuto

HELD_STEPS = 50
MEMORY_OPTIONS = "grad_accum", "remat"
"""The settings that save activations, and change a step's result by rounding only."""


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """What trains."""

    active_fraction: float = 0.1
    """Share of the blocks' matrices that trains in a step, after annealing. 1 is dense training."""
    chunk_size: int = 64
    """Output rows in a chunk."""
    warmup_steps: int = 50
    """Dense steps at the start, which give every chunk a score. The learning rate's warm-up is --warmup_ratio."""
    anneal_steps: int = 200
    """Steps in which the active share falls from 1 to active_fraction."""
    policy: str = "predicted_magnitude"
    """How chunks are chosen: predicted_magnitude, importance, random or oracle_current."""
    budget: Literal["chunks", "weights"] = "chunks"
    """What active_fraction counts."""
    sparse_dx: bool = False
    """Take dX from the active chunks only: faster, and no longer the true gradient."""
    reselect_interval: int | None = None
    """Steps for which a selection is held. Default: 50 with the importance policy or compact state, else 1. A window
    is held for 50 too, or for fewer if the run would not get round all columns."""
    optimizer_state: Literal["full", "compact"] = "full"
    """compact keeps float32 weights and moments for the active chunks only. It is the default when fine-tuning."""
    train_embeddings: bool = False
    """Train the embeddings and the head too; with a window or LoRA, also the norms. With full state all do anyway."""
    method: Literal["chunks", "window"] = "chunks"
    """What --active_fraction is a share of: chunks of rows that a policy picks, or a moving window of input columns."""
    lora: int | None = None
    """Freeze the blocks' matrices, and train LoRA adapters of this rank in their place."""
    relative_rate: bool = False
    """With a window, --learning_rate is a share of each matrix's root mean square, so one value suits any model."""
    train_unlearnt_tokens: bool = False
    """Where the embeddings are frozen, still train the rows of the data's added tokens that the base never learnt."""
    train_tokens: tuple[int, ...] = ()
    """The ids whose rows train where the embeddings are frozen, in place of those."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "active_fraction", 0, 1, ends="(]")
        check_range(self, "chunk_size reselect_interval lora", 1)
        check_range(self, "warmup_steps anneal_steps", 0)
        check_size(self, "warmup_steps reselect_interval chunk_size", 2**31 - 1)
        check_size(self, "anneal_steps lora", 2**24)
        if self.lora and (self.method == "window" or self.active_fraction < 1):
            raise ValueError(
                "`lora` trains adapters in place of the matrices; leave out `method` and `active_fraction`"
            )
        if self.relative_rate and self.method != "window":
            raise ValueError("`relative_rate` has no effect without `method` window; add that, or drop it")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The update rule and its schedule."""

    learning_rate: float = 5e-4
    """The peak rate."""
    weight_decay: float = 0.1
    """Decoupled decay, on matrices only."""
    adam_beta1: float = 0.9
    """Decay of the first moment, and of Muon's momentum."""
    adam_beta2: float = 0.95
    """Decay of the second moment."""
    adam_eps: float = 1e-8
    """Added to the root of the second moment."""
    bias_correction: bool = True
    """Adam's correction of the first steps, counted for each chunk."""
    grad_clip: float = 1.0
    """Largest global norm of the gradient; 0 turns clipping off."""
    warmup_ratio: float = 0.02
    """The learning rate's warm-up: the share of the run in which it rises linearly."""
    lr_min_ratio: float = 0.1
    """The last step's rate over the peak; the fall is a half cosine."""
    optimizer: Literal["adam", "muon"] = "adam"
    """adam is AdamW. muon orthogonalises the updates of the blocks' matrices, and leaves the rest to AdamW."""
    input_scaling: bool = False
    """With a window or LoRA, Muon moves the weights less in columns whose inputs are large, which forgets less."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "learning_rate adam_eps", 0, ends="()")
        check_range(self, "weight_decay grad_clip", 0)
        check_range(self, "adam_beta1 adam_beta2", 0, 1)
        check_range(self, "warmup_ratio lr_min_ratio", 0, 1, ends="[]")


PLAIN_ADAM = Optimizer(
    weight_decay=0, adam_beta2=0.999, bias_correction=False, grad_clip=0, warmup_ratio=0, lr_min_ratio=1
)
"""The Shakespeare recipe: a constant rate, and no bias correction, decay or clipping."""


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a step is computed. These change its result by rounding only."""

    device: Literal["auto", "cpu", "gpu", "cuda", "tpu"] = "auto"
    """auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations and products; auto is bfloat16 on an accelerator. Master weights are float32."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    grad_accum: int = 1
    """Micro-batches that each batch is cut into, to save memory."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: 10 for a small model on an accelerator, else 1."""
    tensor_parallel: int = 1
    """Devices that share each layer."""
    data_parallel: int | None = None
    """Replicas that share each batch. Default: as many as the devices and the batch allow."""
    device_memory: float | None = None
    """GiB that the memory plan may count on for each device. Default: what the device reports."""
    precision: Literal["auto", "bf16", "fp8"] = "bf16"
    """fp8 rounds the operands of the forward and dX products to 8 bits; bf16 leaves them in --dtype. auto takes fp8 on
    a card that has it, for a model at least 1152 wide whose predictions it hardly changes."""
    resting_precision: Literal["auto", "bf16", "fp8"] = "auto"
    """With a window or LoRA, fp8 holds the blocks' matrices in one byte a weight on the device, on any card, and their
    bfloat16 originals on the host. auto does so with products in fp8, and keeps float32 under --dtype float32."""
    float32_logits: bool = False
    """Keep a training step's logits in float32. A run turns this on if bfloat16 ones change the predictions."""
    shard_weights: bool = False
    """Divide the weights and the optimizer's state among the replicas, which gather a layer when they need it."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "grad_accum steps_per_call tensor_parallel data_parallel", 1)
        check_size(self, "steps_per_call", 2**16)
        check_range(self, "device_memory", 0, ends="()")

    @property
    def rests_in_float32(self) -> bool:
        """Whether a window or LoRA holds the frozen matrices in float32, and does not round them to bfloat16."""
        return self.dtype == "float32" and self.resting_precision == "auto" and self.precision != "fp8"

    @property
    def backend(self) -> str | None:
        return None if self.implementation == "auto" else self.implementation


MODES: dict[str, dict[str, Any]] = {
    "dense_baseline": {"active_fraction": 1.0},
    "sparse_full_dX": {"sparse_dx": False},
    "sparse_sparse_dX": {"sparse_dx": True},
}
"""The three backward passes that are compared, as changes to a `Sparsity`."""
Mode = Literal["dense_baseline", "sparse_full_dX", "sparse_sparse_dX"]
