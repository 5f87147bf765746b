"""Drawing a token from logits, without sorting the vocabulary."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_TINY = 1e-30  # Not zero in float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """The repetition penalty and the temperature come first, and then top-k, top-p and min-p, each among what is left.

    That is the order of Transformers. Temperature 0 takes the likeliest token.
    """

    temperature: float = 1.0
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    allowed: ArrayLike | None = None
    """bool `[vocab_size]`: the ids that may be drawn. By default all."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def penalised(self, logits: Array, seen: Array) -> Array:
        """Lower the `logits` of the ids that are `seen`. Both are `[..., vocab_size]`."""
        lowered = jnp.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return jnp.where(seen, lowered, logits)

    def __call__(self, logits: Array, key: Array) -> Array:
        """Draw one id from `logits` `[vocab_size]`."""

        def likeliest(logits: Array) -> Array:
            return jnp.argmax(logits).astype(jnp.int32)

        def draw(logits: Array) -> Array:
            return jax.random.categorical(key, self.filtered(logits)).astype(jnp.int32)

        logits = logits if self.allowed is None else jnp.where(self.allowed, logits, -jnp.inf)
        return lax.cond(self.temperature == 0, likeliest, draw, logits.astype(jnp.float32))

    def filtered(self, logits: Array) -> Array:
        """Divide float32 `logits` `[vocab_size]` by the temperature, and set those that are cut to minus infinity."""

        def top_k(scores: Array) -> Array:
            return _keep_highest(scores, jnp.ones_like(scores), self.top_k)

        def top_p(scores: Array) -> Array:
            return _keep_highest(scores, jax.nn.softmax(scores), jnp.maximum(self.top_p, _TINY))

        scores = (logits - logits.max()) / jnp.maximum(self.temperature, _TINY)
        scores = lax.cond(self.top_k > 0, top_k, lambda scores: scores, scores)
        scores = lax.cond(self.top_p < 1, top_p, lambda scores: scores, scores)
        return jnp.where(scores >= jnp.log(self.min_p), scores, -jnp.inf)


def _keep_highest(scores: Array, weights: Array, amount: ArrayLike) -> Array:
    """Keep the fewest of the highest `scores` whose `weights` sum to `amount`. Among equals, the first ids are kept.

    No score is positive, so the bits of their magnitudes are ordered as integers. The last to keep is found bit by bit.
    """
    depths = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def weight_above(depth: Array) -> Array:
        return jnp.where(depths < depth, weights, 0).sum()

    def try_bit(number: Array, last: Array) -> Array:
        deeper = last | (jnp.int32(2**30) >> number)
        return jnp.where(weight_above(deeper) < amount, deeper, last)

    last = lax.fori_loop(jnp.int32(0), jnp.int32(31), try_bit, jnp.int32(0))
    equals_before = jnp.cumsum(depths == last) - 1
    kept = (depths < last) | ((depths == last) & (weight_above(last) + equals_before * weights < amount))
    return jnp.where(kept, scores, -jnp.inf)
