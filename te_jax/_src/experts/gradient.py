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
from te_jax._src.experts.prepared import as_cotangents, cast, map_prepared, prepare, to_save
from te_jax._src.experts.spec import ExpertsSpec

# Each addition to a 16-bit total rounds it, so a sum of more terms than this is kept in float32.
FEW_TERMS = 2


def run_experts(
    spec: ExpertsSpec, batches: Sequence[Batch], params: ExpertParams, lora: LoRA | None
) -> list[jax.Array]:
    """Each batch's y [T, H]. Their gradients of `params` are added up in place."""
    batches, params, lora = vary_alike(list(batches), params, lora)
    dtype = batches[0].x.dtype
    spec = dataclasses.replace(spec, lora=map_prepared(functools.partial(cast, dtype=dtype), lora))
    params = prepare(params, dtype, spec)
    run = _inference if spec.is_composed else _with_fused_gradient
    return run(spec, batches, params)


def _inference(spec: ExpertsSpec, batches: Sequence[Batch], params: Any) -> list[jax.Array]:
    return [batch.forward(spec, params, keep=False)[0] for batch in batches]


def _forward(spec: ExpertsSpec, batches: Sequence[Batch], params: Any) -> tuple[Any, Any]:
    ys, kept = zip(*(batch.forward(spec, params, keep=True) for batch in batches), strict=True)
    # Tokens that came rounded are saved as that alone.
    batches = [dataclasses.replace(b, x=None) if b.rounded else b for b in batches]
    return list(ys), (batches, to_save(params), kept)


def _backward(spec: ExpertsSpec, saved: Any, dys: Sequence[jax.Array]) -> tuple[Any, Any]:
    batches, params, kept = saved
    dbatches, sums = [], Gradients().params
    for batch, preactivation, dy in zip(batches, kept, dys, strict=True):
        if batch.rounded:
            batch = dataclasses.replace(batch, x=batch.rounded.dequantize_like(dy))
        if len(batches) > FEW_TERMS:
            sums = jax.tree.map(widen, sums)
        into = Gradients(params=sums)
        dx, dweights, sums = batch.backward(spec.backward(), params, preactivation, dy, into)
        dbatches.append(dataclasses.replace(batch, x=dx, weights=dweights, plan=None, rounded=None))
    return dbatches, as_cotangents(sums, params)


_with_fused_gradient = with_gradient(_inference, _forward, _backward)
