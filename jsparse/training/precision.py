"""Whether a run's products take 8 bits."""

import statistics

from flax import nnx

from jsparse.chunks.layer import Linear
from jsparse.kernels import dispatch
from jsparse.parallel.layers import VocabularyTable
from jsparse.training.anatomy import Anatomy

LEAST_WIDTH = 2048
"""A product's cost grows with the square of the width, and that of the casts only with the width."""


def takes_fp8(precision: str, anatomy: Anatomy) -> bool:
    """`auto` asks the device that is being traced for."""
    if precision != "auto":
        return precision == "fp8"
    widths = [module.in_features for _, module in nnx.iter_modules(anatomy.model) if isinstance(module, Linear)]
    wide = bool(widths) and statistics.median_low(widths) >= LEAST_WIDTH
    return wide and anatomy.roles.compute_dtype.itemsize == 2 and dispatch.has_fp8()


def set_fp8(model: nnx.Module) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear | VocabularyTable):
            module.fp8 = True
