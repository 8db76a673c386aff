"""The Flax layers' variables: their names, and their first values."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.accumulation import is_ref
from te_jax._src.core.meshes import axes_of, born_sharded
from te_jax._src.experts.params import ExpertParams
from te_jax._src.formats.quantized import QuantizedWeights
from te_jax._src.layer.config import MoEConfig
from te_jax._src.layer.params import MoEParams, init_moe
from te_jax._src.layer.totals import Withheld

Initializer = Callable[..., Any]  # (key, shape, dtype) -> array
# (a variable's name, its value) -> that value on the current mesh
Place = Callable[[str, Any], Any]

# The one variable that is state and not a parameter.
SELECTION_BIAS = "selection_bias"

_ROUTER_NAMES = ("router", "router_bias", SELECTION_BIAS, "shared_gate", "expert_scale")
_EXPERT_NAMES = tuple(field.name for field in dataclasses.fields(ExpertParams))
_KERNELS = ("router", "wi", "wo", "shared_wi", "shared_wo", "shared_gate")
# The variables that a separate gate has in place of each joined one.
_HALVES = {
    name: (f"{name}_gate", f"{name}_up") for name in ("wi", "bi", "shared_wi", "shared_bi", "wi_b")
}


def joined_name(name: str) -> str:
    """The variable of the joined layout that holds this one's values."""
    return next((joined for joined, halves in _HALVES.items() if name in halves), name)


def flatten(params: MoEParams) -> dict[str, Any]:
    """The leaves that are present, by variable name."""
    if not isinstance(params, MoEParams):
        raise TypeError(f"params must be a MoEParams; got {type(params).__name__}.")
    fields = {name: getattr(params, name) for name in _ROUTER_NAMES}
    for prefix, experts in ("", params.experts), ("shared_", params.shared):
        fields |= {prefix + name: getattr(experts, name, None) for name in _EXPERT_NAMES}
    leaves: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _HALVES and isinstance(value, tuple | list):
            if len(value) != 2:
                raise ValueError(f"{name} must be one array or (gate, up); got {len(value)}.")
            leaves.update(zip(_HALVES[name], value, strict=True))
        elif value is not None:
            leaves[name] = value
    return leaves


def unflatten(leaves: Mapping[str, Any]) -> MoEParams:
    fields = dict(leaves)
    for name, (gate, up) in _HALVES.items():
        if name not in fields and gate in fields and up in fields:
            fields[name] = fields.pop(gate), fields.pop(up)
    is_complete = {"router", "wi", "wo"} <= fields.keys()

    def experts(prefix: str) -> ExpertParams:
        return ExpertParams(*(fields.pop(prefix + name, None) for name in _EXPERT_NAMES))

    others = {name: fields.pop(name, None) for name in _ROUTER_NAMES}
    shared = experts("shared_") if {"shared_wi", "shared_wo"} <= fields.keys() else None
    params = MoEParams(experts=experts(""), shared=shared, **others)
    if fields or not is_complete:
        raise ValueError(
            f"The variables must be one MoE layer's, such as router, wi and wo; got {list(leaves)}."
        )
    return params


def totals_from(totals: Any) -> MoEParams | None:
    """A layer's references, which may come by variable name and in Flax's boxes."""
    if any(
        isinstance(leaf, jax.core.Tracer) and not is_ref(leaf) for leaf in jax.tree.leaves(totals)
    ):
        return None  # Linen's scan first traces its body with an array in place of each reference.
    if not isinstance(totals, Mapping):
        return totals
    unboxed = functools.partial(jax.tree.leaves, is_leaf=lambda node: isinstance(node, Withheld))
    return unflatten({name: ref for name, box in totals.items() for ref in unboxed(box)})


@functools.cache
def _shapes(config: MoEConfig) -> dict[str, tuple[int, ...]]:
    leaves = flatten(jax.eval_shape(lambda: init_moe(jax.random.key(0), config)))
    return {name: leaf.shape for name, leaf in leaves.items()}


def variable_names(config: MoEConfig) -> tuple[str, ...]:
    return tuple(_shapes(config))


def check_param_dtype(dtype: DTypeLike | None) -> None:
    if dtype is not None:
        checks.check_float_dtype("param_dtype", dtype)


def check_kernel_init(kernel_init: Any) -> None:
    if kernel_init is not None and not callable(kernel_init):
        raise TypeError(
            f"kernel_init must be a function of (key, shape, dtype); got {kernel_init!r}."
        )


def initial_values(
    new_key: Callable[[], jax.Array],
    config: MoEConfig,
    dtype: DTypeLike | None,
    kernel_init: Initializer | None,
    mesh_axes: Callable[[str], tuple[Any, ...]],
) -> Callable[[str], jax.Array]:
    """Makes variables by name, in float32 by default, each split over its `mesh_axes` from birth.

    The halves of a separate gate share a key, so both layouts start from the same values.
    """
    key_for = functools.cache(lambda _: new_key())
    wanted = jnp.float32 if dtype is None else dtype

    def initial_value(name: str) -> Any:
        key, settings = key_for(joined_name(name)), (name, config, wanted, kernel_init)
        mesh = jax.sharding.get_abstract_mesh()
        axes = [
            tuple(a for a in axes_of(entry) if a in mesh.axis_names) for entry in mesh_axes(name)
        ]
        # On Explicit axes, XLA would round even a replicated value otherwise than on one device.
        if (any(axes) and not mesh.manual_axes) or mesh.are_all_axes_explicit:
            return born_sharded(_initial_value, settings, key, jax.P(*axes))
        return _initial_value(*settings, key)

    return initial_value


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _initial_value(
    name: str, config: MoEConfig, dtype: DTypeLike, kernel_init: Initializer | None, key: jax.Array
) -> jax.Array:
    """By default one leaf of `init_moe`. Under jit, the others are never computed."""
    if kernel_init is None or joined_name(name) not in _KERNELS:
        return flatten(init_moe(key, config, dtype=dtype))[name]
    return _kernel(kernel_init, key, name, _shapes(config), dtype)


def _kernel(
    init: Initializer,
    key: jax.Array,
    name: str,
    shapes: Mapping[str, tuple[int, ...]],
    dtype: DTypeLike,
) -> jax.Array:
    """`init` sees one [in, out] matrix at a time: one expert's gate, up or down projection."""

    def matrices(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 3:
            return jax.vmap(lambda key: matrices(key, shape[1:]))(jax.random.split(key, shape[0]))
        value = init(key, shape, dtype)
        if not isinstance(value, jax.Array | np.ndarray):
            raise TypeError(
                f"kernel_init must return an array; got a {type(value).__name__}. One list of axis "
                "names cannot fit all the layer's weights, so give those as logical_axes."
            )
        if value.shape != shape:
            raise ValueError(f"kernel_init must return the shape {shape}; got {value.shape}.")
        return jnp.asarray(value, dtype)

    shape, joined = shapes[name], joined_name(name)
    if name == "shared_gate":
        return matrices(key, (*shape, 1))[:, 0]
    if joined not in _HALVES:
        return matrices(key, shape)
    keys = jax.random.split(key)
    if name != joined:
        return matrices(keys[_HALVES[joined].index(name)], shape)
    width = shapes[name.replace("wi", "wo")][-2]  # wi is twice as wide if it has a gate.
    parts = [matrices(keys[i], (*shape[:-1], width)) for i in range(shape[-1] // width)]
    return jnp.concatenate(parts, axis=-1)


def given_values(params: MoEParams, dtype: DTypeLike | None, place: Place) -> dict[str, Any]:
    """`flatten(params)` on the current mesh, in `dtype` if there is one. The bias is float32."""

    def adopt(name: str, value: Any) -> Any:
        wanted = jnp.float32 if name == SELECTION_BIAS else dtype
        if isinstance(value, QuantizedWeights):
            is_real = isinstance(value._values, jax.Array | np.ndarray)
            return place(name, value) if is_real else value
        if isinstance(value, jax.ShapeDtypeStruct):
            return value if wanted is None else value.update(dtype=wanted)
        if not isinstance(value, jax.Array | np.ndarray):  # A tree of shardings, say.
            return value
        checks.check_float_dtype(f"The parameter {name}", value.dtype)
        # Splitting comes first, since a wider copy might not fit on one device.
        value = place(name, value)
        return value if wanted is None else value.astype(wanted)

    return {name: adopt(name, value) for name, value in flatten(params).items()}
