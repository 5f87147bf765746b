"""Quantised weights: the devices hold working copies in the layers' format, and the host holds them in bfloat16."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.data.downloads import cache_folder
from jsparse.layers.formats import WeightFormat
from jsparse.training.placement import Placement
from jsparse.training.state import TrainState, Weights

Arrays = dict[str, np.ndarray]

HOST_DTYPE = np.dtype(jnp.bfloat16)
COPY_THREADS = 8
"""The number of large copies on the host at a time. One alone is bound by the page faults of its new array.

Their threads last as long as the run: new ones would land in other arenas of malloc, each of which keeps what it frees.
"""


class QuantizedWeights:
    """Looks after quantised weights that never change. A method that trains them has a subclass.

    A working copy follows from its host copy and its scale alone, so rounding never adds up and resuming is exact. A
    process keeps the host copies of its `rows` only. Where nothing is quantised, `names` is empty and states pass
    through unchanged.
    """

    changes = False
    """Whether the host copies are written to, and so must have memory of their own."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.model_info, self.rows = placement, placement.model_info, placement.host_rows
        self.names, self.stacks = self.model_info.scales.keys(), self.model_info.stacks
        self._specs = placement.param_specs
        self._formats = self.stacks.for_each_block(self.model_info.formats)
        self.scales = {name: weight_format.scale_of(name) for name, weight_format in self._formats.items()}
        """Each block's quantised weights, as the host names them, with the names of their scales."""
        self.mapped = False
        """Whether the host copies lie in mapped files."""

    def host_copy(self, values: Any) -> np.ndarray:
        copy = np.array(values, HOST_DTYPE, order="C", copy=(self.changes and not self.mapped) or None)
        return _in_a_file(copy) if self.mapped else copy

    def working_copy(self, name: str, host_copy: np.ndarray, scale: Any = None) -> Weights:
        """Put the quantised matrix on the mesh, with its scale: the given unsharded one, or one that suits it."""
        placement, scale_name = self.placement, self.stacks.stack_of(self.scales[name])
        matrix = placement.send(name, host_copy)
        encode = _encoder(self._formats[name], matrix.sharding, placement.shardings(self._specs[scale_name]))
        scale = None if scale is None else placement.shard(scale_name, scale)
        values, scale = jax.block_until_ready(encode(matrix, scale))
        return {name: values, self.scales[name]: scale}

    def attached(self, state: TrainState, host_copies: Arrays, *, first: bool) -> TrainState:
        """Return `state` with these host copies. `first` says that it has taken no step yet."""
        return state._replace(host_copies=host_copies or None)

    def detached(self, state: TrainState) -> TrainState:
        """Return `state` without the working copies and the host copies."""
        return state._replace(params={n: w for n, w in state.params.items() if n not in self.names}, host_copies=None)

    def rejoined(self, detached: TrainState, state: TrainState) -> TrainState:
        """Give `detached` back what was taken from `state`."""
        copies = {name: state.params[name] for name in self.names}
        return detached._replace(params=detached.params | copies, host_copies=state.host_copies)

    def moving(self, abstract: TrainState) -> TrainState:
        """Return the shapes of the state that a compiled move takes."""
        return abstract

    def move(self, state: TrainState, program: Callable[[TrainState], TrainState]) -> TrainState:
        """Run the compiled move."""
        return program(state._replace(host_copies=None))._replace(host_copies=state.host_copies)

    def for_checkpoint(self, state: TrainState) -> Callable[[Mapping[str, Any]], Arrays]:
        """Return a function that gives the host copies of `state`, from the other arrays of its checkpoint."""
        host_copies = state.host_copies or {}
        return lambda arrays: host_copies

    def hold(self, host_copies: Any, writing: Future[None] | None) -> None:
        """Leave what `for_checkpoint` gave unchanged until `writing` is done."""

    def host_bytes(self, abstract: TrainState) -> int:
        """Count the bytes on all hosts together, for the unsharded `abstract` state."""
        return sum(abstract.params[name].size for name in self.names) * HOST_DTYPE.itemsize


def _in_a_file(matrix: np.ndarray) -> np.ndarray:
    """Return a copy in a mapped file without a name, which the system removes when the run ends in any way."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(matrix.view(np.uint8).data)
            file.flush()
            return np.asarray(np.memmap(file, matrix.dtype, shape=matrix.shape))
    except OSError as error:
        raise ValueError(
            f"the host has no room for the originals of the 8-bit weights, and {folder} cannot take them "
            f"({error.strerror}); make room there, or set JSPARSE_CACHE_DIR to another folder"
        ) from error


@functools.cache
def _encoder(weight_format: WeightFormat, *shardings: Any) -> Any:
    def encode(matrix: Array, scale: Array | None) -> tuple[Array, Array]:
        scale = weight_format.choose_scale(matrix) if scale is None else scale
        return weight_format.encode(matrix, scale), scale

    return jax.jit(encode, out_shardings=shardings)
