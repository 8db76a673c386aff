"""The grouped linear layer."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

import te_jax as te
from te_jax.compat.quantize import noop_quantizer_set, refuse_quantizers

__all__ = ["grouped_dense"]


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
