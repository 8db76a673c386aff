"""A layer's parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.meshes import born_sharded
from te_jax._src.core.pytrees import register_with_optional_last
from te_jax._src.experts.activations import input_width, resolve
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams, as_expert_params, is_pair
from te_jax._src.formats.api import quantize
from te_jax._src.formats.quantized import check_format, is_quantized
from te_jax._src.layer import splits
from te_jax._src.layer.config import MoEConfig, check_config
from te_jax._src.layer.parallel import ExpertParallel, check_parallel


@register_with_optional_last
@dataclasses.dataclass(frozen=True)
class MoEParams:
    """A layer's parameters. Those that its configuration does not ask for are None.

    Attributes:
      router: [H, E].
      experts: The routed experts.
      router_bias: [E].
      selection_bias: [E]. It has no gradient, and optimisers must skip it: see `trainable`
        and `update_selection_bias`.
      shared: The shared expert, without the E axis.
      shared_gate: [H].
      expert_scale: [E], which multiplies each expert's routing weight.
    """

    router: jax.Array
    experts: ExpertParams
    router_bias: jax.Array | None = None
    selection_bias: jax.Array | None = None
    shared: ExpertParams | None = None
    shared_gate: jax.Array | None = None
    expert_scale: jax.Array | None = None


def init_moe(
    key: jax.Array,
    config: MoEConfig,
    dtype: DTypeLike = jnp.float32,
    *,
    parallel: ExpertParallel | None = None,
) -> MoEParams:
    """New parameters: normal weights of variance 1 / fan-in, zero biases and scales of one.

    A separate gate has the values of the joined one's halves.
    `selection_bias` is float32 whatever `dtype` is, since its steps are too small for less.
    With `parallel` the values are the same, and each device of the current mesh computes only its
    own part of them, as `param_specs` gives it.
    """
    check_config(config)
    check_parallel(parallel)
    checks.check_float_dtype("dtype", dtype)
    if parallel is None:
        return _initial(config, dtype, key)
    return made_on_mesh(_initial, (config, dtype), key, config, parallel)


def made_on_mesh(
    make: Callable[..., Any],
    settings: tuple[Any, ...],
    key: jax.Array,
    config: MoEConfig,
    parallel: ExpertParallel,
) -> Any:
    """`make(*settings, key)` split as `param_specs` says, if the current mesh suits the layer."""
    mesh = jax.sharding.get_abstract_mesh()
    splits.check_mesh(mesh, parallel)
    layer = jax.eval_shape(functools.partial(_initial, config, jnp.float32), key)
    for params in filter(None, (layer.experts, layer.shared)):
        splits.check_sizes(params, mesh, parallel)
    shapes = jax.eval_shape(functools.partial(make, *settings), key)
    return born_sharded(make, settings, key, param_specs(shapes, parallel))


def _initial(config: MoEConfig, dtype: DTypeLike, key: jax.Array) -> MoEParams:
    keys = iter(jax.random.split(key, 6))
    hidden_size, num_experts = config.hidden_size, config.num_experts

    activation, _ = resolve(config.activation, config.expert_size)

    def matrix(shape: tuple[int, ...], fan_in: int, *, is_pair: bool = False) -> Any:
        return _normal(next(keys), shape, fan_in**-0.5, jnp.dtype(dtype), is_pair)

    def expert(leading: tuple[int, ...], size: int) -> ExpertParams:
        width = input_width(activation, size)
        wi = matrix((*leading, hidden_size, width), hidden_size, is_pair=config.separate_gate)
        wo = matrix((*leading, size, hidden_size), size)
        if not config.use_expert_bias:
            return ExpertParams(wi, wo)
        bi = jax.tree.map(lambda part: jnp.zeros((*leading, part.shape[-1]), dtype), wi)
        return ExpertParams(wi, wo, bi, jnp.zeros((*leading, hidden_size), dtype))

    return MoEParams(
        router=matrix((hidden_size, num_experts), hidden_size),
        experts=expert((num_experts,), config.expert_size),
        router_bias=jnp.zeros(num_experts, dtype) if config.use_router_bias else None,
        selection_bias=jnp.zeros(num_experts, jnp.float32) if config.use_selection_bias else None,
        shared=expert((), config.shared_expert_size) if config.shared_expert_size else None,
        shared_gate=matrix((hidden_size,), hidden_size) if config.use_shared_gate else None,
        expert_scale=jnp.ones(num_experts, dtype) if config.use_expert_scale else None,
    )


# Fusing the cast keeps a float32 copy of 16-bit weights from ever existing.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _normal(
    key: jax.Array, shape: tuple[int, ...], deviation: float, dtype: Any, is_pair: bool
) -> Any:
    # The halves get an axis of their own, so that a split of F splits each of them.
    shape = (*shape[:-1], 2, shape[-1] // 2) if is_pair else shape
    values = (deviation * jax.random.normal(key, shape, jnp.float32)).astype(dtype)
    return tuple(jnp.unstack(values, axis=-2)) if is_pair else values


def quantize_experts(params: MoEParams, config: MoEConfig, *, format: str = "fp8") -> MoEParams:
    """`params` with the routed experts' matrices rounded by `quantize`. They may be stacked.

    The router, the biases and any shared expert stay as they are.
    """
    check_config(config)
    check_format(format)
    if not isinstance(params, MoEParams):
        raise TypeError(f"params must be a MoEParams; got {type(params).__name__}.")
    if config.quantization not in (None, format):
        raise ValueError(
            f"config.quantization is {config.quantization!r}, which does not combine with {format}."
        )
    is_gated = resolve(config.activation, config.expert_size)[0].is_gated
    layers = " ".join(f"L{axis}" for axis in range(len(jnp.shape(params.router)) - 2))
    sizes = {"E": config.num_experts, "H": config.hidden_size, "F": config.expert_size}
    experts = as_expert_params("params.experts", params.experts, is_gated, f"{layers} E", **sizes)

    def rounded(name: str, matrices: Any, gated: bool = False) -> Any:
        if not is_quantized(matrices):
            return quantize(matrices, format=format, gated=gated)
        if matrices.format != format:
            raise ValueError(
                f"params.experts.{name} is in {matrices.format} already. To round it again, to "
                f"{format}, dequantize it first."
            )
        return matrices

    if is_pair(experts.wi):
        wi = tuple(rounded("wi", half) for half in experts.wi)
    else:
        wi = rounded("wi", experts.wi, is_gated)
    experts = dataclasses.replace(experts, wi=wi, wo=rounded("wo", experts.wo))
    return dataclasses.replace(params, experts=experts)


def param_specs(params: Any, parallel: ExpertParallel) -> Any:
    """`params` with a PartitionSpec for each array: the one that `moe` uses without moving it.

    Args:
      params: A `MoEParams`, routed experts' `ExpertParams`, a `LoRA`, or a pytree that holds some,
        such as an optimiser's state. They may be abstract, quantised or stacked over layers. Every
        array that is no part of an expert is replicated.
      parallel: As for `moe`.
    """
    check_parallel(parallel, may_be_none=False)

    def is_experts(node: Any) -> bool:
        return isinstance(node, ExpertParams | LoRA)

    def specs(path: Any, node: Any) -> Any:
        is_routed = path[-1:] != (jax.tree_util.GetAttrKey("shared"),)
        if is_experts(node):
            return splits.expert_specs(node, parallel, is_routed=is_routed)
        return jax.P()

    return jax.tree.map_with_path(specs, params, is_leaf=is_experts)


def trainable(params: Any) -> Any:
    """A mask for optax: `params` with True at each array that an optimiser should update.

    It is False at selection biases, which weight decay would move, and at quantised weights.

    Args:
      params: A `MoEParams`, or any pytree, such as a whole model's parameters.
    """

    def mask(path: Any, node: Any) -> Any:
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        is_trained = not is_quantized(node) and "selection_bias" not in names
        return jax.tree.map(lambda _: is_trained, node)

    return jax.tree.map_with_path(mask, params, is_leaf=is_quantized)


def as_moe_params(params: Any, config: MoEConfig, is_gated: bool) -> MoEParams:
    """`params` as arrays, which must be just those that `config` describes."""
    if not isinstance(params, MoEParams):
        raise TypeError(f"params must be a MoEParams; got {type(params).__name__}.")
    sizes = {"H": config.hidden_size, "E": config.num_experts}

    def is_given(name: str, value: Any, setting: str) -> bool:
        wanted = getattr(config, setting)
        if bool(wanted) != (value is not None):
            state = "None" if value is None else "given"
            raise ValueError(f"params.{name} is {state}, but config.{setting} is {wanted}.")
        return value is not None

    def array(name: str, dims: str, setting: str | None = None) -> Any:
        value = getattr(params, name)
        if setting and not is_given(name, value, setting):
            return None
        value = checks.as_float(f"params.{name}", value)
        checks.check_shape(f"params.{name}", value, dims, **sizes)
        return value

    def expert(name: str, leading: str, size: int) -> ExpertParams:
        value = getattr(params, name)
        value = as_expert_params(f"params.{name}", value, is_gated, leading, **sizes, F=size)
        if is_pair(value.wi) != config.separate_gate:
            layout = "a (gate, up) pair" if is_pair(value.wi) else "one array"
            raise ValueError(
                f"params.{name}.wi is {layout}, but config.separate_gate is {config.separate_gate}."
            )
        is_given(f"{name}.bi", value.bi, "use_expert_bias")
        is_given(f"{name}.bo", value.bo, "use_expert_bias")
        return value

    has_shared = is_given("shared", params.shared, "shared_expert_size")
    return MoEParams(
        router=array("router", "H E"),
        experts=expert("experts", "E", config.expert_size),
        router_bias=array("router_bias", "E", "use_router_bias"),
        selection_bias=array("selection_bias", "E", "use_selection_bias"),
        shared=expert("shared", "", config.shared_expert_size) if has_shared else None,
        shared_gate=array("shared_gate", "H", "use_shared_gate"),
        expert_scale=array("expert_scale", "E", "use_expert_scale"),
    )
