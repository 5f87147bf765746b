"""Whether a run's products, and its resting weights, take 8 bits."""

import statistics

import jax
import numpy as np
from flax import nnx

from jsparse.config.training import Sparsity
from jsparse.kernels import dispatch
from jsparse.layers.linear import ChunkLinear, Linear
from jsparse.layers.lora import LoRALinear
from jsparse.layers.parallel import VocabularyTable
from jsparse.parallel.mesh import AnyMesh, processes_of, shards_span_processes
from jsparse.training.model_info import ModelInfo

LEAST_WIDTH = 1152
"""The narrowest at which a gain was measured. Products grow with the square of the width, and casts with the width."""


def takes_fp8(precision: str, model_info: ModelInfo) -> bool:
    """`auto` asks the device that is being traced for."""
    if precision != "auto":
        return precision == "fp8"
    widths = [module.in_features for _, module in nnx.iter_modules(model_info.model) if isinstance(module, Linear)]
    wide = bool(widths) and statistics.median_low(widths) >= LEAST_WIDTH
    return wide and model_info.roles.compute_dtype.itemsize == 2 and dispatch.has_fp8()


def set_fp8(model: nnx.Module) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear | VocabularyTable):
            module.fp8 = True


def why_not_narrow(sparsity: Sparsity, model_info: ModelInfo, mesh: AnyMesh) -> str | None:
    """What keeps the layers' weights from resting in 8 bits, if anything does."""
    if not (sparsity.lora or sparsity.method == "window"):
        return "needs `method` window or `lora`"
    if model_info.roles.frozen_dtype is None:
        return "cannot serve your own model, which may read its weights outside its layers"
    if shards_span_processes(mesh):
        return "needs the `tensor_parallel` shards of a layer in one process"
    if model_info.replicas.size > 1 and model_info.axis.size > 1 and len(processes_of(mesh)) > 1:
        return "cannot go with both `shard_weights` and `tensor_parallel` in several processes"
    return None


def rests_in_fp8(precision: str, obstacle: str | None, *, fp8_products: bool) -> bool:
    if precision == "fp8" and obstacle:
        raise ValueError(f"`resting_precision` fp8 {obstacle}; leave it out")
    return precision == "fp8" or (precision == "auto" and fp8_products and not obstacle)


def add_scales(model: nnx.Module) -> None:
    """Give each layer of the abstract `model` whose weight rests a scale for 8 bits."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, ChunkLinear | LoRALinear):
            module.weight_scale = nnx.data(nnx.Param(jax.ShapeDtypeStruct((), np.float32)))
