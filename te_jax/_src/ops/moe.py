"""The whole layer: router, routed experts and shared expert."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from te_jax._src.base import checks
from te_jax._src.base.activations import activate, widen
from te_jax._src.base.call import Call
from te_jax._src.base.quantized import QuantizedWeights, check_quantizable
from te_jax._src.ops import expert_parallel
from te_jax._src.ops.expert_parallel import ExpertParallel
from te_jax._src.ops.expert_passes import ExpertParams, ExpertsSpec, experts_spec
from te_jax._src.ops.experts import local_experts, uses_fp8
from te_jax._src.ops.experts_fp8 import differentiable_product
from te_jax._src.ops.moe_params import MoEConfig, MoEParams, as_moe_params, check_config, init_moe
from te_jax._src.ops.route import as_mask, route_checked
from te_jax._src.ops.router_product import router_logits
from te_jax._src.ops.token_shards import Axes, over_token_shards

__all__ = ["MoEConfig", "MoEParams", "MoEStats", "init_moe", "moe"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoEStats:
    """What a layer reports beside its output, over all real tokens.

    Attributes:
      balance_loss: As in `Routing`, unscaled.
      z_loss: As in `Routing`, unscaled.
      counts: [E] int32, the slots routed to each expert.
      dropped: The int32 count of slots left out; 0 unless `ExpertParallel` has `overflow="drop"`.
    """

    balance_loss: jax.Array
    z_loss: jax.Array
    counts: jax.Array
    dropped: jax.Array


def moe(
    x: ArrayLike,
    params: MoEParams,
    config: MoEConfig,
    *,
    mask: ArrayLike | None = None,
    parallel: ExpertParallel | None = None,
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

    Returns:
      The output, of `x`'s shape and dtype, and the statistics.
    """
    call = Call.here("moe")
    check_config(config)
    x = checks.as_float("x", x)
    if x.shape[-1:] != (config.hidden_size,):
        raise ValueError(
            f"x must have shape [..., H] with H={config.hidden_size}; got {list(x.shape)}."
        )
    slots = math.prod(x.shape[:-1]) * config.router.top_k
    checks.check_limit("slots (tokens times top_k)", slots, checks.MAX_ROWS)
    params = as_moe_params(params, config)
    mask = as_mask(mask, x.shape[:-1])
    fp8 = uses_fp8(x, params.experts, config.quantization)
    spec = experts_spec(config.activation, config.weight_input, call, fp8=fp8)
    layer = functools.partial(_layer, config, spec, parallel)
    if parallel is None:
        return over_token_shards(layer, x, mask, params)
    if not isinstance(parallel, ExpertParallel):
        raise TypeError(f"parallel must be an ExpertParallel; got {type(parallel).__name__}.")
    return expert_parallel.shard_layer(
        lambda x, params, mask: layer(x, mask, params, parallel.token_axes),
        x,
        params,
        mask,
        parallel,
    )


def _layer(
    config: MoEConfig,
    spec: ExpertsSpec,
    parallel: ExpertParallel | None,
    x: jax.Array,
    mask: jax.Array | None,
    params: MoEParams,
    token_axes: Axes,
) -> tuple[jax.Array, MoEStats]:
    """The layer on one device's tokens. The others' are along the mesh axes `token_axes`."""
    tokens = x.reshape(-1, config.hidden_size)
    if mask is not None:
        mask = mask.ravel()
        # The dense products' weight gradients would turn a masked NaN times zero into NaN.
        tokens = jnp.where(mask[:, None], tokens, 0)

    with jax.named_scope("router"):
        logits = router_logits(tokens, params.router)
        if params.router_bias is not None:
            logits += params.router_bias.astype(jnp.float32)
        routing = route_checked(
            logits, config.router, params.selection_bias, mask, spec.call, token_axes
        )

    with jax.named_scope("experts"):
        inputs = tokens, routing.expert_ids, routing.weights, params.experts
        if parallel is None:
            y, dropped = local_experts(*inputs, spec), jnp.zeros((), jnp.int32)
        else:
            y, dropped = expert_parallel.parallel_experts(
                *inputs, parallel, num_experts=config.num_experts, spec=spec
            )

    if params.shared is not None:
        with jax.named_scope("shared_expert"):
            shared = _shared_expert(tokens, params.shared, params.shared_gate, spec)
            y += shared if mask is None else jnp.where(mask[:, None], shared, 0)

    stats = MoEStats(routing.balance_loss, routing.z_loss, routing.counts, dropped)
    return y.reshape(x.shape), stats


def _shared_expert(
    x: jax.Array, params: ExpertParams, gate: jax.Array | None, spec: ExpertsSpec
) -> jax.Array:
    def dense(x: jax.Array, weights: Any, bias: jax.Array | None) -> jax.Array:
        if isinstance(weights, QuantizedWeights):
            check_quantizable("x", x.dtype)
            one_group = jax.tree.map(lambda leaf: leaf[None], weights)
            sizes = jnp.full(1, x.shape[0], jnp.int32)
            y = differentiable_product(x, one_group, sizes, None, spec.call)
        else:
            y = jnp.dot(x, weights.astype(x.dtype))
        return y if bias is None else y + bias.astype(x.dtype)

    # Recomputing the activation saves the 16-bit pre-activations in place of float32 terms.
    hidden = jax.checkpoint(functools.partial(activate, spec.activation), prevent_cse=False)(
        dense(x, params.wi, params.bi)
    )
    y = dense(hidden, params.wo, params.bo)
    if gate is None:
        return y
    return y * jax.nn.sigmoid(widen(dense(x, gate[:, None], None))).astype(x.dtype)
