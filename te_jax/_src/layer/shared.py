"""The shared expert, which every token uses."""

from typing import Any

import jax
import jax.numpy as jnp

from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.core.tokenwise import tokenwise
from te_jax._src.experts.activations import Own, activate, activate_rows
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.primitives import side_by_side
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.quantized import QuantizedWeights
from te_jax._src.formats.recipes import recipe_for
from te_jax._src.gemm.primitives import Operands, product
from te_jax._src.gemm.quantized import differentiable_product
from te_jax._src.router.dense import add_bias, exact_product, rounded_product


def shared_expert(
    x: jax.Array,
    mask: jax.Array | None,
    params: ExpertParams,
    gate: jax.Array | None,
    scale: float,
    spec: ExpertsSpec,
) -> jax.Array:
    """[T, H], which is zero for the tokens that `mask` leaves out."""

    def dense(x: jax.Array, matrix: Any, bias: jax.Array | None) -> jax.Array:
        if isinstance(matrix, QuantizedWeights):
            return add_bias(tokenwise(_quantized_product, spec.call, x, matrix), bias)
        return add_bias(rounded_product(x, matrix, spec.call), bias)

    def activation(preactivation: jax.Array, mask: jax.Array | None) -> jax.Array:
        if mask is not None and isinstance(spec.activation, Own):
            return activate_rows(spec.activation, preactivation, mask)
        return activate(spec.activation, preactivation)

    biases = None if params.bi is None else parts_of(params.bi)
    preactivation = side_by_side(lambda w, b: dense(x, w, b), parts_of(params.wi), biases)
    # Recomputing elementwise steps saves their 16-bit inputs in place of float32 terms.
    y = dense(
        jax.checkpoint(activation, prevent_cse=False)(preactivation, mask), params.wo, params.bo
    )
    if scale != 1:
        y = (widen(y) * scale).astype(y.dtype)
    if gate is not None:
        y = jax.checkpoint(_gated, prevent_cse=False)(y, exact_product(x, gate[:, None], spec.call))
    return y if mask is None else jnp.where(mask[:, None], y, 0)


def _quantized_product(call: Any, x: jax.Array, matrix: QuantizedWeights) -> jax.Array:
    recipe = recipe_for(None, {"x": x, "matrix": matrix})
    one_group = jax.tree.map(lambda leaf: leaf[None], matrix)
    operands = Operands(x, one_group, jnp.full(1, x.shape[0], jnp.int32))
    if not recipe.weights:
        return product(*operands, call=call)
    return differentiable_product(operands, recipe, call=call, out_dtype=x.dtype)


def _gated(y: jax.Array, logit: jax.Array) -> jax.Array:
    return (widen(y) * jax.nn.sigmoid(logit.astype(wide_dtype(y.dtype)))).astype(y.dtype)
