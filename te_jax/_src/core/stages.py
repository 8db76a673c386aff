"""Lets a `shard_map` take over the batch of a `vmap` that a mesh axis splits, as in a pipeline.

JAX's rules for batching conditionals, loops and remat lose track of such an axis. So a primitive
stands outside the `shard_map`, and batching it traces the function anew, with the batch as an
ordinary leading axis. A device with one stage then runs just what it would without the `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from te_jax._src.core import versions
from te_jax._src.core.meshes import Axes, axes_of, vary_over


class Batch(NamedTuple):
    """One `vmap`'s leading axis."""

    axes: Axes  # The mesh axes that split it
    inputs: Sequence[bool]  # Which arrays have it. Every result does.


class _Source(NamedTuple):
    function: Callable[[Sequence[Batch], Any], Any]
    tree: Any
    pending: frozenset[str]  # The mesh axes of the vmaps that are still to come
    batches: tuple[Batch, ...] = ()  # Innermost first
    is_gradient: bool = False


def staged(function: Callable[[Sequence[Batch], Any], Any], inputs: Any, mapped: Axes) -> Any:
    """`function(batches, inputs)`, which closes over no array, under `vmap`s over `mapped`."""
    arrays, tree = jax.tree.flatten(inputs)
    return _bind(_Source(function, tree, frozenset(mapped)), arrays)


def batched_specs(batches: Sequence[Batch], specs: Any, *, of_results: bool = False) -> Any:
    """`specs`, one for each input, with the batches' axes in front."""
    tree: Any
    leaves, tree = jax.tree.flatten(specs)
    for axes, inputs in batches:
        leaves = [
            spec.update(partitions=(axes or None, *spec.partitions))
            if of_results or inputs[i]
            else spec
            for i, spec in enumerate(leaves)
        ]
    return tree.unflatten(leaves)


def over_batches(batches: Sequence[Batch], body: Callable[[Any], Any], inputs: Any) -> Any:
    """Inside the `shard_map`: `body` on each of this device's examples."""
    if not batches:
        return body(inputs)
    *inner, outer = batches
    tree: Any
    arrays, tree = jax.tree.flatten(vary_over(outer.axes, inputs))

    def on_one(*arrays: jax.Array) -> Any:
        return over_batches(inner, body, tree.unflatten(arrays))

    if len(arrays[outer.inputs.index(True)]) != 1:
        return jax.vmap(on_one, tuple(0 if has else None for has in outer.inputs))(*arrays)
    results = on_one(*(x[0] if has else x for x, has in zip(arrays, outer.inputs, strict=True)))
    return jax.tree.map(lambda result: result[None], results)


def _bind(source: _Source, arrays: Sequence[Any]) -> Any:
    function = versions.without_axes_of_vmaps()(functools.partial(source.function, source.batches))
    if not source.pending:
        return function(source.tree.unflatten(arrays))
    traced, types = jax.make_jaxpr(function, return_shape=True)(source.tree.unflatten(arrays))
    results = _staged_p.bind(*arrays, jaxpr=traced, source=source)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _evaluate(*arrays: Any, jaxpr: Any, source: _Source) -> list[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _batch(axis_data: Any, arrays: Any, dims: Any, *, jaxpr: Any, source: _Source) -> Any:
    axes = axes_of(axis_data.spmd_name or axis_data.explicit_mesh_axis or None)
    source = source._replace(pending=source.pending - set(axes))
    if all(dim is None for dim in dims):
        return jax.tree.leaves(_bind(source, arrays)), [None] * len(jaxpr.out_avals)
    if source.is_gradient:  # Each example has its own gradient of what they share.
        arrays, dims = jax.vmap(lambda *xs: xs, tuple(dims))(*arrays), [0] * len(arrays)
    arrays = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(arrays, dims, strict=True)]
    batch = Batch(axes, tuple(dim is not None for dim in dims))
    results = jax.tree.leaves(_bind(source._replace(batches=(*source.batches, batch)), arrays))
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, source: _Source) -> tuple[Any, Any]:
    """For a gradient inside the `vmap`, whose backward pass must then be batched as one piece."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    floats = [i for i, t in enumerate(jaxpr.out_avals) if jnp.issubdtype(t.dtype, jnp.floating)]

    def gradients(later: Sequence[Batch], operands: Any) -> Any:
        arrays, cotangents = operands

        def float_results(moved: dict[int, Any]) -> list[jax.Array]:
            inputs = source.tree.unflatten(moved.get(i, x) for i, x in enumerate(arrays))
            batches = [*source.batches, *(Batch(b.axes, b.inputs[: len(arrays)]) for b in later)]
            results = jax.tree.leaves(source.function(batches, inputs))
            return [results[i] for i in floats]

        return jax.vjp(float_results, {i: arrays[i] for i in moving})[1](cotangents)[0]

    def backward(arrays: list[Any], cotangents: list[Any]) -> Any:
        leaves, tree = jax.tree.flatten((arrays, [cotangents[i] for i in floats]))
        return _bind(_Source(gradients, tree, source.pending, is_gradient=True), leaves), None

    def forward(_: Any, arrays: list[Any]) -> list[jax.Array]:
        return _staged_p.bind(*arrays, jaxpr=jaxpr, source=source)

    rule = jax.custom_vjp(forward)
    rule.defvjp(lambda moved, arrays: (forward(moved, arrays), arrays), backward)
    return jax.jvp(lambda m: rule(m, list(primals)), [{i: primals[i] for i in moving}], [moving])


_staged_p = core.Primitive("te_staged")
_staged_p.multiple_results = True
_staged_p.def_impl(_evaluate)
_staged_p.def_effectful_abstract_eval(lambda *_, jaxpr, source: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_staged_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_staged_p] = _jvp
batching.fancy_primitive_batchers[_staged_p] = _batch
