"""The experts' parameters as the passes read them: cast or quantised, but with the gradient of the
caller's own arrays, which is then never rounded to a narrower dtype than theirs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from te_jax._src.core.dtypes import widen
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.quantized import QuantizedWeights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """One of the experts' parameters. In a gradient, `value` is None.

    Attributes:
      value: What the products read: an array of x's dtype, or `QuantizedWeights`.
      trained: What receives the gradient. Its values are never read, so it need never be computed.
      gradient_dtype: That of `trained`, or None if the caller's weights came quantised.
    """

    value: Any
    trained: jax.Array | None
    gradient_dtype: np.dtype | None = dataclasses.field(metadata={"static": True})

    def differentiable(self) -> Any:
        """The value, for code that JAX differentiates."""
        if self.trained is None:
            return self.value
        return jax.jit(_standing_for, inline=True)(self.value, self.trained)


def prepare(params: ExpertParams, dtype: Any, spec: ExpertsSpec) -> ExpertParams:
    """`params` for x of `dtype`, each as a tuple of `Prepared` parts. Some may be cast already."""
    matrix_format = spec.recipe.weights

    def part(given: Any, is_matrix: bool, gated: bool) -> Prepared:
        if isinstance(given, QuantizedWeights):
            return Prepared(given, None, None)
        if spec.is_composed:  # Each product then quantises its own weights.
            return cast(given, dtype)
        source, trained = _value_and_trained(given)
        if not (is_matrix and matrix_format):
            return Prepared(source.astype(dtype), trained, trained.dtype)
        source = jax.lax.stop_gradient(source)
        value = matrix_format.quantize_weights(source, gated=gated, call=spec.call)
        return Prepared(value, trained, trained.dtype)

    def parts(given: Any, *, is_matrix: bool = False, gated: bool = False) -> Any:
        return None if given is None else tuple(part(p, is_matrix, gated) for p in parts_of(given))

    has_halves = spec.activation.is_gated and len(parts_of(params.wi)) == 1
    return ExpertParams(
        parts(params.wi, is_matrix=True, gated=has_halves),
        parts(params.wo, is_matrix=True),
        parts(params.bi),
        parts(params.bo),
    )


def cast(given: Any, dtype: Any) -> Prepared:
    """For composed passes. JAX adds up many rounds' gradients in the dtype of `trained`."""
    source, trained = _value_and_trained(given)
    return Prepared(source.astype(dtype), widen(trained), trained.dtype)


def _value_and_trained(given: Any) -> tuple[Any, Any]:
    return (given.value, given.trained) if isinstance(given, Prepared) else (given, given)


def as_cotangents(sums: ExpertParams, params: ExpertParams) -> ExpertParams:
    """The cotangents of the prepared `params`, from a backward pass's sums."""

    def cotangent(prepared: Prepared, total: jax.Array) -> Prepared:
        return Prepared(None, total.astype(prepared.gradient_dtype), prepared.gradient_dtype)

    def field(name: str) -> Any:
        totals = getattr(sums, name)
        return None if totals is None else tuple(map(cotangent, getattr(params, name), totals))

    return ExpertParams(*map(field, ("wi", "wo", "bi", "bo")))


def map_prepared(function: Callable[..., Any], params: Any, *others: Any) -> Any:
    """`jax.tree.map` that takes each `Prepared` whole."""
    return jax.tree.map(function, params, *others, is_leaf=lambda node: isinstance(node, Prepared))


def to_save(params: Any) -> Any:
    """`params` without what the backward pass does not read."""
    return map_prepared(lambda prepared: dataclasses.replace(prepared, trained=None), params)


@jax.custom_jvp
def _standing_for(value: jax.Array, trained: jax.Array) -> jax.Array:
    return value


@_standing_for.defjvp
def _standing_for_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, _ = primals
    return value, tangents[1].astype(value.dtype)
