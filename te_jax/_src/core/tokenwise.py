"""Lets `vmap` run a function of tokens once, on all its examples' tokens together.

JAX batches a `custom_vjp` function's backward pass as it is, which forms a gradient of the shared
parameters for each example. So the examples are merged by a primitive that stands outside the
gradient rule. It lasts only until it is batched or differentiated, and otherwise lowers to the
function itself.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from te_jax._src.core.checks import MAX_ROWS, MAX_TOP_K

# Any more might pass the limit on slots.
_MOST_TOKENS = MAX_ROWS // MAX_TOP_K


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def tokenwise(function: Callable[..., Any], settings: Hashable, per_token: Any, shared: Any) -> Any:
    """`function(settings, per_token, shared)`, whose result for a token depends on no other token.

    The result and the arrays of the pytree `per_token` have a row for each token. `function` must
    close over no array. It may return a pytree that has the result first, and then the last arrays
    of `shared`, unchanged.
    """
    arrays, tree = jax.tree.flatten((per_token, shared))
    trace = jax.make_jaxpr(functools.partial(function, settings), return_shape=True)
    traced, shapes = trace(per_token, shared)
    results = _tokenwise_p.bind(*arrays, jaxpr=traced, source=(function, settings, tree))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*arrays: Any, jaxpr: Any, source: Any) -> list[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, Any]) -> list[jax.Array]:
        return _evaluate(*(moved.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(function, [{i: primals[i] for i in moving}], [moving])


def _batch(axis_data: Any, arrays: Any, dims: Any, *, jaxpr: Any, source: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _tokenwise_p.bind(*arrays, jaxpr=jaxpr, source=source), [None] * len(jaxpr.out_avals)
    function, settings, tree = source
    count, examples = tree.children()[0].num_leaves, axis_data.size
    tokens, *rest = jaxpr.out_avals[0].shape
    passed = slice(len(arrays) + 1 - len(jaxpr.out_avals), None)
    if (
        any(dim is not None for dim in dims[count:])
        or axis_data.explicit_mesh_axis
        or axis_data.spmd_name
        or (not jax.export.is_symbolic_dim(examples * tokens) and examples * tokens > _MOST_TOKENS)
    ):

        def evaluate(*arrays: Any) -> jax.Array:
            return _evaluate(*arrays, jaxpr=jaxpr, source=source)[0]

        options = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
        result = jax.vmap(evaluate, tuple(dims), **options)(*arrays)
        # These go round: a batched gradient rule would count their cotangent once for each example.
        return [result, *arrays[passed]], [0, *dims[passed]]

    def merged(array: jax.Array, dim: int | None) -> jax.Array:
        array = jax.lax.broadcast(array, [examples]) if dim is None else jnp.moveaxis(array, dim, 0)
        return array.reshape(examples * tokens, *array.shape[2:])

    arrays = [*map(merged, arrays[:count], dims), *arrays[count:]]
    result, *others = jax.tree.leaves(tokenwise(function, settings, *tree.unflatten(arrays)))
    return [result.reshape(examples, tokens, *rest), *others], [0, *dims[passed]]


_tokenwise_p = core.Primitive("te_tokenwise")
_tokenwise_p.multiple_results = True
_tokenwise_p.def_impl(_evaluate)
_tokenwise_p.def_effectful_abstract_eval(lambda *_, jaxpr, source: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_tokenwise_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_tokenwise_p] = _jvp
batching.fancy_primitive_batchers[_tokenwise_p] = _batch
