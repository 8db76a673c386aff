"""Clear errors for the derivatives that te_jax does not have, in place of zeros or JAX's own."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from te_jax._src.core.call import Call


def forbid_gradient(tree: Any, message: str) -> None:
    """Makes differentiating any array of `tree` a TypeError with `message`, in a `jit` too."""
    _watch_p.bind(*jax.tree.leaves(tree), refusal=message)


def with_gradient(
    function: Callable[..., Any],
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., tuple[Any, ...]],
) -> Callable[..., Any]:
    """`function(spec, *arrays)` with a `custom_vjp` rule. In forward mode it states our limit.

    `spec` is static, has the attribute `call`, and is also the first argument of both passes.
    """
    rule = jax.custom_vjp(lambda spec, _, *arrays: function(spec, *arrays), nondiff_argnums=(0,))
    rule.defvjp(
        lambda spec, _, *arrays: forward(spec, *arrays),
        lambda spec, saved, cotangent: (None, *backward(spec, saved, cotangent)),
    )

    def apply(spec: Any, *arrays: Any) -> Any:
        return rule(spec, _watch_p.bind(*jax.tree.leaves(arrays), refusal=spec.call), *arrays)

    # Under vmap, a bare custom_vjp fails on a NumPy array that the caller's jit closes over.
    return jax.jit(apply, static_argnums=0, inline=True)


def collective(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, for a linear collective, such as `psum`, that is differentiated.

    JAX keeps tracers alive when it linearises one inside `shard_map`, and `jax.checking_leaks` then
    raises. Behind a `custom_vjp` it does not.
    """
    rule = jax.custom_vjp(lambda x: function(x))
    rule.defvjp(lambda x: jax.vjp(function, x), lambda pull_back, cotangent: pull_back(cotangent))
    return rule(x)


def refuse_derivative(call: Call) -> NoReturn:
    raise TypeError(
        f"{call} has only first-order, reverse-mode derivatives, such as jax.grad's and jax.vjp's. "
        "For forward mode or a higher order, compose route, permute, grouped_gemm (not in FP8) and "
        "unpermute, which have them all."
    )


# A zero that depends on its operands, and so learns when they are differentiated. The operands do
# not pass through it, since `scan` would then save a copy of them for its backward pass.
_ZERO = np.zeros((), np.float32)
_watch_p = core.Primitive("te_watch")
# That zero's tangent. Reverse mode only transposes it; whatever else is done to it raises.
_tangent_p = core.Primitive("te_tangent")


def _watch_jvp(primals: Any, tangents: Any, *, refusal: str | Call) -> tuple[Any, Any]:
    if isinstance(refusal, str):
        raise TypeError(refusal)
    return _ZERO, zero_tangent_of([t for t in tangents if not isinstance(t, ad.Zero)], refusal)


def zero_tangent_of(tangents: Sequence[Any], call: Call) -> Any:
    """For a JVP rule: the tangent of a float32 zero, which only reverse mode accepts."""
    return _tangent_p.bind(*tangents, call=call)


def _refuse_tangent(*_: Any, call: Call) -> NoReturn:
    refuse_derivative(call)


for _primitive in _watch_p, _tangent_p:
    _primitive.def_abstract_eval(lambda *_, **__: jax.core.ShapedArray((), _ZERO.dtype))

_watch_p.def_impl(lambda *_, refusal: _ZERO)
mlir.register_lowering(_watch_p, lambda *_, refusal: [mlir.ir_constant(_ZERO)])
batching.fancy_primitive_batchers[_watch_p] = lambda _, operands, __, refusal: (
    _watch_p.bind(*operands, refusal=refusal),
    None,
)
ad.primitive_jvps[_watch_p] = _watch_jvp

ad.primitive_transposes[_tangent_p] = lambda _, *tangents, call: [None] * len(tangents)
_tangent_p.def_impl(_refuse_tangent)
mlir.register_lowering(_tangent_p, _refuse_tangent)
batching.fancy_primitive_batchers[_tangent_p] = ad.primitive_jvps[_tangent_p] = _refuse_tangent
