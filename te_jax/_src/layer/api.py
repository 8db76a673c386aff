"""`moe`, the whole layer, and `experts`, its part after the router."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.dtypes import wants_full_precision
from te_jax._src.experts.activations import Activation, BuiltIn, Own, resolve
from te_jax._src.experts.lora import LoRA, as_lora
from te_jax._src.experts.params import ExpertParams, as_expert_params, expert_size, named_matrices
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.recipes import recipe_for
from te_jax._src.layer.advice import advised, wider_than_x
from te_jax._src.layer.config import MoEConfig, check_config
from te_jax._src.layer.few_tokens import whole_layer
from te_jax._src.layer.parallel import ExpertParallel, check_parallel
from te_jax._src.layer.params import MoEParams, as_moe_params
from te_jax._src.layer.preparation import (
    PreparedWeights,
    Settings,
    check_prepared,
    prepare_checked,
    settings_of,
)
from te_jax._src.layer.routed import routed_experts
from te_jax._src.layer.sharding import Body, Inputs, LayerSpec, Outputs, on_each_device
from te_jax._src.layer.shared import shared_expert
from te_jax._src.layer.shares import in_shares, on_first
from te_jax._src.layer.stats import MoEStats, RoutingRecord
from te_jax._src.layer.totals import adding_to, as_totals
from te_jax._src.router.api import route_checked
from te_jax._src.router.config import RouterConfig
from te_jax._src.router.dense import logits_of
from te_jax._src.router.primitives import Operands
from te_jax._src.router.reference import without_masked


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MoESpec(LayerSpec):
    router: RouterConfig
    balance_per_sequence: bool
    return_routing: bool
    shared_expert_scale: float


def moe(
    x: ArrayLike,
    params: MoEParams,
    config: MoEConfig,
    *,
    mask: ArrayLike | None = None,
    parallel: ExpertParallel | None = None,
    expert_ids: ArrayLike | None = None,
    return_routing: bool = False,
    router_input: ArrayLike | None = None,
    lora: LoRA | None = None,
    prepared: PreparedWeights | None = None,
    totals: MoEParams | None = None,
) -> tuple[jax.Array, MoEStats]:
    """A Mixture-of-Experts layer.

    Args:
      x: [..., H].
      params: As `init_moe` makes them. The experts' are cast to `x`'s dtype.
      config: The layer's shape and behaviour.
      mask: Boolean of shape `x.shape[:-1]`, True for real tokens. The others give zero output and
        gradient, whatever they hold.
      parallel: Spreads the experts over the current mesh. Without it, every device of a mesh runs
        all experts on its share of the tokens.
      expert_ids: [..., k] integers that replace the router's choice, as in `route`. The router
        still weighs them, and gets its gradient.
      return_routing: Whether `stats.routing` has each token's ids, weights and logits.
      router_input: What the router reads in place of `x`, and of the same shape.
      lora: An update of the routed experts' matrices, which is applied without merging it.
      prepared: `prepare(params, config, x.dtype)`, which spares the call its cast or quantisation.
      totals: This layer's part of the references that `accumulate_gradients` gives. The backward
        pass adds the gradients of the routed experts' matrices there, and returns zeros for them.

    Returns:
      The output, of `x`'s shape and dtype, and the statistics.
    """
    call = Call.here("moe")
    check_config(config)
    check_parallel(parallel)
    x = checks.as_float("x", x)
    if x.shape[-1:] != (config.hidden_size,):
        raise ValueError(
            f"x must have shape [..., H] with H={config.hidden_size}; got {list(x.shape)}."
        )
    tokens, top_k = x.shape[:-1], config.router.top_k
    checks.check_limit("slots (tokens times top_k)", math.prod(tokens) * top_k, checks.MAX_ROWS)
    activation, held = resolve(config.activation, config.expert_size)
    params = as_moe_params(params, config, activation.is_gated)
    if expert_ids is not None:
        expert_ids = checks.as_expert_ids(expert_ids, tokens, config.num_experts, call, top_k)
    elif config.needs_expert_ids:
        raise ValueError("This layer's router does not choose the experts, so pass expert_ids.")
    if router_input is not None:
        router_input = checks.as_float("router_input", router_input)
        if router_input.shape != x.shape:
            raise ValueError(
                f"router_input must have x's shape {list(x.shape)}; got {list(router_input.shape)}."
            )
    elif config.needs_router_input:
        raise ValueError("This layer's router does not read x, so pass router_input.")
    shared = config.shared_activation
    spec = _MoESpec(
        experts=_experts_spec(
            call, x, params.experts, activation, config.weight_input, config.quantization, lora
        ),
        num_experts=config.num_experts,
        parallel=parallel,
        shared_activation=None if shared is None else resolve(shared, config.shared_expert_size)[0],
        shared_expert_scale=config.shared_expert_scale,
        router=config.router,
        balance_per_sequence=config.balance_per_sequence,
        return_routing=checks.as_bool("return_routing", return_routing),
    )
    per_token = checks.as_mask(mask, tokens), expert_ids, router_input
    others = dataclasses.replace(params, experts=None, shared=None)  # type: ignore[arg-type]
    lora = None if lora is None else as_lora(lora, params.experts)
    inputs = Inputs(x, per_token, params.experts, held, params.shared, others, lora)
    if not isinstance(totals, MoEParams | None):
        raise TypeError(f"totals must be a MoEParams; got {type(totals).__name__}.")
    refs = {} if totals is None else as_totals("totals.experts", totals.experts, params.experts)
    y, routing, stats, _ = _run(_moe, spec, inputs, prepared, settings_of(config), refs)
    return y, dataclasses.replace(stats, routing=routing)


def _run(
    body: Body, spec: LayerSpec, inputs: Inputs, prepared: Any, settings: Settings, totals: Any
) -> Outputs:
    """Runs `body` on the weights that are `prepared`, if any, and with their `totals`."""
    experts, is_fp8 = spec.experts, bool(spec.experts.recipe.weights)
    if prepared is not None:
        x = check_prepared(prepared, inputs.experts, inputs.x, experts, settings)
        inputs = inputs._replace(x=x)
    if is_fp8 and experts.is_composed:  # Each product quantises its own weights.
        prepared = None
    spec = advised(spec, inputs, is_prepared=prepared is not None)
    is_gathered = spec.parallel and spec.parallel.fsdp_axes
    if is_fp8 and is_gathered and not (prepared or experts.is_composed) and wider_than_x(inputs):
        # They would be cast for their gather, and so rounded twice.
        prepared = prepare_checked(inputs.experts, inputs.x.dtype, experts)
    if prepared is not None:
        inputs = inputs._replace(values=prepared.values, transposed=prepared.transposed)
    return adding_to(totals, body, spec, inputs) if totals else on_each_device(body, spec, inputs)


def _moe(spec: _MoESpec, inputs: Inputs) -> Outputs:
    (mask, given_ids, router_input), params = inputs.per_token, inputs.others
    call = spec.experts.call
    leading, placement = inputs.x.shape[:-1], spec.placement
    # The dense products' weight gradients would turn a masked NaN times zero into NaN.
    x = _as_rows(without_masked(inputs.x, mask))

    seen = x if router_input is None else _as_rows(without_masked(router_input, mask))
    served = whole_layer(spec, inputs, x, seen)

    with jax.named_scope("router"):
        logits = (
            served.logits
            if served
            else logits_of(seen, params.router, params.router_bias, leading, call)
        )
        operands = Operands(logits, params.selection_bias, mask, given_ids)
        routing = route_checked(
            operands,
            spec.router,
            call,
            placement.by_dimension,
            per_sequence=spec.balance_per_sequence,
            chosen=served.chosen if served else None,
        )
    ids, weights = routing.expert_ids, routing.weights
    if params.expert_scale is not None:
        weights *= _scales_of_slots(params.expert_scale, ids)

    def both_kinds(x: jax.Array, ids: jax.Array, weights: jax.Array, real: Any) -> Any:
        with jax.named_scope("experts"):
            y, rest = (
                (served.y, (jnp.int32(0), None))
                if served
                else routed_experts(spec, inputs, x, ids, weights)
            )
        if inputs.shared is not None:
            with jax.named_scope("shared_expert"):
                gate, scale = params.shared_gate, spec.shared_expert_scale
                holding = spec.shared.holding(inputs.activation)
                term = shared_expert(x, real, inputs.shared, gate, scale, holding)
                y += on_first(placement.replicas, term)
        return y, rest

    real = None if mask is None else mask.ravel()
    if real is None and placement.uneven:
        real = jnp.ones_like(x[:, 0], bool)
    y, (dropped, totals) = in_shares(
        placement, both_kinds, x, _as_rows(ids), _as_rows(weights), real
    )

    record = (
        RoutingRecord(ids, weights, without_masked(logits, mask)) if spec.return_routing else None
    )
    stats = MoEStats(routing.balance_loss, routing.z_loss, routing.counts, dropped)
    return Outputs(y.reshape(inputs.x.shape), record, stats, totals)


def _scales_of_slots(scales: jax.Array, ids: jax.Array) -> jax.Array:
    """`scales[ids]`, as a sum: a gather's gradient would add in an order that varies on a GPU."""
    shape = (*ids.shape, len(scales))
    is_own = ids[..., None] == jax.lax.broadcasted_iota(ids.dtype, shape, ids.ndim)
    return jnp.where(is_own, jnp.broadcast_to(scales.astype(jnp.float32), shape), 0).sum(-1)


def experts(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    experts: ExpertParams,
    *,
    activation: Activation = "swiglu",
    weight_input: bool = False,
    quantization: str | None = None,
    parallel: ExpertParallel | None = None,
    lora: LoRA | None = None,
    prepared: PreparedWeights | None = None,
    totals: ExpertParams | None = None,
) -> jax.Array:
    """Computes `y[t] = sum over j of weights[t, j] * expert(x[t])`, for expert `expert_ids[t, j]`.

    An expert is `activation(x @ wi + bi) @ wo + bo`. For the backward pass only the inputs, the
    sort and the pre-activations are kept.

    Args:
      x: [..., H].
      expert_ids: [..., k] integers. An id outside [0, E) marks an unused slot.
      weights: [..., k].
      experts: Their parameters, which are cast to `x`'s dtype.
      activation: "swiglu", "geglu", "clamped_swiglu" or a `SwiGLU` (gated); "gelu", "relu" or
        "squared_relu"; or a function of each row, [R, W] -> [R, F], which is not fused.
      weight_input: Whether the weights scale an expert's input, as in Llama 4, and not its output.
      quantization: "fp8" runs the forward products and the input gradients in block-scaled FP8.
        `QuantizedWeights` for `wi` or `wo` imply it.
      parallel: As in `moe`, but it may not drop slots.
      lora: As in `moe`.
      prepared: As in `moe`.
      totals: As in `moe`, but of `experts` alone.

    Returns:
      [..., H], of `x`'s dtype.
    """
    call = Call.here("experts")
    check_parallel(parallel)
    x = checks.as_float("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., H]; got [].")
    resolved, held = resolve(activation, expert_size("experts", experts, H=x.shape[-1]))
    params = as_expert_params("experts", experts, resolved.is_gated, H=x.shape[-1])
    num_experts = params.wo.shape[0]
    ids = checks.as_expert_ids(expert_ids, x.shape[:-1], num_experts, call)
    spec = LayerSpec(
        experts=_experts_spec(call, x, params, resolved, weight_input, quantization, lora),
        num_experts=num_experts,
        parallel=parallel,
    )
    if parallel and parallel.exchanges and parallel.overflow == "drop":
        raise ValueError(
            'experts refuses overflow="drop", since it could not report the slots that it dropped. '
            'Use overflow="rounds", or moe with expert_ids=.'
        )
    per_token = ids, checks.as_routing_weights(weights, ids)
    lora = None if lora is None else as_lora(lora, params)
    inputs = Inputs(x, per_token, params, held, lora=lora)
    refs = {} if totals is None else as_totals("totals", totals, params)
    settings = (("quantization", repr(quantization)),)
    return _run(_experts, spec, inputs, prepared, settings, refs).y


def _experts(spec: LayerSpec, inputs: Inputs) -> Outputs:
    rows = map(_as_rows, (inputs.x, *inputs.per_token))
    y, (_, totals) = in_shares(
        spec.placement, functools.partial(routed_experts, spec, inputs), *rows
    )
    return Outputs(y.reshape(inputs.x.shape), totals=totals)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _experts_spec(
    call: Call,
    x: jax.Array,
    params: ExpertParams,
    activation: BuiltIn | Own,
    weight_input: Any,
    quantization: Any,
    lora: Any,
) -> ExpertsSpec:
    return ExpertsSpec(
        activation=activation,
        call=call,
        weight_input=checks.as_bool("weight_input", weight_input),
        recipe=recipe_for(quantization, {"x": x, **named_matrices(params)}),
        full_precision=wants_full_precision(None),
        has_lora=lora is not None,
    )
