"""`quantize`, and the FP8 grouped GEMM with its gradients."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from te_jax._src.base import checks, quantized
from te_jax._src.base.call import Call
from te_jax._src.base.quantized import QuantizedWeights
from te_jax._src.primitives import fp8, grouped_gemm
from te_jax._src.primitives.primitive import vary_alike


def quantize(w: ArrayLike, *, gated: bool = False) -> QuantizedWeights:
    """Rounds weights to FP8 once, for use in place of `rhs`, `wi` or `wo`.

    Args:
      w: [..., K, N] of bfloat16, float16 or float32.
      gated: Whether N is a gate half and an up half, as in a gated `wi`. They are then scaled
        separately, as in checkpoints.
    """
    w = checks.as_array("w", w)
    quantized.check_quantizable("w", w.dtype)
    if w.ndim < 2:
        raise ValueError(f"w must have shape [..., K, N]; got {list(w.shape)}.")
    quantized.check_halves(w.shape[-1], gated)
    return fp8.quantize_weights(w, gated=bool(gated), call=Call.here("quantize"))


@dataclasses.dataclass(frozen=True)
class _Spec:
    call: Call
    transpose_rhs: bool
    out_dtype: np.dtype
    out_spec: PartitionSpec | None
    rhs_type: Any  # None for weights that came quantised, which have no gradient.
    bias_type: Any


def fp8_grouped_gemm(
    lhs: jax.Array,
    rhs: jax.Array | QuantizedWeights,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    *,
    call: Call,
    transpose_rhs: bool,
    out_dtype: np.dtype,
    out_spec: PartitionSpec | None,
) -> jax.Array:
    """`grouped_gemm` in FP8, on checked arguments."""
    leaves, structure = jax.tree.flatten((lhs, rhs, bias, sizes, offset))
    lhs, rhs, bias, sizes, offset = jax.tree.unflatten(structure, vary_alike(*leaves))
    rhs_type = None if isinstance(rhs, QuantizedWeights) else jax.typeof(rhs)
    bias_type = None if bias is None else jax.typeof(bias)
    spec = _Spec(call, transpose_rhs, out_dtype, out_spec, rhs_type, bias_type)
    return _product(spec, lhs, rhs, bias, sizes, offset)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(spec: _Spec, *operands: Any) -> jax.Array:
    return _forward(spec, *operands)[0]


def _multiply(lhs: jax.Array, rhs: QuantizedWeights, flip: bool, *rest: Any, **params: Any) -> Any:
    if flip:
        return fp8.transposed_product(lhs, rhs, *rest, **params)
    return fp8.product(fp8.quantize_rows(lhs, call=params["call"]), rhs, *rest, **params)


def _forward(
    spec: _Spec, lhs: jax.Array, rhs: Any, bias: Any, sizes: jax.Array, offset: Any
) -> tuple[jax.Array, Any]:
    flip = spec.transpose_rhs
    if spec.rhs_type is not None:
        rhs, flip = fp8.quantize_weights(rhs.mT if flip else rhs, call=spec.call), False
    params = {"call": spec.call, "out_dtype": spec.out_dtype, "out_spec": spec.out_spec}
    return _multiply(lhs, rhs, flip, sizes, offset, bias, **params), (lhs, rhs, sizes, offset)


def _backward(spec: _Spec, residuals: Any, dy: jax.Array) -> tuple[Any, ...]:
    lhs, weights, sizes, offset = residuals
    call = spec.call.backward()
    flip = spec.rhs_type is not None or not spec.transpose_rhs
    out_spec = _gradient_spec(jax.typeof(lhs))
    dx = _multiply(
        dy, weights, flip, sizes, offset, call=call, out_dtype=lhs.dtype, out_spec=out_spec
    )

    half = jnp.float16 if lhs.dtype == dy.dtype == jnp.float16 else jnp.bfloat16
    x, dy = lhs.astype(half), dy.astype(half)

    def summed(function: Any, like: Any, *operands: jax.Array, **params: Any) -> jax.Array:
        out_dtype = half if like.dtype == half else jnp.float32
        params |= {"call": call, "num_groups": like.shape[0], "out_dtype": out_dtype}
        return function(*operands, sizes, offset, **params).astype(like.dtype)

    dw = db = None
    if spec.rhs_type is not None:
        pair = (dy, x) if spec.transpose_rhs else (x, dy)
        out_spec = _gradient_spec(spec.rhs_type)
        dw = summed(grouped_gemm.weight_grad, spec.rhs_type, *pair, out_spec=out_spec)
    if spec.bias_type is not None:
        out_spec = _gradient_spec(spec.bias_type)
        db = summed(grouped_gemm.bias_grad, spec.bias_type, dy, out_spec=out_spec)
    return dx, dw, db, None, None


def _gradient_spec(aval: Any) -> PartitionSpec:
    return aval.to_ct_aval().sharding.spec


_product.defvjp(_forward, _backward)
