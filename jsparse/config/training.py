"""The settings of a train step: its optimizer, and how it is computed."""

import dataclasses
from typing import Any, Literal

from jsparse.checks import check_choices, check_range, check_size
from jsparse.implementations import ImplementationOrAuto

GIB = 2**30
MEMORY_OPTIONS = "grad_accum", "remat", "tile_mlp", "offload_activations"
"""The settings that save activations, and change a step's result by rounding only."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The optimizer and the schedule of its learning rate."""

    learning_rate: float = 5e-4
    """The peak learning rate. With auto, the run finds it from a trial step. For a window, tune takes it as a share
    of each matrix's root mean square, which is near 0.01."""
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
    """The last step's learning rate over the peak; the fall is a half cosine."""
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
    """The type of activations and matmuls; auto is bfloat16 on an accelerator. Master weights are float32."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    grad_accum: int = 1
    """Gradient accumulation: the micro-batches that each batch is cut into, to save memory."""
    remat: bool = False
    """Gradient checkpointing: recompute each block in the backward pass, to save memory."""
    tile_mlp: bool = False
    """Run each MLP on 2,048 tokens at a time, and recompute it in the backward pass, to save memory on long rows."""
    offload_activations: bool = False
    """Recompute each block as --remat does, and keep its input in the host's memory until then."""
    offload: bool = False
    """Keep the blocks' matrices in the host's memory, and pass them through the device a block at a time. Each block is
    recomputed as with --remat. It needs a window or LoRA, and one device."""
    offload_optimizer: bool = False
    """Do as --offload, and keep a window's master weights and optimizer state in the host's memory too."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: 10 for a small model on an accelerator, else 1."""
    tensor_parallel: int = 1
    """Devices that share each layer."""
    data_parallel: int | None = None
    """Replicas that share each batch. Default: as many as the devices and the batch allow."""
    device_memory: float | None = None
    """GiB that the memory plan may count on for each device. Default: what the device reports."""
    host_memory: float | None = None
    """GiB that the memory plan may count on for the host. Default: what the host or its container has."""
    precision: Literal["auto", "bf16", "fp8", "int8"] = "bf16"
    """fp8 rounds the operands of the forward and dX matmuls to 8 bits, and so does int8, which needs a window or LoRA;
    bf16 leaves them in --dtype. auto takes fp8 on a card that has it and int8 on Ampere, for a model at least 1152 wide
    whose predictions they hardly change."""
    resting_precision: Literal["auto", "bf16", "fp8"] = "auto"
    """With a window or LoRA, fp8 holds the blocks' matrices in one byte a weight on the device, on any card, and their
    bfloat16 originals on the host. auto does so with matmuls in fp8, and keeps float32 under --dtype float32."""
    float32_logits: bool = False
    """Keep a training step's logits in float32. A run turns this on if bfloat16 ones change the predictions."""
    shard_weights: bool = False
    """FSDP: shard the weights and the optimizer's state over the replicas, which gather a layer when they need it."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "grad_accum steps_per_call tensor_parallel data_parallel", 1)
        check_size(self, "steps_per_call", 2**16)
        check_range(self, "device_memory host_memory", 0, ends="()")
        if self.precision == "int8" and self.resting_precision != "auto":
            raise ValueError("`precision` int8 holds the weights in int8 too; give `resting_precision` auto")

    @property
    def names_eight_bits(self) -> bool:
        """Whether 8-bit matmuls are asked for by name."""
        return self.precision in ("fp8", "int8")

    @property
    def rests_in_float32(self) -> bool:
        """Whether a window or LoRA holds the frozen matrices in float32, and does not round them to bfloat16."""
        return self.dtype == "float32" and self.resting_precision == "auto" and not self.names_eight_bits

    @property
    def recomputes(self) -> bool:
        """Whether the backward pass computes each block again."""
        return self.remat or self.offload_activations or self.offloads

    @property
    def offloads(self) -> bool:
        """Whether the blocks' matrices lie on the host."""
        return self.offload or self.offload_optimizer

    @property
    def replicas(self) -> int | None:
        """The `data_parallel` that was given, or that offload implies."""
        return self.data_parallel or (1 if self.offloads else None)

    @property
    def passes(self) -> int:
        """The passes through the model in a step. Offloaded blocks take all micro-batches in one."""
        return 1 if self.offloads else self.grad_accum

    @property
    def backend(self) -> str | None:
        return None if self.implementation == "auto" else self.implementation


MODES: dict[str, dict[str, Any]] = {
    "dense_baseline": {"active_fraction": 1.0},
    "sparse_full_dX": {"sparse_dx": False},
    "sparse_sparse_dX": {"sparse_dx": True},
}
"""The three backward passes that are compared, as settings."""
Mode = Literal["dense_baseline", "sparse_full_dX", "sparse_sparse_dX"]
