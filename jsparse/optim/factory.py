"""The trainer's update rules, over parameters by name."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jsparse.config.training import Optimizer
from jsparse.optim.adam import chunked_adam
from jsparse.optim.chunked import chunked as make_chunked
from jsparse.optim.muon import Matrix, orthogonalize

CustomOptimizer: TypeAlias = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]
"""An optax rule with a learning rate of its own, or a function that makes one from the run's."""


@dataclasses.dataclass(frozen=True)
class OptimizerFactory:
    """The rule that `config` names, or `custom`. `dtype` is the type of its products, if it has any."""

    config: Optimizer
    custom: CustomOptimizer | None
    dtype: DTypeLike
    implementation: str | None

    @property
    def is_adam(self) -> bool:
        return self.custom is None and self.config.optimizer == "adam"

    @property
    def scales_by_inputs(self) -> bool:
        return self.custom is None and self.config.optimizer == "muon" and self.config.input_scaling

    def at(
        self, rate: ArrayLike, matrices: Mapping[str, Matrix], *, chunk_size: int = 1, chunked: Collection[str] = ()
    ) -> optax.GradientTransformationExtraArgs:
        """The transformation of one step. Its `update` takes `active` and `skip`, and its state has a `count`.

        `matrices` are the leaves that are weights of linear layers, and `chunked` those that are cut into chunks.
        """
        chunks: dict[str, Any] = {"chunk_size": chunk_size, "chunked": chunked, "implementation": self.implementation}
        if self.is_adam:
            return _adam(self.config, rate, **chunks)
        if self.custom is None:
            return make_chunked(RULES[self.config.optimizer](self, rate, matrices), **chunks)
        rule = self.custom(rate) if callable(self.custom) else self.custom
        if not isinstance(rule, optax.GradientTransformation):
            raise ValueError(
                f"`optimizer` must be or give an optax rule, such as optax.lion, not {type(rule).__name__}"
            )
        return make_chunked(rule, **chunks)


def _adam(config: Optimizer, rate: Any, **chunks: Any) -> optax.GradientTransformationExtraArgs:
    return chunked_adam(
        rate,
        weight_decay=config.weight_decay,
        bias_correction=config.bias_correction,
        b1=config.adam_beta1,
        b2=config.adam_beta2,
        eps=config.adam_eps,
        decay_mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        **chunks,
    )


def _muon(rule: OptimizerFactory, rate: Any, matrices: Mapping[str, Matrix]) -> optax.GradientTransformation:
    config = rule.config
    muon = optax.chain(
        optax.trace(config.adam_beta1, nesterov=True, accumulator_dtype=rule.dtype),
        orthogonalize(matrices, rule.dtype),
        optax.add_decayed_weights(config.weight_decay) if config.weight_decay else optax.identity(),
        optax.scale(-rate),
    )
    return optax.partition(
        {"muon": muon, "adam": _adam(config, rate, chunk_size=1, chunked=())},
        lambda params: {n: None if p is None else "muon" if n in matrices else "adam" for n, p in params.items()},
    )


RULES: dict[str, Callable[[OptimizerFactory, Any, Mapping[str, Matrix]], optax.GradientTransformation]] = {
    "muon": _muon
}
"""Beside Adam, by the name in `Optimizer.optimizer`. One that is not elementwise must use `Matrix.gather`."""
