"""The linear layers, plain and grouped."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core import checks
from te_jax._src.core.dtypes import widen
from te_jax.compat import _missing
from te_jax.compat.cpp_extensions import noop_collective_op_set
from te_jax.compat.quantize import noop_quantizer_set, refuse_quantizers

__all__ = ["dense", "grouped_dense"]

__getattr__ = _missing.getattr_of(__name__)

PRODUCT_NAME = "te_jax_compat_product"  # For `checkpoint_policies`.


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: tuple[str, ...] | None = None,
    kernel_axes: tuple[str, ...] | None = None,
    output_axes: tuple[str, ...] | None = None,
    collective_op_set: Any = noop_collective_op_set,
    quantizer_set: Any = noop_quantizer_set,
) -> jax.Array:
    """XLA's own product, in x's dtype. The arguments that only hint at a sharding are ignored."""
    refuse_quantizers("quantizer_set", quantizer_set)
    if collective_op_set is not noop_collective_op_set:
        raise NotImplementedError(_missing.describe("collective_op_set"))
    x, kernel = checks.as_float("x", x), checks.as_float("kernel", kernel)
    of_x, of_kernel = (
        tuple(dim + array.ndim * (dim < 0) for dim in dims)
        for array, dims in zip((x, kernel), contracting_dims, strict=True)
    )
    y = jax.lax.dot_general(x, kernel.astype(x.dtype), ((of_x, of_kernel), ((), ())))
    y = checkpoint_name(y, PRODUCT_NAME)
    if bias is None:
        return y
    bias = checks.as_float("bias", bias)
    wide = widen(bias).reshape((1,) * (y.ndim - bias.ndim) + bias.shape)
    return (y.astype(wide.dtype) + wide).astype(y.dtype)  # Its gradient is a long sum.


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (1,)),
    bias: jax.Array | None = None,
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    quantizer_set: Any = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> jax.Array:
    """Multiplies each group of x's rows [M,K] by its kernel [G,K,N] and adds its bias [G,N].

    `contracting_dims=((1,), (2,))` takes a kernel [G,N,K].
    """
    refuse_quantizers("quantizer_set", quantizer_set)
    dims = tuple(map(tuple, contracting_dims))
    if dims not in (((1,), (1,)), ((1,), (2,))):
        raise NotImplementedError(
            f"contracting_dims must be ((1,), (1,)) or ((1,), (2,)); got {contracting_dims}. "
            "Reshape x to [M, K] and kernel to [G, K, N]."
        )
    if group_offset is not None:
        raise NotImplementedError(
            "group_offset is not supported, as in TransformerEngine. To use a slice of the groups, "
            "call te_jax.grouped_gemm with its group_offset."
        )
    if kernel_fsdp_info[0] is not None:
        raise NotImplementedError(
            "kernel_fsdp_info is not supported, as in TransformerEngine. Gather the kernel first, "
            "or call te_jax.moe with ExpertParallel(fsdp_axes=...)."
        )
    return te.grouped_gemm(
        x,
        kernel,
        group_sizes,
        precision,
        preferred_element_type,
        bias=bias,
        transpose_rhs=dims[1] == (2,),
    )
