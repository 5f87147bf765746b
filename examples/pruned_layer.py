"""Load a pruned layer from a file, train the weights that are left to make up for the others, and save it.

python examples/pruned_layer.py
"""

import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import scipy.io
import scipy.sparse
from flax import nnx
from jax import Array

from jsparse import CSRLinear, load_csr, save_csr


@nnx.jit
def step(layer: CSRLinear, optimizer: nnx.Optimizer, x: Array, target: Array) -> Array:
    error, grads = nnx.value_and_grad(lambda layer: jnp.square(layer(x) - target).mean() / target.var())(layer)
    optimizer.update(layer, grads)
    return error


def main(folder: Path, steps: int = 200) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(32, 256))
    x = rng.normal(size=(128, 8)) @ rng.normal(size=(8, 256))  # Inputs that move together can stand in for each other.
    # Any tool may have written the file. Here scipy keeps the largest tenth of the weights.
    scipy.io.mmwrite(folder / "pruned.mtx", scipy.sparse.coo_array(dense * (abs(dense) > np.quantile(abs(dense), 0.9))))

    layer = CSRLinear.from_csr(*load_csr(folder / "pruned.mtx"))
    optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
    errors = [float(step(layer, optimizer, jnp.asarray(x), jnp.asarray(x @ dense.T))) for _ in range(steps)]
    save_csr(folder / "mended.mtx", layer.pattern, layer.values[...])
    print(f"{layer.pattern} misses {errors[0]:.1%} of the dense layer's variance, and {errors[-1]:.1%} after training")
    return errors[0], errors[-1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
