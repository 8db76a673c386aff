"""An implementation for tokamax's `ragged_dot`, on `te_jax.grouped_gemm`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core.meshes import vary_over

__all__ = ["ragged_dot"]

# Whether rhs is transposed, by the contracting, batch, ragged and group dimensions.
_FORMS = {
    ((1,), (1,), (), (), (0,), (0,)): False,
    ((1,), (2,), (), (), (0,), (0,)): True,
}
_GATES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_tanh": jax.nn.gelu,
}


def ragged_dot(
    lhs: Any,
    rhs: Any,
    *,
    group_sizes: Any,
    ragged_dot_dimension_numbers: jax.lax.RaggedDotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    manual_axis_type: Any = None,
    zero_initialize: bool = False,
    fuse_gateup_activation: str | None = None,
) -> jax.Array:
    """Use it as `tokamax.ragged_dot(..., implementation=[te_jax.compat.tokamax.ragged_dot])`.

    Rows of no group are always zero. What it does not cover raises `NotImplementedError`, on which
    tokamax tries the next implementation in the list.
    """
    numbers = ragged_dot_dimension_numbers
    contracting, batch = numbers.dot_dimension_numbers
    dims = *contracting, *batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    transpose_rhs = _FORMS.get(tuple(map(tuple, dims)))  # type: ignore[arg-type]
    if transpose_rhs is None:
        raise NotImplementedError(
            f"te_jax takes lhs [M,K] with rhs [G,K,N] or [G,N,K]; got {numbers}. For other forms, "
            "use jax.lax.ragged_dot_general with the option replace_ragged_dot."
        )
    for operand in lhs, rhs:
        if not isinstance(operand, jax.Array | np.ndarray | te.QuantizedWeights):
            raise NotImplementedError(
                f"te_jax does not take a {type(operand).__name__}. Pass an array, or weights from "
                "te_jax.quantize."
            )
    if fuse_gateup_activation not in (None, *_GATES):
        raise NotImplementedError(
            f"fuse_gateup_activation must be one of {', '.join(_GATES)}; got "
            f"{fuse_gateup_activation!r}. te_jax.experts fuses more activations."
        )
    if manual_axis_type and (manual_axis_type.unreduced or manual_axis_type.reduced):
        raise NotImplementedError(f"te_jax gives no result of the type {manual_axis_type}.")

    sizes = getattr(group_sizes, "value", group_sizes)  # Of a tokamax.RaggedDotGroupSizes
    out = te.grouped_gemm(
        lhs,
        rhs,
        sizes,
        precision,
        preferred_element_type,
        group_offset,
        transpose_rhs=transpose_rhs,
    )
    if fuse_gateup_activation:
        gate, up = jnp.split(out, 2, axis=-1)
        out = _GATES[fuse_gateup_activation](gate) * up
    out = activation(out) if activation else out
    return vary_over(manual_axis_type.varying, out) if manual_axis_type else out
