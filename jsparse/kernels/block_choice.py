"""Which back end runs a block-sparse product."""

import importlib
from types import ModuleType
from typing import Literal

from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.block_rows import Blocks

Kernel = Literal["forward", "dx", "dw"]


def block_backend(kernel: Kernel, pattern: Blocks, x: Array, implementation: str | None) -> ModuleType:
    dispatch.resolve(implementation)
    return importlib.import_module("jsparse.kernels.xla.block")
