"""Sends an array's gradient into a `jax.Ref`, in place of returning it.

The reference is touched only in the backward pass. Each rule here is linear and loses nothing: what
`lending` takes out of the reference, the stand-in puts back, with whatever was added on the way.
So the total is right however often and in whatever order they run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import zero_tangent_of

_ZERO = np.zeros((), np.float32)


class Diverted(NamedTuple):
    """An array whose gradient goes to `total`.

    Attributes:
      total: A reference of the array's shape.
      value: The array, with no gradient.
      stand_in: Receives the gradient, in the reference's dtype. Its values must not be read.
      flag: A zero that is being differentiated just if the array is.
    """

    total: Any
    value: jax.Array
    stand_in: jax.Array
    flag: Any


def is_ref(value: Any) -> bool:
    return isinstance(jax.typeof(value), jax.ref.AbstractRef)


def divert(array: jax.Array, total: Any, neighbours: Sequence[jax.Array], call: Call) -> Diverted:
    """`neighbours` are small arrays that the same results depend on."""
    value, flag = (
        _gate_p.bind(array, _ZERO),
        _flag_p.bind(array, *neighbours, call=call, is_shared=False),
    )
    return Diverted(total, value, _standing_in(total, value, flag), flag)


def lending(result: jax.Array, stand_in: jax.Array, of: Diverted) -> jax.Array:
    """`result`. Its backward pass makes the total so far the cotangent of `stand_in`.

    That must be `of.stand_in`, passed unchanged through what computed `result`.
    """
    return _following(result, _lent(of.total, _gate_p.bind(stand_in, of.flag)))


def find_obstacle(jaxpr: core.Jaxpr, in_branch: bool = False) -> str | None:
    """Why JAX could not give the backward pass of `jaxpr` the references that it diverts to."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is _flag_p and in_branch:
            return "a layer that has them is in a cond"
        if eqn.primitive is _flag_p and eqn.params["is_shared"]:
            return "the examples of a vmap share some of them"
        for inner in core.jaxprs_in_params(eqn.params):
            if obstacle := find_obstacle(inner, in_branch or eqn.primitive.name == "cond"):
                return obstacle
    return None


@jax.custom_vjp
def _standing_in(total: Any, value: jax.Array, flag: Any) -> jax.Array:
    return value.astype(total.dtype)


def _put_back(total: Any, cotangent: jax.Array) -> tuple[None, None, None]:
    total[...] = total[...] + cotangent
    return None, None, None


_standing_in.defvjp(lambda total, value, _: (value.astype(total.dtype), total), _put_back)


@jax.custom_vjp
def _lent(total: Any, stand_in: jax.Array) -> Any:
    return _ZERO


def _take_out(total: Any, _: Any) -> tuple[None, jax.Array]:
    so_far = total[...]
    total[...] = jnp.zeros_like(so_far)  # XLA stores no zeros, and folds the later addition.
    return None, so_far


_lent.defvjp(lambda total, _: (_ZERO, total), _take_out)

# `result`, whose backward pass sets off that of whatever made `zero`.
_following = jax.custom_vjp(lambda result, zero: result)
_following.defvjp(lambda result, _: (result, None), lambda _, cotangent: (cotangent, _ZERO))


def _gate_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Unlike `stop_gradient`, this gives the very same array. `scan` would save a copy of another.
    array, is_open = primals[0], not isinstance(tangents[1], ad.Zero)
    return array, tangents[0] if is_open else ad.Zero(jax.typeof(array).to_tangent_aval())


# Its first operand, which keeps its derivative only if the second, a flag, has one.
_gate_p = core.Primitive("te_gate")
_gate_p.def_impl(lambda array, _: array)
_gate_p.def_abstract_eval(lambda array, _: array)
mlir.register_lowering(_gate_p, lambda _, array, flag: [array])
batching.fancy_primitive_batchers[_gate_p] = lambda _, operands, dims: (
    _gate_p.bind(*operands),
    dims[0],
)
ad.primitive_jvps[_gate_p] = _gate_jvp


def _flag_jvp(primals: Any, tangents: Any, *, call: Call, is_shared: bool) -> tuple[Any, Any]:
    if isinstance(tangents[0], ad.Zero):
        return _ZERO, ad.Zero(jax.typeof(_ZERO))
    # A tangent must come from another. Were it the array's, `scan` would stack zero gradients.
    source = next(t for t in (*tangents[1:], tangents[0]) if not isinstance(t, ad.Zero))
    return _ZERO, zero_tangent_of([source], call)


def _batch_flag(
    _: Any, operands: Any, dims: Any, *, call: Call, is_shared: bool
) -> tuple[Any, None]:
    return _flag_p.bind(*operands, call=call, is_shared=is_shared or dims[0] is None), None


_flag_p = core.Primitive("te_flag")
_flag_p.def_impl(lambda *_, **__: _ZERO)
_flag_p.def_abstract_eval(lambda *_, **__: jax.core.ShapedArray((), _ZERO.dtype))
mlir.register_lowering(_flag_p, lambda *_, **__: [mlir.ir_constant(_ZERO)])
batching.fancy_primitive_batchers[_flag_p] = _batch_flag
ad.primitive_jvps[_flag_p] = _flag_jvp
