"""A layer's configuration and parameters."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_jax._src.base import checks
from te_jax._src.base.activations import Activation, input_width
from te_jax._src.base.quantized import check_quantization
from te_jax._src.base.router import RouterConfig, check_integer, check_router
from te_jax._src.ops.experts import ExpertParams, as_expert_params


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The shape and behaviour of a layer.

    Attributes:
      num_experts: E.
      hidden_size: H, the width of a token.
      expert_size: F, the width inside an expert.
      router: How tokens choose experts.
      activation: As in `experts`.
      weight_input: Whether routing weights scale an expert's input and not its output.
      quantization: As in `experts`. The shared expert is in FP8 only if its weights are quantised.
      use_expert_bias: Whether both products of every expert, the shared one too, add a bias.
      use_router_bias: Whether the logits have a trained bias.
      use_selection_bias: Whether a bias with no gradient steers the choice of experts.
      shared_expert_size: The width of an expert that every token uses; 0 for none.
      use_shared_gate: Whether the sigmoid of a linear gate scales the shared expert's output.
    """

    num_experts: int
    hidden_size: int
    expert_size: int
    router: RouterConfig
    activation: Activation = "swiglu"
    weight_input: bool = False
    quantization: str | None = None
    use_expert_bias: bool = False
    use_router_bias: bool = False
    use_selection_bias: bool = False
    shared_expert_size: int = 0
    use_shared_gate: bool = False

    def __post_init__(self) -> None:
        check_integer("num_experts", self.num_experts, 1, checks.MAX_GROUPS)
        check_integer("hidden_size", self.hidden_size, 1)
        check_integer("expert_size", self.expert_size, 1)
        check_integer("shared_expert_size", self.shared_expert_size, 0)
        check_router(self.router, self.num_experts)
        input_width(self.activation, self.expert_size)
        check_quantization(self.quantization)
        if self.use_shared_gate and not self.shared_expert_size:
            raise ValueError("use_shared_gate needs a shared expert, but shared_expert_size is 0.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoEParams:
    """A layer's parameters. Those that its configuration does not ask for are None.

    Attributes:
      router: [H, E].
      experts: The routed experts.
      router_bias: [E].
      selection_bias: [E]. It has no gradient, and optimisers must skip it: see
        `update_selection_bias`.
      shared: The shared expert, without the E axis.
      shared_gate: [H].
    """

    router: jax.Array
    experts: ExpertParams
    router_bias: jax.Array | None = None
    selection_bias: jax.Array | None = None
    shared: ExpertParams | None = None
    shared_gate: jax.Array | None = None


def init_moe(key: jax.Array, config: MoEConfig, dtype: DTypeLike = jnp.float32) -> MoEParams:
    """New parameters: normal weights of variance 1 / fan-in, and zero biases.

    `selection_bias` is float32 whatever `dtype` is, since its steps are too small for less.
    """
    check_config(config)
    checks.check_float_dtype("dtype", dtype)
    keys = iter(jax.random.split(key, 6))
    hidden_size, num_experts = config.hidden_size, config.num_experts

    def weights(shape: tuple[int, ...], fan_in: int) -> jax.Array:
        return _normal(next(keys), shape, fan_in**-0.5, jnp.dtype(dtype))

    def expert(leading: tuple[int, ...], size: int) -> ExpertParams:
        width = input_width(config.activation, size)
        return ExpertParams(
            weights((*leading, hidden_size, width), hidden_size),
            weights((*leading, size, hidden_size), size),
            jnp.zeros((*leading, width), dtype) if config.use_expert_bias else None,
            jnp.zeros((*leading, hidden_size), dtype) if config.use_expert_bias else None,
        )

    return MoEParams(
        router=weights((hidden_size, num_experts), hidden_size),
        experts=expert((num_experts,), config.expert_size),
        router_bias=jnp.zeros(num_experts, dtype) if config.use_router_bias else None,
        selection_bias=jnp.zeros(num_experts, jnp.float32) if config.use_selection_bias else None,
        shared=expert((), config.shared_expert_size) if config.shared_expert_size else None,
        shared_gate=weights((hidden_size,), hidden_size) if config.use_shared_gate else None,
    )


# Fusing the cast keeps a float32 copy of 16-bit weights from ever existing.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(key: jax.Array, shape: tuple[int, ...], deviation: float, dtype: Any) -> jax.Array:
    return (deviation * jax.random.normal(key, shape, jnp.float32)).astype(dtype)


def check_config(config: Any) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a MoEConfig; got {type(config).__name__}.")


def as_moe_params(params: Any, config: MoEConfig) -> MoEParams:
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
        value = as_expert_params(
            f"params.{name}", value, config.activation, leading, **sizes, F=size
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
    )
