"""Where each of a layer's parameters lies among a checkpoint's tensors. Both directions use it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import te_jax as te
from te_jax._src.experts.activations import resolve
from te_jax.hf import _families, _quantization
from te_jax.hf._block import Block
from te_jax.hf._checkpoint import Checkpoint, Tensor
from te_jax.hf._formats import Weights
from te_jax.hf._weights import find_floats, find_weights, is_present

_ROUTERS = ("gate", "router", "router.layer", "router.gate", "router.proj", "gate.wg")
_SELECTION_BIASES = (
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "experts.e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "expert_bias",
    "gate.expert_bias",
    "gate.bias",
    "router_bias",
)
_SHARED_EXPERTS = ("shared_experts", "shared_expert", "shared_mlp", "share_expert")
# An expert's weights: gate, up and down, or one before the activation and one after it.
_OF_ONE = (
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    ("w1.weight", "w3.weight", "w2.weight"),
    ("linear_gate.weight", "up_proj.weight", "down_proj.weight"),
    ("gate_up_proj.weight", "down_proj.weight"),
    ("input_linear.weight", "output_linear.weight"),
)
_DBRX = ("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2")
_ALTERNATING = "experts.w13_weight"  # Its gate and up rows do, in any family.
_OF_ALL = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.fc1.weight", "experts.fc2.weight"),
    (_ALTERNATING, "experts.w2_weight"),
    _DBRX,
    *_OF_ONE,
)
_UNGATED_OF_ONE = (("up_proj.weight", "down_proj.weight"),)
_UNGATED_OF_ALL = (("experts.up_proj", "experts.down_proj"),)


class Part(NamedTuple):
    """Some outputs of one stored matrix."""

    weights: Weights
    expert: int
    rows: range


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One array of a `MoEParams`: matrices [inputs, outputs], or vectors [outputs].

    Attributes:
      matrices: Each expert's parts, whose outputs follow one another.
      is_routed: Whether it has a leading dimension of experts.
      is_vector: Whether it lacks the dimension of inputs.
      input_scales: [inputs], by which the stored matrix is multiplied.
    """

    matrices: Sequence[Sequence[Part]]
    is_routed: bool = False
    is_vector: bool = False
    input_scales: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        parts = self.matrices[0]
        experts, inputs = [len(self.matrices)], [parts[0].weights.shape[1]]
        outputs = sum(len(part.rows) for part in parts)
        return (*experts * self.is_routed, *inputs * (not self.is_vector), outputs)

    @property
    def weights(self) -> list[Weights]:
        return [part.weights for parts in self.matrices for part in parts]


class Layout:
    """Finds and checks every tensor of one layer.

    Attributes:
      config: The layer's, without any `quantization`.
      is_gated: Whether its activation has a gate.
      params: A `MoEParams` with a `Parameter` for each array.
      expert_ids: In a layer that routes by hashing, the tensor of each token's experts.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config_json: Mapping[str, Any],
        layer: int,
        separate_gate: bool,
    ) -> None:
        self._family = _families.find_family(config_json)
        self._by_blocks = _quantization.has_block_scales(config_json)
        config = _families.configure(self._family, config_json, layer)
        self._block = Block(checkpoint, layer, self._family.modules)
        self.config = config = dataclasses.replace(config, separate_gate=separate_gate)
        self.is_gated = resolve(config.activation, config.expert_size)[0].is_gated
        experts, hidden = config.num_experts, config.hidden_size
        found: dict[str, Any] = {"router": self._router(), "experts": self._routed_experts()}
        if config.use_router_bias:
            found["router_bias"] = self._vector(experts, "router.bias")
        if config.use_selection_bias:
            found["selection_bias"] = self._vector(experts, *_SELECTION_BIASES)
        if config.use_expert_scale:
            found["expert_scale"] = self._vector(experts, "router.per_expert_scale")
        if config.shared_expert_size:
            module = next(filter(self._block.__contains__, _SHARED_EXPERTS), _SHARED_EXPERTS[0])
            found["shared"] = self._experts([self._expert(module, config.shared_expert_size)])
        if config.use_shared_gate:
            found["shared_gate"] = self._vector(hidden, "shared_expert_gate.weight")
        self.params = te.MoEParams(**found)
        self.expert_ids = self._expert_ids() if config.needs_expert_ids else None
        self._block.check_all_used()

    def _router(self) -> Parameter:
        experts, hidden = self.config.num_experts, self.config.hidden_size
        name = self._block.first_of(*(f"{module}.weight" for module in _ROUTERS))
        weights = find_floats(self._block, name, (1, experts, hidden), (experts, hidden))
        router = Parameter([[Part(weights, 0, range(experts))]])
        if not self.config.needs_router_input:
            return router
        (gains,) = self._vector(hidden, "router.scale").weights  # Gemma's
        scales = gains.read(0, range(hidden), range(1))[:, 0].astype(np.float32)
        return dataclasses.replace(router, input_scales=scales * np.float32(hidden**-0.5))

    def _expert_ids(self) -> Tensor:
        tokens = self._block.peek("gate.tid2eid").shape[:1]
        return self._block.take("gate.tid2eid", ("I64", "I32"), (*tokens, self.config.router.top_k))

    def _vector(self, size: int, *names: str) -> Parameter:
        name = self._block.first_of(*names)
        weights = find_floats(self._block, name, (1, size, 1), (size,), (1, size))
        return Parameter([[Part(weights, 0, range(size))]], is_vector=True)

    def _routed_experts(self) -> te.ExpertParams:
        config, block = self.config, self._block
        experts, width, hidden = config.num_experts, config.expert_size, config.hidden_size
        if "experts.0" in block or "experts.1" in block:
            each = [self._expert(f"experts.{expert}", width) for expert in range(experts)]
            return self._experts(each, is_routed=True)
        names = self._likeliest(_OF_ALL if self.is_gated else _UNGATED_OF_ALL)
        shapes = [(experts, *shape) for shape in self._shapes(names, width)]
        if names == _DBRX:  # The experts are rows of one matrix, and the last has its inputs first.
            stored = (experts * width, hidden)
            *first, last = (
                find_floats(block, name, (experts, shape[1], shape[2]), stored)
                for name, shape in zip(names, shapes, strict=True)
            )
            turned = dataclasses.replace(last, values=last.values._replace(input_first=True))
            weights = [*first, turned]
        else:
            weights = self._all_weights(names, shapes, self._is_input_first(names, shapes))
        params = self._experts([self._parts(weights, e) for e in range(experts)], is_routed=True)
        if not config.use_expert_bias:
            return params
        vectors = [
            find_floats(block, f"{name}_bias", (experts, shape[1], 1), shape[:2])
            for name, shape in zip(names, shapes, strict=True)
        ]
        each = [self._parts(vectors, expert) for expert in range(experts)]
        biases = self._experts(each, is_routed=True, is_vector=True)
        return dataclasses.replace(params, bi=biases.wi, bo=biases.wo)

    def _is_input_first(self, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> bool:
        if self._family.input_first is not None:
            return self._family.input_first
        # One of the two may be square, but not both.
        return all(
            name in self._block and self._block.peek(name).shape == (experts, inputs, outputs)
            for name, (experts, outputs, inputs) in zip(names, shapes, strict=True)
        )

    def _expert(self, module: str, width: int) -> list[Part]:
        choices = _OF_ONE if self.is_gated else _UNGATED_OF_ONE
        names = self._likeliest([[f"{module}.{name}" for name in names] for names in choices])
        return self._parts(self._all_weights(names, self._shapes(names, width)), 0)

    def _likeliest(self, choices: Sequence[Sequence[str]]) -> Sequence[str]:
        """The names of which most are there. An error then names any that is not."""
        return max(choices, key=lambda names: sum(is_present(self._block, name) for name in names))

    def _shapes(self, names: Sequence[str], width: int) -> list[tuple[int, int]]:
        hidden, (*before, _) = self.config.hidden_size, names
        outputs = 2 * width if self.is_gated and len(before) == 1 else width
        return [(outputs, hidden)] * len(before) + [(hidden, width)]

    def _all_weights(
        self, names: Sequence[str], shapes: Sequence[tuple[int, ...]], input_first: bool = False
    ) -> list[Weights]:
        options = {"by_blocks": self._by_blocks, "input_first": input_first}
        pairs = zip(names, shapes, strict=True)
        return [find_weights(self._block, name, shape, **options) for name, shape in pairs]

    def _parts(self, weights: Sequence[Weights], expert: int) -> list[Part]:
        """Gate, up and down, or without a gate the last two."""
        parts = [Part(each, expert, range(each.shape[0])) for each in weights]
        if len(parts) == 3 or not self.is_gated:
            return parts
        both, down = parts
        half = len(both.rows) // 2
        halves = both.rows[:half], both.rows[half:]
        if self._family.interleaved or both.weights.name.endswith(_ALTERNATING):
            halves = both.rows[0::2], both.rows[1::2]
        return [*(both._replace(rows=rows) for rows in halves), down]

    def _experts(
        self, each: Sequence[list[Part]], is_routed: bool = False, is_vector: bool = False
    ) -> te.ExpertParams:
        def parameter(which: slice) -> Parameter:
            return Parameter([parts[which] for parts in each], is_routed, is_vector)

        pair = parameter(np.s_[:1]), parameter(np.s_[1:2])
        wi = pair if self.config.separate_gate else parameter(np.s_[:-1])
        return te.ExpertParams(wi, parameter(np.s_[-1:]))
