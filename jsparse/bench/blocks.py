"""Forward plus backward time of `block_linear`, beside a dense layer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, get_args

from jax.typing import DTypeLike

from jsparse.bench.csr import Result, both_passes, dense_passes
from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.kernels.choice import BlockKernel, block_backend_name
from jsparse.kernels.dispatch import kernel_back_ends
from jsparse.sparse.block_matmul import block_linear
from jsparse.sparse.block_pattern import BlockPattern


@dataclasses.dataclass(frozen=True)
class BlockResult(Result):
    """`method` names the back ends of y, dX and dW. With the `positions`, a peer can time the same pattern."""

    block_size: int
    positions: list[int]


def measure(patterns: Sequence[BlockPattern], tokens: int, dtype: DTypeLike, *, detail: bool = False) -> list[Result]:
    """Time patterns of one shape with random float32 values. `detail` adds each back end that the device has."""
    shape = patterns[0].shape
    dy, x = (normal((tokens, features), dtype, seed) for seed, features in enumerate(shape, 1))
    contenders: dict[str, Any] = {"block_linear": None} | {n: n for n in ("xla", *kernel_back_ends()) if detail}
    jobs = [Job(dense_passes, (dy, x, normal(shape, dtype)))]
    for pattern in patterns:
        args = dy, x, normal((pattern.n_blocks, pattern.block_size, pattern.block_size), "float32"), pattern
        layers = (functools.partial(block_linear, implementation=name) for name in contenders.values())
        jobs += [Job(functools.partial(both_passes, layer), args) for layer in layers]
    times = iter(time_jobs(jobs))
    dense = next(times)
    return [
        BlockResult(
            f"blocks of {pattern.block_size}",
            shape,
            pattern.nnz,
            pattern.density,
            " ".join(block_backend_name(kernel, pattern, x, None) for kernel in get_args(BlockKernel)),
            {name: next(times) for name in contenders} | {"dense": dense},
            pattern.block_size,
            pattern.positions().tolist(),
        )
        for pattern in patterns
    ]
