"""What the kernels read of a `CSRPattern`."""

from typing import Protocol

from jax import Array

from jsparse.kernels.csr_bitmap import Bitmap
from jsparse.kernels.csr_rows import Rows

MAX_SIDE = 2**24


class Pattern(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def nnz(self) -> int: ...

    @property
    def density(self) -> float: ...

    @property
    def rows(self) -> Array: ...

    @property
    def columns(self) -> Array: ...

    @property
    def by_row(self) -> Rows: ...

    @property
    def by_column(self) -> Rows: ...

    @property
    def bitmap(self) -> Bitmap | None: ...
