"""The grouped products of composed passes, on prepared parameters.

JAX's own rule would round a parameter's gradient to the rows' dtype.
"""

import dataclasses
from typing import Any

import jax

from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import with_gradient
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.experts.prepared import Prepared, as_wide_cotangent, map_prepared, without_trained
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.gemm import primitives as gemm
from te_jax._src.gemm.quantized import differentiable_product


def product(
    rows: jax.Array, matrices: Prepared, bias: Prepared | None, sizes: jax.Array, spec: ExpertsSpec
) -> jax.Array:
    """With no rounding of the rows, whatever the recipe."""
    return _product(_Settings(spec.call, spec.full_precision), rows, matrices, bias, sizes)


def product_in_recipe(
    rows: jax.Array, matrices: Prepared, bias: Prepared | None, sizes: jax.Array, spec: ExpertsSpec
) -> jax.Array:
    if not spec.recipe.weights:
        return product(rows, matrices, bias, sizes, spec)

    def as_given(given: Prepared) -> jax.Array | None:
        return None if given.trained is None else given.trained.astype(given.gradient_dtype)

    operands = gemm.Operands(rows, matrices.value, sizes, None, bias and bias.value)
    trained = map_prepared(as_given, (matrices, bias))
    return differentiable_product(
        operands, spec.recipe, call=spec.call, out_dtype=rows.dtype, trained=trained
    )


@dataclasses.dataclass(frozen=True)
class _Settings:
    call: Call
    full_precision: bool


def _multiply(
    settings: _Settings, rows: jax.Array, matrices: Prepared, bias: Any, sizes: Any
) -> jax.Array:
    return gemm.product(rows, matrices.value, sizes, None, bias and bias.value, **vars(settings))


def _forward(
    settings: _Settings, rows: jax.Array, matrices: Prepared, bias: Any, sizes: Any
) -> Any:
    saved = rows, *without_trained((matrices, bias)), sizes
    return _multiply(settings, rows, matrices, bias, sizes), saved


def _backward(settings: _Settings, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    rows, matrices, bias, sizes = saved
    options: dict[str, Any] = vars(settings) | {"call": settings.call.backward()}

    def cotangent(of: Prepared | None, gradient: Any, *factors: jax.Array) -> Prepared | None:
        if of is None or of.gradient_dtype is None:
            return None
        dtype = rows.dtype if of.gradient_dtype == rows.dtype else wide_dtype(rows.dtype)
        sums = gradient(*factors, sizes, num_groups=len(sizes), out_dtype=dtype, **options)
        return as_wide_cotangent(of, sums)

    drows = gemm.product(dy, matrices.value, sizes, transpose_rhs=True, **options)
    dmatrices = cotangent(matrices, gemm.weight_grad, rows, dy)
    return drows, dmatrices, cotangent(bias, gemm.bias_grad, dy), None


_product = with_gradient(_multiply, _forward, _backward)
