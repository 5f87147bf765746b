"""The optimizer that a run's settings ask for, over parameters by name."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import optax
from jax.typing import ArrayLike, DTypeLike

from jsparse.config.training import Optimizer
from jsparse.names import named_leaves
from jsparse.optim.adam import chunked_adam
from jsparse.optim.chunked import chunked as make_chunked
from jsparse.optim.muon import Matrix, orthogonalize

CustomOptimizer: TypeAlias = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]
"""An optax optimizer with a learning rate of its own, or a function that makes one from the run's learning rate."""


@dataclasses.dataclass(frozen=True)
class OptimizerFactory:
    """Builds the optimizer that `config` names, or else `custom`. Muon's matmuls run in `dtype`."""

    config: Optimizer
    custom: CustomOptimizer | None
    dtype: DTypeLike
    implementation: str | None
    is_stack: Callable[[str], bool]
    """Says whether the parameter of a name is a stack of several blocks' parameters."""

    @property
    def is_adam(self) -> bool:
        return self.custom is None and self.config.optimizer == "adam"

    @property
    def scales_by_inputs(self) -> bool:
        return self.custom is None and self.config.optimizer == "muon" and self.config.input_scaling

    def at(
        self,
        learning_rate: ArrayLike,
        matrices: Mapping[str, Matrix],
        *,
        chunk_size: int = 1,
        chunked: Collection[str] = (),
    ) -> optax.GradientTransformationExtraArgs:
        """Build the transformation of one step. Its `update` takes `active` and `skip`, and its state has a `count`.

        `matrices` are the leaves that are weights of linear layers, and `chunked` those that are cut into chunks.
        """
        chunks: dict[str, Any] = {"chunk_size": chunk_size, "chunked": chunked, "implementation": self.implementation}
        if self.is_adam:
            return _adam(self, learning_rate, **chunks)
        if self.custom is None:
            return make_chunked(OPTIMIZERS[self.config.optimizer](self, learning_rate, matrices), **chunks)
        optimizer = self.custom(learning_rate) if callable(self.custom) else self.custom
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(
                f"`optimizer` must be or give an optax optimizer, such as optax.lion, not {type(optimizer).__name__}"
            )
        return make_chunked(optimizer, **chunks)


def _adam(factory: OptimizerFactory, learning_rate: Any, **chunks: Any) -> optax.GradientTransformationExtraArgs:
    def matrices(params: Any) -> dict[str, bool]:
        return {name: leaf.ndim - factory.is_stack(name) > 1 for name, leaf in named_leaves(params).items()}

    config = factory.config
    return chunked_adam(
        learning_rate,
        weight_decay=config.weight_decay,
        bias_correction=config.bias_correction,
        b1=config.adam_beta1,
        b2=config.adam_beta2,
        eps=config.adam_eps,
        decay_mask=matrices,
        **chunks,
    )


def _muon(
    factory: OptimizerFactory, learning_rate: Any, matrices: Mapping[str, Matrix]
) -> optax.GradientTransformation:
    """Build Muon for `matrices`, with Adam for the other parameters."""
    config = factory.config
    muon = optax.chain(
        optax.trace(config.adam_beta1, nesterov=True, accumulator_dtype=factory.dtype),
        orthogonalize(matrices, factory.dtype),
        optax.add_decayed_weights(config.weight_decay) if config.weight_decay else optax.identity(),
        optax.scale(-learning_rate),
    )

    def labels(params: Mapping[str, Any]) -> dict[str, str | None]:
        names = {name: "muon" if name in matrices else "adam" for name in params}
        return {name: None if params[name] is None else label for name, label in names.items()}

    return optax.partition({"muon": muon, "adam": _adam(factory, learning_rate, chunk_size=1, chunked=())}, labels)


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {"muon": _muon}
"""The optimizers beside Adam, by their name in the settings. One that is not elementwise must use `Matrix.gather`."""
