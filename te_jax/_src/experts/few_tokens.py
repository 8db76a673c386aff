"""Which calls take the path for a few tokens, whose time goes to reading the weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from te_jax._src.core.call import Call
from te_jax._src.core.checks import MAX_ROWS
from te_jax._src.core.choice import Choice, Target
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.prepared import values_of
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.blocks import BLOCK
from te_jax._src.formats.quantized import is_four_bit, is_quantized
from te_jax._src.gemm import kernels

KERNEL = "few_tokens"
# As in cc/base/serving/problems.h.
_MOST_SLOTS = 4096
_MOST_EXPERTS = 2048
# With more rows for an average expert than this, the general path is as fast.
_MOST_PLAIN_ROWS = 4
_MOST_FP8_ROWS = 32


def suits(spec: ExpertsSpec, x: Any, top_k: int, params: ExpertParams, all_experts: int) -> bool:
    """Whether the shapes allow it, for x [T, H] and this device's `params` of `all_experts`."""
    params = values_of(params)
    wi, (experts, width, hidden) = parts_of(params.wi), params.wo.shape
    if (
        spec.is_composed
        or spec.call.options.batch_invariant
        or x.dtype not in (jnp.bfloat16, jnp.float16)
        or any(map(jax.export.is_symbolic_dim, (*x.shape, top_k, experts, width)))
    ):
        return False
    slots = len(x) * top_k
    if not (0 < slots <= _MOST_SLOTS and 0 < experts <= _MOST_EXPERTS and 0 < x.size <= MAX_ROWS):
        return False
    for matrices, columns in (wi[0], width), (params.wo, hidden):
        if is_four_bit(matrices):
            if kernels.why_not_four_bit_columns("N", columns):
                return False
        elif (
            slots > all_experts * (_MOST_FP8_ROWS if spec.recipe.weights else _MOST_PLAIN_ROWS)
            or not columns
            or kernels.why_not_a_row_length("N", columns)
        ):
            return False
    if spec.recipe.weights and is_quantized(wi[0]) and len(wi) == 1:
        # FP8's blocks must begin where the halves do.
        return wi[0].gated == spec.activation.is_gated or wi[0].shape[2] % (2 * BLOCK) == 0
    return not (spec.recipe.weights and any(is_quantized(w) and w.gated for w in wi))


def select(target: Target, call: Call) -> Choice | None:
    """It runs wherever the Hopper kernel would."""
    problem = kernels.Problem(m=1, k=BLOCK, n=BLOCK, groups=1, out_dtype=jnp.dtype(jnp.bfloat16))
    if kernels.select(problem, target, call.options).kernel != "wgmma":
        return None
    return Choice("v2", "few tokens: the streaming kernel on compute capability 9.0", kernel=KERNEL)


def as_read(params: ExpertParams, spec: ExpertsSpec) -> ExpertParams:
    """`params` with their matrices rounded, if the recipe says so and they are not yet."""
    params, format = values_of(params), spec.recipe.weights

    def rounded(w: Any, gated: bool = False) -> Any:
        if format is None or is_quantized(w):
            return w
        return format.quantize_weights(w, gated=gated, call=spec.call)

    wi = params.wi
    wi = tuple(map(rounded, wi)) if isinstance(wi, tuple) else rounded(wi, spec.activation.is_gated)
    return dataclasses.replace(params, wi=wi, wo=rounded(params.wo))
