"""The FP8 primitives. They have no derivatives: operations wrap them in `custom_vjp`."""

import functools
import string
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from te_jax._src.backends import fp8, routing
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.select import Problem
from te_jax._src.base import quantized
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.base.quantized import ALIGNMENT, BLOCK, FP8, QuantizedRows, QuantizedWeights
from te_jax._src.primitives.grouped_gemm import localize, offset_and_addend, present
from te_jax._src.primitives.partitioning import Split, Types
from te_jax._src.primitives.primitive import Primitive


def quantize_rows(x: jax.Array, plan: Plan | None = None, *, call: Call) -> QuantizedRows:
    """Quantises x [T,K]. With a `plan` it also sorts it, and the unused rows may hold anything."""
    maps = () if plan is None else (plan.row_slots, plan.slot_rows)
    return QuantizedRows(*quantize_rows_p(jax.lax.stop_gradient(x), *maps, call=call))


def quantize_weights(weights: jax.Array, *, gated: bool = False, call: Call) -> QuantizedWeights:
    """Quantises [..., K, N]."""
    # Halves of whole blocks need no special care, so their N can be split among devices.
    has_gap = gated and weights.shape[-1] % (2 * BLOCK) != 0
    values, scales = quantize_weights_p(jax.lax.stop_gradient(weights), gated=has_gap, call=call)
    return QuantizedWeights(values, scales, weights.shape[-2], gated)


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
        bias = quantized.pad_halves(bias, 1)
    weights = quantized.ungated(rhs)
    (out,) = product_p(
        *present(*lhs, weights._values, weights._scales, sizes, offset, bias),
        call=call,
        out_dtype=np.dtype(out_dtype),
        out_specs=None if out_spec is None else (out_spec,),
    )
    return quantized.unpad_halves(out, rhs.shape[2], 1)


def transposed_product(
    lhs: jax.Array, rhs: QuantizedWeights, *groups_and_bias: Any, call: Call, **params: Any
) -> jax.Array:
    """lhs [M,N], which this quantises, times rhs [G,K,N] transposed -> [M,K]: an input gradient."""
    rows = quantize_rows(quantized.pad_halves(lhs, 1) if rhs.gated else lhs, call=call)
    return product(rows, quantized.transposed(rhs), *groups_and_bias, call=call, **params)


def _padded(k: int) -> int:
    return k + -k % ALIGNMENT


def _split_blocks(equation: str, letters: str, k: int, **options: Any) -> Split:
    """K can be split only if it has no padding, which would differ among the arrays."""
    return Split(equation, letters.replace("k", "" if k % BLOCK else "k"), block=BLOCK, **options)


def row_types(m: int, k: int) -> Types:
    """The types of the values and the scales of a quantised [M,K]."""
    return [
        jax.ShapeDtypeStruct((m, _padded(k)), FP8),
        jax.ShapeDtypeStruct((quantized.num_blocks(k), m), np.float32),
    ]


def _rows_results(x: Any, row_slots: Any = None, *__: Any, **_: Any) -> Types:
    return row_types((x if row_slots is None else row_slots).shape[0], x.shape[1])


def _run_rows(choice: Choice, results: Any, *operands: jax.Array, call: Call) -> list[jax.Array]:
    return list(fp8.quantize_rows(choice, QuantizedRows(*results), *operands))


def _split_rows(x: Any, *maps: Any, **_: Any) -> Split:
    if maps:
        return _split_blocks("_k,_,__->_k,K_", "k", x.shape[1])
    return _split_blocks("mk->mk,Km", "mk", x.shape[1])


quantize_rows_p = Primitive(
    "te_quantize_rows",
    results=_rows_results,
    select=routing.select,
    run=_run_rows,
    split=_split_rows,
)


def _weights_results(weights: Any, *, gated: bool, **_: Any) -> Types:
    *leading, k, n = weights.shape
    blocks = quantized.num_blocks(n, gated), quantized.num_blocks(k)
    return [
        jax.ShapeDtypeStruct((*leading, n, _padded(k)), FP8),
        jax.ShapeDtypeStruct((*leading, *blocks), np.float32),
    ]


def _run_weights(
    choice: Choice, results: Types, weights: jax.Array, *, gated: bool, call: Call
) -> list[jax.Array]:
    return list(fp8.quantize_weights(choice, results, weights, gated))


def _split_weights(weights: Any, *, gated: bool, **_: Any) -> Split:
    g = string.ascii_lowercase[: weights.ndim - 2]
    n = "" if gated else "n"
    return _split_blocks(f"{g}kn->{g}nk,{g}NK", f"{g}{n}k", weights.shape[-2])


quantize_weights_p = Primitive(
    "te_quantize_weights",
    results=_weights_results,
    select=routing.select,
    run=_run_weights,
    split=_split_weights,
)


def _product_results(lhs: Any, _: Any, rhs: Any, *__: Any, **params: Any) -> Types:
    return [jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[1]), params["out_dtype"])]


def _select_product(target: Target, *operands: Any, call: Call, out_dtype: np.dtype) -> Choice:
    (m, k), (groups, n, _) = operands[0].shape, operands[2].shape
    has_bias = offset_and_addend(operands[5:])[1] is not None
    problem = Problem(
        m=m, k=k, n=n, groups=groups, dtype=np.dtype(FP8), out_dtype=out_dtype, has_bias=has_bias
    )
    return fp8.select_fp8(problem, target, call.options)


def _run_product(
    choice: Choice, results: Types, *operands: Any, call: Call, **_: Any
) -> list[jax.Array]:
    lhs, lhs_scales, rhs, rhs_scales, sizes, *extras = operands
    rows = QuantizedRows(lhs, lhs_scales)
    weights = QuantizedWeights(rhs, rhs_scales, rhs.shape[2], False)
    margin = call.options.sm_margin
    offset, bias = offset_and_addend(extras)
    return [fp8.product(choice, results[0], rows, weights, sizes, offset, bias, sm_margin=margin)]


def _split_product(*operands: Any, **_: Any) -> Split:
    offset, bias = offset_and_addend(operands[5:])
    extras = ",_" * (offset is not None) + ",gn" * (bias is not None)
    (m, k), groups = operands[0].shape, operands[2].shape[0]
    return _split_blocks(
        f"mk,Km,gnk,gNK,_{extras}->mn",
        "gmnk",
        k,
        disjoint="g",
        localize=functools.partial(_localize, rows=m, num_groups=groups),
    )


def _localize(
    position: Mapping[str, jax.Array], results: Types, *operands: jax.Array, **whole: int
) -> Sequence[jax.Array]:
    lhs, lhs_scales, rhs, rhs_scales, *rest = operands
    _, _, *rest = localize(position, results, lhs, rhs, *rest, **whole)
    return [lhs, lhs_scales, rhs, rhs_scales, *rest]


product_p = Primitive(
    "te_grouped_gemm_fp8",
    results=_product_results,
    select=_select_product,
    run=_run_product,
    split=_split_product,
)
