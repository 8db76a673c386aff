"""The grouped GEMM on quantised operands: its primitive, and a gradient rule round it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target
from te_jax._src.core.derivatives import with_gradient
from te_jax._src.core.meshes import vary_alike
from te_jax._src.core.partitioning import Partitioning, Types
from te_jax._src.core.primitive import Primitive
from te_jax._src.formats.blocks import pad_halves, unpad_halves
from te_jax._src.formats.fp8 import partition_blocks
from te_jax._src.formats.quantized import QuantizedRows, QuantizedWeights, transposed, ungated
from te_jax._src.formats.recipes import FP8, Recipe
from te_jax._src.gemm import ffi, kernels, primitives
from te_jax._src.gemm.kernels import Problem
from te_jax._src.gemm.primitives import Operands


def product(
    lhs: QuantizedRows,
    rhs: QuantizedWeights,
    sizes: jax.Array,
    offset: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    call: Call,
    out_dtype: DTypeLike,
    out_spec: PartitionSpec | None = None,
) -> jax.Array:
    """lhs [M,K], rhs [G,K,N], bias [G,N] -> [M,N] of bfloat16, float16 or float32."""
    if rhs.gated and bias is not None:
        bias = pad_halves(bias, 1)
    (out,) = _product_p(
        Operands(lhs, ungated(rhs), sizes, offset, bias),
        call=call,
        out_dtype=np.dtype(out_dtype),
        out_specs=None if out_spec is None else (out_spec,),
    )
    return unpad_halves(out, rhs.shape[2], 1)


def _problem(operands: Operands, out_dtype: np.dtype) -> Problem:
    (m, k), (groups, _, n) = operands.lhs.shape, operands.rhs.shape
    has_bias = operands.addend is not None
    return Problem(m=m, k=k, n=n, groups=groups, out_dtype=out_dtype, format=FP8, has_bias=has_bias)


def _results(operands: Operands, *, call: Call, out_dtype: np.dtype) -> Types:
    return [jax.ShapeDtypeStruct((operands.lhs.shape[0], operands.rhs.shape[2]), out_dtype)]


def _select(target: Target, operands: Operands, *, call: Call, out_dtype: np.dtype) -> Choice:
    return kernels.select(_problem(operands, out_dtype), target, call.options)


def _run(
    choice: Choice, results: Types, operands: Operands, *, call: Call, out_dtype: np.dtype
) -> list[jax.Array]:
    (result,), kernel = results, kernels.kernel_of(choice)
    if kernel.format:
        attributes = kernel.attributes(_problem(operands, out_dtype), call.options)
        return [ffi.product(kernel, attributes, result, *operands)]

    # bfloat16 is twice as fast on a GPU, and loses no more than rounding the result to it does.
    is_narrow = kernel.backend in ("v1", "v2") and result.dtype == jnp.bfloat16
    dtype = np.dtype(jnp.bfloat16 if is_narrow else jnp.float32)
    # Both keep their padding, and a shard has its own K.
    rhs = dataclasses.replace(operands.rhs, _k=operands.lhs.shape[1])
    plain = operands._replace(lhs=operands.lhs.dequantize(dtype), rhs=rhs.dequantize(dtype).mT)
    params = {"call": call, "out_dtype": dtype, "full_precision": False, "transpose_rhs": True}
    (out,) = primitives.run_product(choice, [result.update(dtype=dtype)], plain, **params)
    return [out.astype(result.dtype)]


def _partition(operands: Operands, **_: Any) -> Partitioning:
    (m, k), groups = operands.lhs.shape, operands.rhs.shape[0]
    to_shard = functools.partial(primitives.localize, rows=m, num_groups=groups)
    dims = {"lhs": "mk,Km", "rhs": "gnk,gNK", "addend": "gn"}
    return partition_blocks(operands, dims, "mn", "gmnk", k, disjoint="g", localize=to_shard)


_product_p = Primitive(
    "te_grouped_gemm_fp8", results=_results, select=_select, run=_run, partition=_partition
)


@dataclasses.dataclass(frozen=True)
class _Spec:
    recipe: Recipe
    call: Call
    transpose_rhs: bool
    out_dtype: np.dtype
    out_spec: PartitionSpec | None
    rhs_type: Any  # None for weights that came quantised, which have no gradient.
    bias_type: Any


def differentiable_product(
    operands: Operands,
    recipe: Recipe,
    *,
    call: Call,
    out_dtype: np.dtype,
    transpose_rhs: bool = False,
    out_spec: PartitionSpec | None = None,
    trained: tuple[Any, Any] | None = None,
) -> jax.Array:
    """`grouped_gemm` under a `recipe` that rounds, on checked operands. rhs may be quantised.

    `trained` receives the gradients of rhs and of the bias in their place, in its own dtypes.
    """
    own = None if isinstance(operands.rhs, QuantizedWeights) else operands.rhs, operands.addend
    operands, trained = vary_alike(operands, trained or own)
    types = jax.tree.map(jax.typeof, trained)
    spec = _Spec(recipe, call, transpose_rhs, out_dtype, out_spec, *types)
    return _with_gradient(spec, operands, trained)


def _multiply(
    recipe: Recipe, lhs: jax.Array, rhs: QuantizedWeights, flip: bool, *rest: Any, **params: Any
) -> jax.Array:
    if flip:
        lhs, rhs = pad_halves(lhs, 1) if rhs.gated else lhs, transposed(rhs)
    assert recipe.rows
    return product(recipe.rows.quantize_rows(lhs, call=params["call"]), rhs, *rest, **params)


def _forward(spec: _Spec, operands: Operands, _trained: Any) -> tuple[jax.Array, Operands]:
    lhs, rhs, sizes, offset, bias = operands
    flip = spec.transpose_rhs
    if spec.rhs_type is not None:
        assert spec.recipe.weights
        rhs, flip = (
            spec.recipe.weights.quantize_weights(rhs.mT if flip else rhs, call=spec.call),
            False,
        )
    bias = None if bias is None else bias.astype(spec.out_dtype)
    params = {"call": spec.call, "out_dtype": spec.out_dtype, "out_spec": spec.out_spec}
    y = _multiply(spec.recipe, lhs, rhs, flip, sizes, offset, bias, **params)
    return y, Operands(lhs, rhs, sizes, offset)


def _backward(spec: _Spec, saved: Operands, dy: jax.Array) -> tuple[Operands, Any]:
    lhs, rhs, sizes, offset, _ = saved
    call = spec.call.backward()
    flip = spec.rhs_type is not None or not spec.transpose_rhs
    params = {"call": call, "out_dtype": lhs.dtype, "out_spec": _gradient_spec(jax.typeof(lhs))}
    dx = _multiply(spec.recipe, dy, rhs, flip, sizes, offset, **params)

    half = jnp.float16 if lhs.dtype == dy.dtype == jnp.float16 else jnp.bfloat16
    x, dy = lhs.astype(half), dy.astype(half)

    def summed(function: Any, like: Any, *factors: jax.Array) -> jax.Array | None:
        if like is None:
            return None
        return function(
            *factors,
            sizes,
            offset,
            call=call,
            num_groups=like.shape[0],
            out_dtype=half if like.dtype == half else jnp.float32,
            out_spec=_gradient_spec(like),
        ).astype(like.dtype)

    pair = (dy, x) if spec.transpose_rhs else (x, dy)
    drhs = summed(primitives.weight_grad, spec.rhs_type, *pair)
    return Operands(dx, None, None), (drhs, summed(primitives.bias_grad, spec.bias_type, dy))


def _gradient_spec(aval: Any) -> PartitionSpec:
    return aval.to_ct_aval().sharding.spec


_with_gradient = with_gradient(lambda *arguments: _forward(*arguments)[0], _forward, _backward)
