"""The type in which sums are taken."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def sum_dtype(*arrays: Array) -> np.dtype:
    """The type in which sums over these arrays are taken: float32, unless one of them is wider."""
    return jnp.result_type(jnp.float32, *(array.dtype for array in arrays if array.dtype.itemsize > 1))
