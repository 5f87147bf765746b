"""Checks, in the program of the backward pass, that the weights which each tap ran with were its layer's own.

A tap gives the gradient in the weight that it sees. That is the parameter's gradient only if nothing lies between the
two, and after a transformation has replaced all tracers, Python cannot tell. The backward pass can: each run of a tap
sends labelled zeros back to its weight and bias, and to a scalar mark of its layer. They must arrive at the same layer,
only summed on the way. The zeros are never used, so the compiled step holds none of this.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

_PARTS = "jsparse.mark", "jsparse.weight", "jsparse.bias"
_SUMS = "add_any", "psum", "psum_invariant", "reduce_scatter", "pvary", "copy", "sharding_constraint"


class _Source(NamedTuple):
    """Something that a value of the backward pass depends on: the zeros that one run of a tap sent to one part."""

    run: tuple[int, ...]
    part: str
    intact: bool = True


_LOSS = _Source((), "loss", intact=False)
Sources = frozenset[_Source]


@jax.custom_vjp
def witnessed(y: Array, parts: tuple[Array, ...]) -> Array:
    """Return `y`, which a tap computed from `parts`: its mark, then the weight and the bias that it covers."""
    return y


def _send_labels(parts: tuple[Array, ...], g: Array) -> tuple[Array, tuple[Array, ...]]:
    return g, tuple(checkpoint_name(jnp.zeros_like(part), name) for part, name in zip(parts, _PARTS, strict=False))


witnessed.defvjp(lambda y, parts: (y, parts), _send_labels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def watched(notify: Callable[[], None], leaf: Array) -> Array:
    """Return `leaf`. The backward pass calls `notify` if any gradient or label reaches it, which needs a check."""
    return leaf


def _notify(notify: Callable[[], None], _: None, cotangent: Any) -> tuple[None]:
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    notify()
    return (cotangent,)


watched.defvjp(lambda _, leaf: (leaf.value, None), _notify, symbolic_zeros=True)


def check_provenance(pull_back: Callable[[Array], Any], seed: Array, layers: Mapping[str, Sequence[str]]) -> None:
    """Refuse a loss that changes the parameters that taps cover, or uses them elsewhere.

    `pull_back(seed)` gives three dictionaries of cotangents: of the dense parameters, of the covered ones, and of each
    layer's mark. `layers` names each layer's covered parameters, under the key of its mark.
    """
    program, shapes = jax.make_jaxpr(pull_back, return_shape=True)(seed)
    dense, covered, marks = jax.tree.unflatten(jax.tree.structure(shapes), _follow(program.jaxpr, [frozenset([_LOSS])]))
    strays = {source.run for sources in dense.values() for source in sources} - {_LOSS.run}
    for layer, names in layers.items():
        runs = {source.run for source in marks[layer]}
        for name, part in zip(names, _PARTS[1:], strict=False):
            if covered[name] - {_LOSS} != {_Source(run, part) for run in runs} or runs & strays:
                raise changed_in_loss(name)
    if strays:
        raise changed_in_loss("a weight")
    for name, sources in covered.items():
        if _LOSS in sources:
            raise ValueError(
                f"the loss uses {name} outside its ChunkLinear (a tied weight, or a penalty), and the compact gradient "
                "cannot hold that part; make that layer an nnx.Linear, or use weight_decay"
            )


def changed_in_loss(name: str) -> ValueError:
    return ValueError(
        f"the loss changes {name} before its ChunkLinear runs (a normalisation, a mask, a cast or stop_gradient), and "
        "the compact gradient cannot follow that; change it outside the loss, or make that layer an nnx.Linear"
    )


def _follow(jaxpr: core.Jaxpr, inputs: Sequence[Sources], path: tuple[int, ...] = ()) -> list[Sources]:
    """Find the sources of each output of `jaxpr`, given those of its inputs."""
    known, run = dict(zip(jaxpr.invars, inputs, strict=True)), path

    def read(atoms: Iterable[Any]) -> list[Sources]:
        return [frozenset() if isinstance(atom, core.Literal) else known.get(atom, frozenset()) for atom in atoms]

    for place, equation in enumerate(jaxpr.eqns):
        operands, primitive = read(equation.invars), equation.primitive.name
        if primitive == "name" and equation.params["name"] in _PARTS:
            part = equation.params["name"]
            run = (*path, place) if part == _PARTS[0] else run
            results = [frozenset([_Source(run, part)])]
        elif primitive in _SUMS:
            results = [frozenset().union(*operands)] * len(equation.outvars)
        else:
            results = _through(equation, operands, (*path, place))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _through(equation: core.JaxprEqn, operands: list[Sources], path: tuple[int, ...]) -> list[Sources]:
    """Find the sources of an operation's results. A call, loop or branch hands its last operands to its bodies."""
    bodies = [
        body
        for body in core.jaxprs_in_params(equation.params)
        if len(body.outvars) == len(equation.outvars) and len(body.invars) <= len(operands)
    ]
    own = len(operands) - max((len(body.invars) for body in bodies), default=0)
    altered = frozenset(source._replace(intact=False) for sources in operands[:own] for source in sources)
    results = [altered] * len(equation.outvars)
    for branch, body in enumerate(bodies):
        inputs = operands[len(operands) - len(body.invars) :]
        outputs = _follow(body, inputs, (*path, branch))
        carry = _carry(equation, body) if equation.primitive.name == "scan" else ()
        while any(not output <= inputs[place] for place, output in zip(carry, outputs, strict=False)):
            for place, output in zip(carry, outputs, strict=False):
                inputs[place] |= output
            outputs = _follow(body, inputs, (*path, branch))
        results = [result | output for result, output in zip(results, outputs, strict=True)]
    return results


def _carry(scan: core.JaxprEqn, body: core.Jaxpr) -> range:
    """Find the places of the carry among a scan's operands: after the constants, and before those that lose an axis."""

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = unsliced(scan.invars, body.invars)
    return range(end - unsliced(scan.outvars, body.outvars), end)
