"""Time PyTorch's own block-sparse matmuls on the patterns that `jsparse bench csr` has timed, on the same card.

jsparse bench csr --block_size 128 64 32 --in_features 4096 --out_features 4096 --tokens 8192 --json > blocks.json
python kernels/peer_blocks.py blocks.json

It needs torch with Triton. PyTorch gets the best of several tiles and of both layouts for each matmul, indices and
outputs that are made beforehand, and values and a dW that stay in the activations' type.
"""

import dataclasses
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from peers import microseconds, on_gpu
from torch import Tensor
from torch.sparse import _triton_ops as ops

from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors

# Tokens in a tile, GROUP_SIZE_ROW, warps and stages. PyTorch ships tuned ones only for the A100; these lie around them.
TILES = [(128, 4, 4, 1), (128, 1, 4, 3), (128, 4, 8, 3), (256, 4, 8, 2), (256, 4, 4, 4)]


@dataclasses.dataclass(frozen=True)
class Options:
    """Time torch.sparse's Triton kernels for BSR matrices, forward and backward, beside jsparse's times."""

    results: tyro.conf.Positional[Path]
    """What jsparse bench csr --block_size ... --json printed."""


class Matrix:
    """Random blocks at `positions` of a grid, with the indices of the matrix and of its transpose."""

    def __init__(self, positions: list[int], size: int, x: Tensor, dy: Tensor) -> None:
        self.shape, self.size, at = (dy.shape[1], x.shape[1]), size, torch.tensor(positions, device=x.device)
        self.rows, self.columns = at // (x.shape[1] // size), at % (x.shape[1] // size)
        self.order = self.columns.argsort(stable=True)
        self.values = torch.randn(len(at), size, size, device=x.device).to(x.dtype)
        self.by_row = self._indices(self.rows, self.columns, self.shape[0])
        self.by_column = self._indices(self.columns[self.order], self.rows[self.order], self.shape[1])

    def _indices(self, rows: Tensor, columns: Tensor, height: int) -> tuple[Tensor, Tensor]:
        offsets = torch.searchsorted(rows, torch.arange(height // self.size + 1, device=rows.device))
        return offsets.int(), columns.int()

    def bsr(self) -> Tensor:
        return torch.sparse_bsr_tensor(*self.by_row, self.values, self.shape, check_invariants=False)

    def transposed(self) -> Tensor:
        """The values change at every step, so moving them is part of dX."""
        values = self.values.mT.index_select(0, self.order)
        return torch.sparse_bsr_tensor(*self.by_column, values, self.shape[::-1], check_invariants=False)

    def blocks_of(self, dense: Tensor) -> Tensor:
        return dense.view(-1, self.size, self.shape[1] // self.size, self.size)[self.rows, :, self.columns]


def checked_time(call: Callable[[], Tensor], want: Tensor) -> float:
    """Measure microseconds, or give infinity for tiles that do not fit the card."""
    from triton.runtime.errors import OutOfResources

    try:
        got = call()
    except OutOfResources:
        return math.inf
    torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0.02 * want.abs().max().item())
    return microseconds(call)


def time_matmul(matrix: Callable[[], Tensor], x: Tensor, want: Tensor) -> float:
    """Time the best `matrix() @ x.T`, which is `want.T`. Changing to the feature-major layout costs nothing."""

    def time(tiles: tuple[int, ...], x: Tensor, out: Tensor) -> float:
        tokens, *rest = tiles
        meta = dict(zip(["GROUP_SIZE_ROW", "num_warps", "num_stages"], rest, strict=True))
        meta["SPLIT_N"] = x.shape[1] // math.gcd(tokens, x.shape[1])
        return checked_time(lambda: ops.bsr_dense_addmm(out, matrix(), x, beta=0, out=out, meta=meta), want.T)

    layouts = [(x.T.contiguous(), want.new_empty(want.T.shape)), (x.T, torch.empty_like(want).T)]
    return min(time(tiles, *layout) for tiles in TILES for layout in layouts)


def time_sampled(matrix: Matrix, dy: Tensor, x: Tensor, want: Tensor) -> float:
    """Time the best dW. The kernel has one program for a row of blocks, so it gets the tokens as a batch of shares."""

    def time(shares: int) -> float:
        left, right = dy.view(shares, -1, dy.shape[1]).mT, x.view(shares, -1, x.shape[1])
        indices = (index.expand(shares, -1).contiguous() for index in matrix.by_row)
        sums = matrix.values.new_empty(shares, *matrix.values.shape)
        tiled = (
            ops.tile_to_blocksize(left, (matrix.size, left.shape[2])),
            ops.tile_to_blocksize(right, (left.shape[2], matrix.size)),
        )
        # The kernel of `sampled_addmm`, without the copy of the pattern's values that it begins with.
        launch = functools.partial(ops._run_sampled_addmm_kernel, 1.0, 0.0, True, sums.shape[2:], left.shape[2])
        launch = functools.partial(launch, max(matrix.size, 64), sums, *indices, *tiled, None)
        return checked_time(lambda: launch() or sums.sum(0), want)

    return min(time(shares) for shares in (4, 8, 16) if len(x) % shares == 0)


def time_blocks(result: dict[str, Any], x: Tensor, dy: Tensor) -> dict[str, float]:
    matrix = Matrix(result["positions"], result["block_size"], x, dy)
    weight, dw = matrix.bsr().to_dense(), matrix.blocks_of(dy.T @ x)
    return {
        "y": time_matmul(matrix.bsr, x, x @ weight.T),
        "dX": time_matmul(matrix.transposed, dy, dy @ weight),
        "sparse dW": time_sampled(matrix, dy, x, dw),
        "dense dW": microseconds(lambda: matrix.blocks_of(dy.T @ x)),
    }


def main(options: Options) -> None:
    if not on_gpu():
        raise ValueError("PyTorch's block-sparse kernels need an NVIDIA card")
    ours = json.loads(options.results.read_text())
    if not all(result.get("positions") for result in ours["results"]) or ours["tokens"] % 16:
        raise ValueError(
            f"{options.results} must be for --block_size, densities above 0, and --tokens a multiple of 16"
        )
    if ours["device"] != torch.cuda.get_device_name():
        raise ValueError(f"{options.results} is from a {ours['device']}; run jsparse bench csr on this card")
    compare(ours, "cuda")


def compare(ours: dict[str, Any], device: str) -> None:
    warnings.filterwarnings("ignore", "Sparse ", UserWarning)
    torch.manual_seed(0)
    shape, dtype = ours["results"][0]["shape"], getattr(torch, ours["dtype"])
    dy, x = (torch.randn(ours["tokens"], features, device=device, dtype=dtype) for features in shape)
    weight = torch.randn(shape, device=device, dtype=dtype)
    dense = microseconds(lambda: (x @ weight.T, dy @ weight, dy.T @ x))
    print(f"{ours['device']}, PyTorch {torch.__version__}, microseconds. Dense cuBLAS takes {dense:.1f}.")
    for result in ours["results"]:
        times, own = time_blocks(result, x, dy), result["microseconds"]["block_linear"]
        total = times["y"] + times["dX"] + min(times["sparse dW"], times["dense dW"])
        parts = ", ".join(f"{name} {us:.1f}" for name, us in times.items())
        print(
            f"{result['name']} at {result['density']:.2f}: PyTorch {total:.1f} ({parts}); "
            f"jsparse {own:.1f}, {total / own:.2f}x PyTorch, {dense / own:.2f}x dense",
            flush=True,
        )


if __name__ == "__main__":
    with one_line_errors("peer_blocks.py"):
        main(parse(Options, sys.argv[1:], prog="peer_blocks.py"))
