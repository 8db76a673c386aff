"""The grouped GEMM's FFI calls, for any kernel of the table but the reference."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from te_jax._src.core import native
from te_jax._src.formats.four_bit import Packed
from te_jax._src.gemm.kernels import Kernel


def product(
    kernel: Kernel,
    attributes: Mapping[str, Any],
    result: jax.ShapeDtypeStruct,
    lhs: Any,
    rhs: Any,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    row_by_row: bool = False,
) -> jax.Array:
    """lhs [M,K], rhs [G,K,N] or [G,N,K], bias [G,N] -> [M,N]. Both may be quantised."""
    results = [result, product_scratch(rhs.shape[0])] if kernel.has_scratch else [result]
    name = kernel.format.name.lower() if kernel.format else kernel.backend
    return native.ffi_call(f"te_grouped_gemm_{'row_by_row' if row_by_row else name}", results)(
        *jax.tree.leaves((lhs, rhs)),
        sizes,
        native.or_empty(offset, np.int32),
        native.or_empty(bias, result.dtype),
        **attributes,
    )[0]


def four_bit_product(
    attributes: Mapping[str, Any],
    result: jax.ShapeDtypeStruct,
    lhs: jax.Array,
    rhs: Packed,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    update: tuple[Any, Any] = (None, None),
) -> jax.Array:
    """`update` is LoRA's term: rows [M,r], and matrices that lie as `rhs` does."""
    results = [result, row_tiles(rhs.shape[0], lhs.shape[0])]
    return native.ffi_call("te_grouped_gemm_four_bit", results)(
        lhs,
        rhs.words,
        rhs.scales,
        native.or_empty(bias, result.dtype),
        sizes,
        native.or_empty(offset, np.int32),
        *(native.or_empty(factor, lhs.dtype) for factor in update),
        **attributes,
    )[0]


def weight_grad(
    kernel: Kernel,
    attributes: Mapping[str, Any],
    result: jax.ShapeDtypeStruct,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    initial: jax.Array | None,
) -> jax.Array:
    """lhs [M,K], rhs [M,N] -> [G,K,N], added in place to `initial`."""
    results = [result, weight_grad_scratch(result, len(lhs))] if kernel.has_scratch else [result]
    return native.ffi_call(
        f"te_grouped_weight_grad_{kernel.backend}",
        results,
        input_output_aliases={} if initial is None else {4: 0},
    )(
        lhs,
        rhs,
        sizes,
        native.or_empty(offset, np.int32),
        native.or_empty(initial, result.dtype),
        **attributes,
    )[0]


def product_scratch(groups: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((native.library.grouped_gemm_scratch_bytes(groups),), np.uint8)


def weight_grad_scratch(result: jax.ShapeDtypeStruct, rows: int) -> jax.ShapeDtypeStruct:
    groups, k, n = result.shape
    size = native.library.weight_grad_scratch_bytes(groups, rows, k, n)
    return jax.ShapeDtypeStruct((size,), np.uint8)


def row_tiles(groups: int, rows: int) -> jax.ShapeDtypeStruct:
    """The streaming kernel's scratch: `RowTileRoom` in cc/base/serving/row_tiles.h."""
    return jax.ShapeDtypeStruct((groups + 2 + rows // 16, 4), np.int32)
