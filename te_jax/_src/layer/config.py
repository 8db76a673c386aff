"""A layer's configuration."""

import dataclasses
import math
from typing import Any

from te_jax._src.core import checks
from te_jax._src.core.checks import check_integer
from te_jax._src.experts.activations import Activation, is_cacheable, resolve
from te_jax._src.formats.recipes import check_quantization
from te_jax._src.router.config import RouterConfig, check_router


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
      separate_gate: Whether `wi` and `bi` are `(gate, up)` pairs, in the shared expert too.
      balance_per_sequence: Whether the balance loss is the mean of those of the sequences in
        x [..., S, H], as in DeepSeek-V3, and not one over all the tokens.
      shared_activation: The shared expert's, if it is not `activation`. It may hold no arrays.
      shared_expert_scale: Multiplies the shared expert's output.
      use_expert_scale: Whether each expert has a trained factor for its routing weight.
      needs_expert_ids: Whether `moe` must be given `expert_ids`, as in hash routing.
      needs_router_input: Whether `moe` must be given `router_input`.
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
    separate_gate: bool = False
    balance_per_sequence: bool = False
    shared_activation: Activation | None = None
    shared_expert_scale: float = 1.0
    use_expert_scale: bool = False
    needs_expert_ids: bool = False
    needs_router_input: bool = False

    def __post_init__(self) -> None:
        check_integer("num_experts", self.num_experts, 1, checks.MAX_GROUPS)
        check_integer("hidden_size", self.hidden_size, 1)
        check_integer("expert_size", self.expert_size, 1)
        check_integer("shared_expert_size", self.shared_expert_size, 0)
        check_router(self.router, self.num_experts)
        activation, _ = resolve(self.activation, self.expert_size)
        check_quantization(self.quantization)
        for field in dataclasses.fields(self):
            if field.type is bool:  # Plain Python values keep the configuration hashable.
                value = checks.as_bool(field.name, getattr(self, field.name))
                object.__setattr__(self, field.name, value)
        if self.separate_gate and not activation.is_gated:
            raise ValueError(f"separate_gate needs a gated activation; got {self.activation!r}.")
        if self.use_shared_gate and not self.shared_expert_size:
            raise ValueError("use_shared_gate needs a shared expert, but shared_expert_size is 0.")
        scale = checks.as_number("shared_expert_scale", self.shared_expert_scale)
        if not math.isfinite(scale):
            raise ValueError(f"shared_expert_scale must be finite; got {scale}.")
        object.__setattr__(self, "shared_expert_scale", scale)
        if self.shared_activation is not None:
            self._check_shared_activation(activation.is_gated)

    def _check_shared_activation(self, is_gated: bool) -> None:
        if not self.shared_expert_size:
            raise ValueError("shared_activation is given, but shared_expert_size is 0.")
        assert self.shared_activation is not None
        shared, arrays = resolve(self.shared_activation, self.shared_expert_size)
        if arrays or not is_cacheable(shared):
            raise ValueError("shared_activation must be hashable, and hold no arrays.")
        if shared.is_gated != is_gated:
            raise ValueError("shared_activation and activation must both be gated, or neither.")


def check_config(config: Any) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a MoEConfig; got {type(config).__name__}.")
