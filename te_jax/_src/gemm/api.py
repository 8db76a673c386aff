"""`grouped_gemm`: each group of consecutive rows times its own matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from te_jax._src.core import checks, versions
from te_jax._src.core.call import Call
from te_jax._src.core.dtypes import wants_full_precision
from te_jax._src.core.meshes import vary_alike
from te_jax._src.formats.quantized import QuantizedWeights, as_frozen
from te_jax._src.formats.recipes import check_dtype, check_quantization, recipe_for
from te_jax._src.gemm import primitives, quantized
from te_jax._src.gemm.primitives import Operands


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
      rhs: [G,K,N], or [G,N,K] with `transpose_rhs`. `QuantizedWeights` imply their format.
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
    rhs = (
        as_frozen("rhs", rhs) if isinstance(rhs, QuantizedWeights) else checks.as_array("rhs", rhs)
    )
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
    # Before any cast, so that gradients are summed across devices in their arrays' own dtypes.
    lhs, rhs, bias, sizes, offset = vary_alike(lhs, rhs, bias, sizes, offset)
    params: dict[str, Any] = {
        "call": call,
        "transpose_rhs": bool(transpose_rhs),
        "out_spec": _checked_spec(out_sharding),
    }

    recipe = recipe_for(quantization, {"lhs": lhs, "rhs": rhs})
    if recipe.weights:
        recipe.weights.check_dtype("the result", result_dtype)
        operands = Operands(lhs, rhs, sizes, offset, bias)
        return quantized.differentiable_product(operands, recipe, out_dtype=result_dtype, **params)

    if isinstance(rhs, QuantizedWeights):
        check_dtype(rhs.format.upper(), "the result", result_dtype)
    return primitives.product(
        lhs.astype(operand_dtype),
        rhs if isinstance(rhs, QuantizedWeights) else rhs.astype(operand_dtype),
        sizes,
        offset,
        None if bias is None else bias.astype(kernel_dtype),
        out_dtype=kernel_dtype,
        full_precision=full_precision,
        **params,
    ).astype(result_dtype)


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
    if group_offset is None:
        checks.check_shape("group_sizes", sizes, "G", G=g)
    (total,) = checks.check_shape("group_sizes", sizes, "groups")
    checks.check_limit("groups in group_sizes", total, checks.MAX_GROUPS)
    sizes = checks.check_values(call, functools.partial(_find_bad_size, m), sizes)
    if group_offset is None:
        return sizes, None

    if total < g:
        raise ValueError(f"group_sizes must cover at least rhs's {g} groups; got {total}.")
    offset = checks.as_int32("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must have shape [] or [1]; got {list(offset.shape)}.")
    find_fault = functools.partial(_find_bad_offset, total, g)
    return sizes, checks.check_values(call, find_fault, offset.reshape(1))


def _find_bad_offset(total: int, count: int, offset: np.ndarray) -> str | None:
    if 0 <= offset.item() <= total - count:
        return None
    return (
        f"group_offset must be from 0 to {total - count}, as rhs holds {count} of {total} groups; "
        f"got {offset.item()}"
    )


def _find_bad_size(rows: int, sizes: np.ndarray) -> str | None:
    if (sizes < 0).any():
        group = np.argmax(sizes < 0)
        return f"group_sizes[{group}] is negative: {sizes[group]}"
    total = sizes.sum(dtype=np.int64)
    if not jax.export.is_symbolic_dim(rows) and total > rows:
        return f"group_sizes add up to {total}, but lhs has {rows} rows"
    return None


def _checked_spec(out_sharding: NamedSharding | PartitionSpec | None) -> PartitionSpec | None:
    sharding = versions.canonicalize_sharding(out_sharding, "grouped_gemm")
    return None if sharding is None else sharding.spec
