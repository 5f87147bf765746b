"""All that jsparse takes from JAX's private modules."""

from jax._src.config import _check_vma as check_vma
from jax._src.cudnn import fused_attention_stablehlo as cudnn  # `jax.nn.dot_product_attention` takes no offsets.
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # Public from JAX 0.11 on.
from jax._src.pallas.mpmd import _mpmd_map as mpmd_map

__all__ = ["InterpretGPUParams", "check_vma", "cudnn", "dce_jaxpr", "mpmd_map"]
