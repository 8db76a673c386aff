"""The grouped GEMM's FFI calls: the cpu, v1 and v2 backends."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.backends.choice import Choice
from te_jax._src.base import native


def product(
    choice: Choice,
    result: jax.ShapeDtypeStruct,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    *,
    transpose_rhs: bool,
    full_precision: bool,
    sm_margin: int,
) -> jax.Array:
    """lhs [M,K], rhs [G,K,N] or [G,N,K], bias [G,N] -> [M,N]."""
    results = [result]
    if choice.backend == "v2":
        results.append(product_scratch(rhs.shape[0]))
    return jax.ffi.ffi_call(f"te_grouped_gemm_{choice.backend}", results)(
        lhs,
        rhs,
        sizes,
        or_empty(offset, np.int32),
        or_empty(bias, result.dtype),
        transpose_rhs=transpose_rhs,
        **_attributes(choice, full_precision, sm_margin),
    )[0]


def weight_grad(
    choice: Choice,
    result: jax.ShapeDtypeStruct,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    initial: jax.Array | None,
    *,
    full_precision: bool,
    sm_margin: int,
) -> jax.Array:
    """lhs [M,K], rhs [M,N] -> [G,K,N], added in place to `initial`."""
    results = [result]
    if choice.backend == "v2":
        results.append(weight_grad_scratch(result, len(lhs)))
    return jax.ffi.ffi_call(
        f"te_grouped_weight_grad_{choice.backend}",
        results,
        input_output_aliases={} if initial is None else {4: 0},
    )(
        lhs,
        rhs,
        sizes,
        or_empty(offset, np.int32),
        or_empty(initial, result.dtype),
        **_attributes(choice, full_precision, sm_margin),
    )[0]


def or_empty(operand: jax.Array | None, dtype: Any) -> jax.Array:
    """Handlers take an array of shape [0] for an absent operand. It costs no kernel."""
    # Not a NumPy constant: it would be hoisted out of a shard_map, where it crashes Shardy.
    return jnp.zeros(0, dtype) if operand is None else operand.astype(dtype)


def product_scratch(groups: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((native.library.grouped_gemm_scratch_bytes(groups),), np.uint8)


def weight_grad_scratch(result: jax.ShapeDtypeStruct, rows: int) -> jax.ShapeDtypeStruct:
    groups, k, n = result.shape
    size = native.library.weight_grad_scratch_bytes(groups, rows, k, n)
    return jax.ShapeDtypeStruct((size,), np.uint8)


def _attributes(choice: Choice, full_precision: bool, sm_margin: int) -> dict[str, Any]:
    if choice.backend == "v2":
        return {"portable": choice.kernel == "portable", "sm_margin": np.int32(sm_margin)}
    return {"allow_tf32": not full_precision} if choice.backend == "v1" else {}
