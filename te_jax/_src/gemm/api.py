"""`grouped_gemm`: each group of consecutive rows times its own matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from te_jax._src.base import checks, versions
from te_jax._src.base.call import Call
from te_jax._src.base.quantized import QuantizedWeights, check_quantizable, check_quantization
from te_jax._src.ops.fp8 import fp8_grouped_gemm
from te_jax._src.primitives import grouped_gemm as primitives

# The algorithms that keep no more of an operand than TF32 does.
_WITHIN_TF32 = (
    DotAlgorithmPreset.DEFAULT,
    DotAlgorithmPreset.TF32_TF32_F32,
    DotAlgorithmPreset.BF16_BF16_F32,
    DotAlgorithmPreset.BF16_BF16_BF16,
    DotAlgorithmPreset.F16_F16_F32,
    DotAlgorithmPreset.F16_F16_F16,
)


def grouped_gemm(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedWeights,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    bias: ArrayLike | None = None,
    transpose_rhs: bool = False,
    quantization: str | None = None,
) -> jax.Array:
    """Computes `out[rows of g] = lhs[rows of g] @ rhs[g] + bias[g]` for every group g.

    The positional parameters are those of `jax.lax.ragged_dot`. Groups need no padding and may be
    empty. Rows of no group are zero in the result and in its gradient.

    Args:
      lhs: [M,K], with each group's rows together and the groups in order.
      rhs: [G,K,N], or [G,N,K] with `transpose_rhs`. `QuantizedWeights` imply FP8.
      group_sizes: [G] integers, read on the device. A negative size counts as 0, and sizes that add
        up past M are cut there.
      precision: As in `jax.lax.dot`. On a GPU, float32 is multiplied in TF32 unless it is highest.
      preferred_element_type: The result's dtype; by default the wider operand's.
      group_offset: A scalar or [1], static or traced. `group_sizes` then covers all groups, `rhs`
        and `bias` hold those from the offset on, and the other groups' rows are zero.
      out_sharding: The result's sharding on an Explicit mesh; by default lhs's M and rhs's N.
      bias: [G,N], cast to the result's dtype.
      transpose_rhs: Whether `rhs` is [G,N,K]. It costs no copy.
      quantization: None, or "fp8" for a block-scaled FP8 product and input gradient.

    Returns:
      [M,N].
    """
    call = Call.here("grouped_gemm")
    check_quantization(quantization)
    if not isinstance(transpose_rhs, (bool, np.bool_)):
        raise TypeError(f"transpose_rhs must be a bool; got {transpose_rhs!r}.")

    lhs = checks.as_array("lhs", lhs)
    rhs = rhs if isinstance(rhs, QuantizedWeights) else checks.as_array("rhs", rhs)
    m, k = checks.check_shape("lhs", lhs, "M K")
    checks.check_shape("rhs", rhs, "G N K" if transpose_rhs else "G K N", K=k)
    g, n = rhs.shape[0], rhs.shape[1 if transpose_rhs else 2]
    checks.check_limit("rows in lhs", m, checks.MAX_ROWS)
    checks.check_limit("groups in rhs", g, checks.MAX_GROUPS)
    sizes, offset = _checked_groups(call, group_sizes, group_offset, m, g)

    like_rhs = lhs if isinstance(rhs, QuantizedWeights) else rhs
    operand_dtype, kernel_dtype, result_dtype = promote(lhs, like_rhs, preferred_element_type)
    if bias is not None:
        bias = checks.as_float("bias", bias)
        checks.check_shape("bias", bias, "G N", G=g, N=n)
    full_precision = wants_full_precision(precision)
    params: dict[str, Any] = {
        "call": call,
        "transpose_rhs": bool(transpose_rhs),
        "out_spec": _checked_spec(out_sharding),
    }

    if quantization or isinstance(rhs, QuantizedWeights):
        for name, dtype in {
            "lhs": lhs.dtype,
            "rhs": like_rhs.dtype,
            "the result": result_dtype,
        }.items():
            check_quantizable(name, dtype)
        bias = None if bias is None else bias.astype(result_dtype)
        return fp8_grouped_gemm(lhs, rhs, sizes, offset, bias, out_dtype=result_dtype, **params)

    return primitives.product(
        lhs.astype(operand_dtype),
        rhs.astype(operand_dtype),
        sizes,
        offset,
        None if bias is None else bias.astype(kernel_dtype),
        out_dtype=kernel_dtype,
        full_precision=full_precision,
        **params,
    ).astype(result_dtype)


def wants_full_precision(precision: PrecisionLike) -> bool:
    """Whether JAX's own dot would avoid TF32. None defers to `jax.default_matmul_precision`."""
    canonical = versions.canonicalize_precision(precision)
    if isinstance(canonical, tuple):
        return Precision.HIGHEST in canonical
    if canonical == DotAlgorithmPreset.F64_F64_F64:
        raise ValueError("precision F64_F64_F64 is not supported; pass float64 operands instead.")
    return canonical is not None and canonical not in _WITHIN_TF32


def promote(lhs: Any, rhs: Any, preferred: DTypeLike | None) -> tuple[np.dtype, np.dtype, np.dtype]:
    """The dtypes of the kernel's operands, of the kernel's result, and of the caller's result."""
    given = {"lhs": lhs.dtype, "rhs": rhs.dtype}
    # As in ragged_dot, an integer operand takes the dtype of a floating one.
    floats = {name: d for name, d in given.items() if not jnp.issubdtype(d, jnp.integer)} or given
    for name, dtype in floats.items():
        checks.check_float_dtype(name, dtype)
    if preferred is None:
        result = max(floats.values(), key=lambda d: (jnp.finfo(d).maxexp, jnp.finfo(d).nmant))
    else:
        result = jax.dtypes.canonicalize_dtype(preferred)
        checks.check_float_dtype("preferred_element_type", result)

    if np.float64 in (*floats.values(), result):
        return np.dtype(np.float64), np.dtype(np.float64), result
    single = np.dtype(np.float32)
    operand, *others = set(floats.values())
    operand = single if others else operand
    return operand, operand if result == operand else single, result


def _checked_groups(
    call: Call, group_sizes: ArrayLike, group_offset: ArrayLike | None, m: int, g: int
) -> tuple[jax.Array, jax.Array | None]:
    sizes = checks.as_int32("group_sizes", group_sizes)
    find_fault = functools.partial(_find_fault, rows=m, count=g)
    if group_offset is None:
        checks.check_shape("group_sizes", sizes, "G", G=g)
        return checks.check_values(call, find_fault, sizes), None

    (total,) = checks.check_shape("group_sizes", sizes, "groups")
    checks.check_limit("groups in group_sizes", total, checks.MAX_GROUPS)
    if total < g:
        raise ValueError(f"group_sizes must cover at least rhs's {g} groups; got {total}.")
    offset = checks.as_int32("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must have shape [] or [1]; got {list(offset.shape)}.")
    is_static = isinstance(group_offset, (int, np.integer))
    if is_static and (fault := _find_bad_offset(group_offset, total, g)):
        raise ValueError(f"{fault}.")
    offset = offset.reshape(1)
    return checks.check_values(call, find_fault, sizes, offset), offset


def _find_bad_offset(offset: Any, total: int, count: int) -> str | None:
    if 0 <= offset <= total - count:
        return None
    return (
        f"group_offset must be from 0 to {total - count}, as rhs holds {count} of {total} groups; "
        f"got {offset}"
    )


def _find_fault(
    sizes: np.ndarray, offset: np.ndarray | None = None, *, rows: int, count: int
) -> str | None:
    if (sizes < 0).any():
        group = np.argmax(sizes < 0)
        return f"group_sizes[{group}] is negative: {sizes[group]}"
    if (total := sizes.sum(dtype=np.int64)) > rows:
        return f"group_sizes add up to {total}, but lhs has {rows} rows"
    return None if offset is None else _find_bad_offset(offset.item(), len(sizes), count)


def _checked_spec(out_sharding: NamedSharding | PartitionSpec | None) -> PartitionSpec | None:
    sharding = versions.canonicalize_sharding(out_sharding, "grouped_gemm")
    return None if sharding is None else sharding.spec
