"""`prepare`, which casts or quantises the experts' matrices once for a training step."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.experts.activations import SwiGLU, resolve
from te_jax._src.experts.params import ExpertParams, as_expert_params, named_matrices, parts_of
from te_jax._src.experts.prepared import MATRICES, has_halves
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats import fp8
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.formats.recipes import recipe_for
from te_jax._src.formats.transposed import Transposed
from te_jax._src.layer.config import MoEConfig, check_config
from te_jax._src.layer.params import MoEParams

# Pairs of a setting's name and its value as text.
Settings = tuple[tuple[str, str], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class PreparedWeights:
    """What `prepare` returns: the routed experts' matrices as the kernels read them.

    It is a pytree, and every leaf has the leading dimensions of the weights, so it can be scanned
    over layers beside them. The rest of its layout is private, and is not meant to be stored.
    """

    values: ExpertParams
    transposed: ExpertParams | None
    dtype: str = dataclasses.field(metadata={"static": True})
    settings: Settings = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"PreparedWeights(for {self.dtype}{', in FP8' * bool(self.transposed)})"


def prepare(params: MoEParams, config: MoEConfig, dtype: DTypeLike) -> PreparedWeights:
    """Casts or quantises the routed experts' matrices once, for every call until they change.

    Pass the result as `prepared=`, beside the same `params`. The results and gradients are those of
    a call without it, and the gradients still reach `params`.

    Args:
      params: A layer's, or several layers' stacked along leading axes.
      config: That of the calls.
      dtype: That of their `x`.
    """
    call = Call.here("prepare")
    check_config(config)
    checks.check_float_dtype("dtype", dtype)
    if not isinstance(params, MoEParams):
        raise TypeError(f"params must be a MoEParams; got {type(params).__name__}.")
    activation, _ = resolve(config.activation, config.expert_size)
    layers = " ".join(f"L{axis}" for axis in range(np.ndim(params.router) - 2))
    sizes = {"E": config.num_experts, "H": config.hidden_size, "F": config.expert_size}
    experts = jax.lax.stop_gradient(params.experts)
    experts = as_expert_params(
        "params.experts", experts, activation.is_gated, f"{layers} E", **sizes
    )
    rows = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(dtype))
    recipe = recipe_for(config.quantization, {"dtype": rows, **named_matrices(experts)})
    spec = ExpertsSpec(activation=activation, call=call, recipe=recipe)
    return prepare_checked(experts, rows.dtype, spec, settings_of(config))


def prepare_checked(
    experts: ExpertParams, dtype: np.dtype, spec: ExpertsSpec, settings: Settings = ()
) -> PreparedWeights:
    values, transposed = {}, {}
    for name in MATRICES:
        parts = jax.lax.stop_gradient(parts_of(getattr(experts, name)))
        if not spec.recipe.weights:
            parts = tuple(part if is_quantized(part) else part.astype(dtype) for part in parts)
        elif is_quantized(parts[0]):
            transposed[name] = Transposed.of(parts)
        else:
            gated = has_halves(name, len(parts), spec.activation.is_gated)
            parts, transposed[name] = fp8.quantize_in_both_layouts(
                parts, gated=gated, call=spec.call
            )
        values[name] = parts if len(parts) == 2 else parts[0]
    backward = ExpertParams(**transposed) if transposed else None
    return PreparedWeights(ExpertParams(**values), backward, dtype.name, settings)


def settings_of(config: MoEConfig) -> Settings:
    def as_text(value: Any) -> str:
        return "a function" if callable(value) and not isinstance(value, SwiGLU) else repr(value)

    return tuple((f.name, as_text(getattr(config, f.name))) for f in dataclasses.fields(config))


def check_prepared(
    prepared: Any, experts: ExpertParams, x: jax.Array, spec: ExpertsSpec, settings: Settings
) -> jax.Array:
    """Returns `x`, once `prepared` is seen to suit a call with these `settings`."""
    if not isinstance(prepared, PreparedWeights):
        raise TypeError(
            f"prepared must be what te_jax.prepare returns; got {type(prepared).__name__}."
        )
    if prepared.dtype != x.dtype.name:
        raise TypeError(f"prepared is for x of {prepared.dtype}, but x is {x.dtype}.")
    theirs = dict(prepared.settings)
    for name, value in settings:
        if theirs.get(name) != value:
            raise ValueError(
                f"prepared is for another config: its {name} is {theirs.get(name)}, not {value}."
            )
    afresh = functools.partial(prepare_checked, experts, x.dtype, spec, prepared.settings)
    if (found := _layout(prepared)) != (wanted := _layout(jax.eval_shape(afresh))):
        raise ValueError(
            f"prepared is not of these experts: it holds {found}, where they need {wanted}. Slice "
            "stacked layers' as you do their params, and do not cast it."
        )
    if not spec.call.options.check_values:
        return x
    stale = sum(jax.tree.leaves(jax.tree.map(_differs, prepared, afresh())))
    # The check runs only if its result is used.
    return jnp.where(checks.check_values(spec.call, _find_stale, stale) == 0, x, jnp.nan)


def _layout(prepared: PreparedWeights) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(prepared))


def _differs(given: jax.Array, fresh: jax.Array) -> jax.Array:
    """1 if any bit does, so that NaN equals NaN."""
    if (sharding := jax.typeof(fresh).sharding).mesh.explicit_axes:
        given = jax.reshard(given, sharding)
    bits = np.dtype(f"uint{8 * fresh.dtype.itemsize}")
    a, b = (jax.lax.bitcast_convert_type(array, bits) for array in (given, fresh))
    return jnp.any(a != b).astype(jnp.int32)


def _find_stale(count: np.ndarray) -> str | None:
    return "prepared is stale: the weights have changed since te_jax.prepare" if count else None
