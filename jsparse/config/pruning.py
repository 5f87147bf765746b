"""The settings of a model whose matrices are sparse."""

import dataclasses
from typing import Literal

from jsparse.checks import check_choices, check_range, check_size
from jsparse.config.methods import Full, MethodConfig
from jsparse.config.training import Execution

WEIGHT_BLOCKS = 1, 16, 32, 64, 128

_UNUSED_BY_SCHEDULE = {
    "rigl": "",
    "set": "",
    "gradual": "regrow_share calibration_rows",
    "fixed": "prune_interval prune_until regrow_share",
}


@dataclasses.dataclass(frozen=True)
class Pruning:
    """Sparse weights."""

    weight_density: float = 1.0
    """Share of the weights in --sparse_layers that is not zero. 1 is a dense model."""
    weight_block: int = 1
    """Weights stay or go in squares of this side: 16, 32, 64 or 128, which suit tensor cores, or 1 for single ones."""
    sparse_layers: Literal["mlp", "all"] = "mlp"
    """The matrices of the MLPs, or those of attention too."""
    weight_schedule: Literal["rigl", "set", "gradual", "fixed"] = "rigl"
    """rigl moves the smallest weights to where the gradient is largest, and set to random places. gradual begins dense
    and prunes the smallest; its steps cost as much as dense ones. fixed keeps the first pattern."""
    prune_interval: int = 100
    """Steps between changes of the pattern."""
    prune_until: float = 0.75
    """Share of the run after which the pattern stays."""
    regrow_share: float = 0.3
    """Share of the non-zeros that moves at first. It falls to 0 along a half cosine."""
    calibration_rows: int = 64
    """Rows of the data on which the activations of --init_from are measured, to prune it. 0 prunes by weight alone."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "weight_density prune_until regrow_share", 0, 1, ends="(]")
        check_range(self, "prune_interval", 1)
        check_range(self, "calibration_rows", 0)
        check_size(self, "prune_interval calibration_rows", 2**31 - 1)
        if self.weight_block not in WEIGHT_BLOCKS:
            sizes = ", ".join(map(str, WEIGHT_BLOCKS))
            raise ValueError(f"`weight_block` must be one of {sizes}, not {self.weight_block}")
        for name in (field.name for field in dataclasses.fields(self)):
            if getattr(self, name) == getattr(Pruning, name):
                continue
            if not self.prunes:
                raise ValueError(f"`{name}` has no effect without a `weight_density` under 1; add that, or drop it")
            if name in _UNUSED_BY_SCHEDULE[self.weight_schedule].split():
                raise ValueError(f"`{name}` has no effect with `weight_schedule` {self.weight_schedule}; leave it out")

    @property
    def prunes(self) -> bool:
        return self.weight_density < 1

    @property
    def stores_sparse(self) -> bool:
        """Whether the state holds only the non-zeros. Gradual pruning changes their number, so it holds the zeros."""
        return self.prunes and self.weight_schedule != "gradual"

    def check_beside(self, method: MethodConfig, execution: Execution) -> None:
        """Refuse the settings that need dense matrices."""
        if self.prunes and not isinstance(method, Full):
            raise ValueError(
                f"{method.title} needs dense matrices; leave out `weight_density`, or train with `method` full"
            )
        if self.prunes and execution.tensor_parallel > 1:
            raise ValueError("`tensor_parallel` needs dense matrices; leave it out, or give `weight_density` 1")
