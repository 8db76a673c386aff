"""Sums gradients over microbatches in float32. The experts' kernels add theirs in place."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from te_jax._src.core import versions
from te_jax._src.core.accumulation import divert, find_obstacle, is_ref, lending
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.core.meshes import varying_axes
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.prepared import MATRICES
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.layer.sharding import Body, Inputs, LayerSpec, Outputs, mesh_for, on_each_device


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Withheld:
    """Stands where a reference would, if JAX could not pass that to the backward pass."""

    why: str


def accumulate_gradients(
    loss: Callable[..., Any], params: Any, microbatches: Any, *, has_aux: bool = False
) -> tuple[Any, Any]:
    """Sums `jax.grad(loss)` over microbatches, in at least float32.

    Args:
      loss: `loss(params, totals, microbatch)`, a scalar. `totals` is `params` with a `jax.Ref` in
        place of each array. Give each layer its own part as `totals=`, and its kernels add the
        experts' gradients there with no array in between. The sums are the same if you do not.
      params: Any pytree of floating-point arrays.
      microbatches: A pytree whose arrays have a leading axis of microbatches.
      has_aux: Whether `loss` returns a pair, of the scalar and anything else.

    Returns:
      What `loss` returned, stacked over the microbatches, and the sums, laid out as `params`.
    """
    totals, loss = jax.tree.map(_new_total, params), jax.jit(loss, inline=True)

    def add_one(_: None, microbatch: Any) -> tuple[None, Any]:
        why = find_obstacle(loss.trace(params, totals, microbatch).jaxpr.jaxpr)
        given = jax.tree.map(lambda _: Withheld(why), totals) if why else totals
        value, gradients = jax.value_and_grad(loss, has_aux=has_aux)(params, given, microbatch)
        for total, gradient in zip(*map(jax.tree.leaves, (totals, gradients)), strict=True):
            total[...] = total[...] + gradient.astype(total.dtype)
        return None, value

    _, values = jax.lax.scan(add_one, None, microbatches)
    return values, jax.tree.map(jax.ref.freeze, totals)


def _new_total(array: Any) -> Any:
    aval = jax.typeof(array)
    if not jnp.issubdtype(aval.dtype, jnp.floating):
        raise TypeError(f"params must hold only floating-point arrays; got one of {aval.dtype}.")
    aval = aval.to_ct_aval().update(dtype=wide_dtype(aval.dtype), weak_type=False)
    return jax.new_ref(ad.zeros_like_aval(aval))


def as_totals(name: str, totals: Any, experts: ExpertParams) -> dict[str, tuple[Any, ...]]:
    """The references for the parts of each matrix that has any."""
    if not isinstance(totals, ExpertParams):
        raise TypeError(f"{name} must be an ExpertParams; got {type(totals).__name__}.")
    found = {}
    for field in MATRICES:
        if (given := getattr(totals, field)) is None:
            continue
        refs, parts = (
            tuple(given) if isinstance(given, tuple | list) else (given,),
            parts_of(getattr(experts, field)),
        )
        if is_quantized(parts[0]):
            raise TypeError(
                f"{name}.{field} must be None, since QuantizedWeights have no gradient."
            )
        dtype = wide_dtype(parts[0].dtype)
        wanted = [f"Ref{{{dtype}{list(part.shape)}}}" for part in parts]
        if not isinstance(refs[0], Withheld) and (got := list(map(_describe, refs))) != wanted:
            raise TypeError(
                f"{name}.{field} must be {' and '.join(wanted)}, as accumulate_gradients gives; "
                f"got {' and '.join(got)}."
            )
        found[field] = refs
    return found


def _describe(value: Any) -> str:
    if hasattr(value, "transforms"):
        return "a view of a Ref: scan over stacked layers, or keep their parameters apart"
    if not hasattr(value, "dtype"):
        return type(value).__name__
    text = f"{value.dtype}{list(value.shape)}"
    return f"Ref{{{text}}}" if is_ref(value) else text


def adding_to(
    totals: dict[str, tuple[Any, ...]], body: Body, spec: LayerSpec, inputs: Inputs
) -> Outputs:
    """`on_each_device`, whose backward pass adds these matrices' gradients to their `totals`."""
    first = next(iter(totals.values()))[0]
    if isinstance(first, Withheld):
        return on_each_device(body, _remarking(spec, first.why), inputs)
    neighbours = jax.tree.leaves((inputs.others, inputs.per_token, inputs.x))
    diverted = {
        name: [
            divert(part, ref, neighbours, spec.experts.call)
            for part, ref in zip(parts_of(getattr(inputs.experts, name)), refs, strict=True)
        ]
        for name, refs in totals.items()
    }

    def experts_of(role: str) -> ExpertParams:
        fields = {name: tuple(getattr(d, role) for d in parts) for name, parts in diverted.items()}
        joined = {name: parts if len(parts) == 2 else parts[0] for name, parts in fields.items()}
        return dataclasses.replace(inputs.experts, **joined)

    values = experts_of("value")
    if why := _why_not_in_place(spec, inputs, first.dtype):
        spec = _remarking(spec, why)
        read = inputs.values or ExpertParams(values.wi, values.wo)
        return on_each_device(
            body, spec, inputs._replace(experts=experts_of("stand_in"), values=read)
        )

    stand_ins = {
        name: tuple(d.stand_in for d in diverted.get(name, ())) or None for name in MATRICES
    }
    outputs = on_each_device(
        body, spec, inputs._replace(experts=values, totals=ExpertParams(**stand_ins))
    )
    y = outputs.y
    for name, parts in diverted.items():
        for stand_in, of in zip(getattr(outputs.totals, name), parts, strict=True):
            y = lending(y, stand_in, of)
    return outputs._replace(y=y, totals=None)


def _remarking(spec: LayerSpec, why: str) -> LayerSpec:
    remark = f"adds to totals in a step of its own and not in place, since {why}"
    return dataclasses.replace(spec, remarks=(*spec.remarks, remark))


def _why_not_in_place(spec: LayerSpec, inputs: Inputs, dtype: Any) -> str | None:
    parallel, mesh = spec.parallel, mesh_for(spec, inputs)
    if spec.experts.is_composed:
        return "the experts are not fused"
    if parallel and parallel.exchanges and parallel.overflow == "drop":
        return 'overflow is "drop"'
    if inputs.x.size == 0:
        return "there are no tokens"
    if dtype != wide_dtype(inputs.x.dtype):
        return f"the totals are {dtype} and x is {inputs.x.dtype}"
    if not mesh.empty and set(versions.axes_of_vmaps()) & set(mesh.axis_names):
        return "a mesh axis splits the batch of a vmap"

    def varying(tree: Any) -> frozenset[Any]:
        return varying_axes(map(jax.typeof, jax.tree.leaves(tree)))

    own = parallel.expert_axes + parallel.tensor_axes if parallel else ()
    shared = set(mesh.explicit_axes + mesh.auto_axes).difference(own)
    for name in MATRICES:
        shared |= varying(inputs) - varying(getattr(inputs.experts, name))
    if axes := [axis for axis in mesh.axis_names if axis in shared and mesh.shape[axis] > 1]:
        return f"the devices of {axes} each have a term of the same gradient"
    return None
