"""An optax rule on some of the parameters, in a tree that its masks and labels still recognise."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.names import named_leaves, replace_leaves


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Absent:
    """Stands for a leaf that is left out. `jax.tree.map` skips it, like `None`, but a mask may still ask its shape."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class SubtreeRule:
    """`rule` for any of the leaves of `tree`, which are given and returned by name."""

    def __init__(self, rule: optax.GradientTransformation, tree: Any) -> None:
        self.rule, self.structure = optax.with_extra_args_support(rule), jax.tree.structure(tree)
        self.absent = {name: _Absent(jnp.shape(leaf), leaf.dtype) for name, leaf in named_leaves(tree).items()}

    def init(self, params: Mapping[str, Array]) -> Any:
        """The rule's own state, with `None` for the other leaves."""
        state = self.rule.init(self._tree(params))
        return jax.tree.map(
            lambda x: None if isinstance(x, _Absent) else jnp.asarray(x),
            state,
            is_leaf=lambda x: isinstance(x, _Absent),
        )

    def update(
        self, grads: Mapping[str, Array], state: Any, params: Mapping[str, Array] | None, **extras: Any
    ) -> tuple[dict[str, Array], Any]:
        """One step. `state` is that of `init` or its `named_leaves`, and keeps its form and its types."""
        tree, old = self._tree(grads), named_leaves(state)
        inner = replace_leaves(jax.eval_shape(self.rule.init, tree), old)
        updates, inner = self.rule.update(tree, inner, None if params is None else self._tree(params), **extras)
        new = {name: jnp.asarray(leaf, old[name].dtype) for name, leaf in named_leaves(inner).items()}
        return named_leaves(updates), replace_leaves(state, new)

    def mixes(self, leaves: Mapping[str, Any], sources: Collection[str]) -> bool:
        """Whether, within two steps, the gradients of `sources` reach the update of any other of `leaves`."""

        def other_updates(leaves: dict[str, Array], source_grads: dict[str, Array]) -> list[Array]:
            state = self.init(leaves)
            for _ in range(2):
                updates, state = self.update(leaves | source_grads, state, leaves)
            return [update for name, update in updates.items() if name not in sources]

        # `vmap` follows which values depend on a batched argument, and refuses `out_axes=None` for one that does.
        batch = {name: jax.ShapeDtypeStruct((2, *leaves[name].shape), leaves[name].dtype) for name in sources}
        try:
            jax.eval_shape(jax.vmap(other_updates, in_axes=(None, 0), out_axes=None), dict(leaves), batch)
        except ValueError:
            return True
        return False

    def _tree(self, leaves: Mapping[str, Array]) -> Any:
        return jax.tree.unflatten(self.structure, [leaves.get(name, absent) for name, absent in self.absent.items()])
