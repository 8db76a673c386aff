"""How logits become scores. cc/base/scores.h has the same table for the kernels."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

Elementwise = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """A rising function of a logit.

    Attributes:
      function: Maps a token's logits [..., E] to its scores.
      log: The score's logarithm, up to a constant for each token. It never underflows.
      log_slope: The derivative of `log`, or None if that is 1.
      log_complement: For scores that saturate at 1, the logarithm of what they lack of it.
      sums_to_one: Whether `function` divides by a sum over the experts, which `log` leaves out.
    """

    function: Elementwise
    log: Elementwise
    log_slope: Elementwise | None = None
    log_complement: Elementwise | None = None
    sums_to_one: bool = False

    def shares(self, logits: jax.Array, where: jax.Array | None = None) -> jax.Array:
        """The scores divided by their sum over the last axis, and 0 outside `where`."""
        return jax.nn.softmax(self.log(logits), where=where)


# Below this logit, softplus is the exponential to float32's precision, and soon underflows.
_FAR_BELOW_ZERO = -20.0


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
    near = jnp.log(jax.nn.softplus(jnp.maximum(logits, _FAR_BELOW_ZERO)))
    return jnp.where(logits < _FAR_BELOW_ZERO, logits, near) / 2


def _sqrt_softplus(logits: jax.Array) -> jax.Array:
    near = jnp.sqrt(jax.nn.softplus(jnp.maximum(logits, _FAR_BELOW_ZERO)))
    return jnp.where(logits < _FAR_BELOW_ZERO, jnp.exp(jnp.minimum(logits, 0) / 2), near)


def _log_sqrt_softplus_slope(logits: jax.Array) -> jax.Array:
    logits = jnp.maximum(logits, _FAR_BELOW_ZERO)
    return jax.nn.sigmoid(logits) / jax.nn.softplus(logits) / 2


SCORES = {
    "softmax": Score(function=jax.nn.softmax, log=lambda logits: logits, sums_to_one=True),
    "sigmoid": Score(
        function=jax.nn.sigmoid,
        log=jax.nn.log_sigmoid,
        log_slope=lambda logits: jax.nn.sigmoid(-logits),
        log_complement=lambda logits: jax.nn.log_sigmoid(-logits),
    ),
    "sqrtsoftplus": Score(
        function=_sqrt_softplus, log=_log_sqrt_softplus, log_slope=_log_sqrt_softplus_slope
    ),
}
