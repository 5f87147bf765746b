"""The names of the kernels' back ends. Each is a folder of `kernels/`. Flags need them, so no JAX is imported here."""

from typing import Literal

Implementation = Literal["xla", "triton", "mosaic"]
ImplementationOrAuto = Literal["auto", Implementation]
