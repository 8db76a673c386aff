"""The experts' one gradient rule, for a device's own tokens and for those that other ranks sent."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from te_jax._src.core.derivatives import with_gradient
from te_jax._src.core.dtypes import widen
from te_jax._src.core.meshes import vary_alike
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams
from te_jax._src.experts.passes import Batch, Gradients
from te_jax._src.experts.prepared import (
    MATRICES,
    as_cotangents,
    as_wide_cotangent,
    cast,
    map_prepared,
    prepare,
    rounded,
    to_save,
    without_trained,
)
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.experts.updates import padded

# Each addition to a 16-bit total rounds it, so a sum of more terms than this is kept in float32.
FEW_TERMS = 2


def run_experts(
    spec: ExpertsSpec,
    batches: Sequence[Batch],
    params: ExpertParams,
    lora: LoRA | None,
    totals: ExpertParams | None = None,
) -> tuple[list[jax.Array], ExpertParams | None]:
    """Each batch's y [T, H], and `totals`. The batches' gradients of `params` are added up in
    place.

    `totals` has a tuple of parts for `wi`, for `wo` or for both. They are never read, and pass
    through unchanged, but their gradient takes that of those matrices with it. So the cotangent
    that comes in for them is a running total, which leaves with this call's terms added in place.
    Composed passes take none.
    """
    batches, params, lora, totals = vary_alike(list(batches), params, lora, totals)
    dtype = batches[0].x.dtype
    lora = map_prepared(functools.partial(cast, dtype=dtype), lora)
    params = prepare(params, dtype, spec)
    for name, parts in _present(totals).items():
        changes = {"trained": None, "gradient_dtype": parts[0].dtype}
        redirected = tuple(dataclasses.replace(p, **changes) for p in getattr(params, name))
        params = dataclasses.replace(params, **{name: redirected})
    if spec.is_composed:
        return _inference(spec, batches, params, lora, totals)
    return _with_fused_gradient(spec, batches, params, lora and padded(lora), totals)


def _present(totals: ExpertParams | None) -> dict[str, Any]:
    return {name: parts for name in MATRICES if (parts := getattr(totals, name, None))}


def _inference(
    spec: ExpertsSpec, batches: Sequence[Batch], params: Any, lora: Any, totals: Any
) -> Any:
    params = rounded(params, spec, for_backward=False)
    return [batch.forward(spec, params, lora, keep=False)[0] for batch in batches], totals


def _forward(
    spec: ExpertsSpec, batches: Sequence[Batch], params: Any, lora: Any, totals: Any
) -> Any:
    params = rounded(params, spec, for_backward=True)
    ys, kept = zip(
        *(batch.forward(spec, params, lora, keep=True) for batch in batches), strict=True
    )
    # Tokens that came rounded are saved as that alone.
    batches = [dataclasses.replace(b, x=None) if b.rounded else b for b in batches]
    return (list(ys), totals), (batches, to_save(params), without_trained(lora), kept)


def _backward(spec: ExpertsSpec, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (batches, params, lora, kept), (dys, totals) = saved, cotangents
    dbatches, sums, dlora = [], totals or Gradients().params, None
    for batch, own, dy in zip(batches, kept, dys, strict=True):
        if batch.rounded:
            batch = dataclasses.replace(batch, x=batch.rounded.dequantize_like(dy))
        if len(batches) > FEW_TERMS:
            sums = jax.tree.map(widen, sums)
        into = Gradients(params=sums, lora=dlora)
        dx, dweights, sums, dlora = batch.backward(spec.backward(), params, lora, own, dy, into)
        dbatches.append(dataclasses.replace(batch, x=dx, weights=dweights, plan=None, rounded=None))
    added = {name: getattr(sums, name) for name in _present(totals)}
    dparams = as_cotangents(dataclasses.replace(sums, **dict.fromkeys(added)), params)
    dlora = map_prepared(as_wide_cotangent, lora, dlora)
    return dbatches, dparams, dlora, totals and dataclasses.replace(totals, **added)


_with_fused_gradient = with_gradient(_inference, _forward, _backward)
