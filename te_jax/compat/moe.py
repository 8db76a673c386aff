"""TransformerEngine's expert-parallel MoE block, on `te_jax.moe`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

import te_jax as te
from te_jax._src.core import checks, remat
from te_jax._src.core.arrays import count_ids
from te_jax._src.core.call import Call, warn_once
from te_jax._src.core.checks import check_integer
from te_jax.compat import _alignment, _missing
from te_jax.compat._ranks import Ranks
from te_jax.compat._tokens import left_to_compiler
from te_jax.compat.cpp_extensions.ep import bootstrapped
from te_jax.compat.dense import PRODUCT_NAME
from te_jax.compat.quantize import noop_quantizer_set, refuse_quantizers
from te_jax.compat.router import ScoreFunction, ranks_groups_by_logits, router_config
from te_jax.compat.sharding import MeshResource, global_mesh_resource

__all__ = ["get_moe_recv_capacity_per_rank", "moe", "record_ep_bootstrap_signature_for_moe"]

__getattr__ = _missing.getattr_of(__name__)

_NATIVE_BLOCK = 32  # cuDNN's weights alternate this many gate and up columns.
_FUSED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}


def _alignment_for(use_cudnn_fusion: bool) -> int:
    return 256 if checks.as_bool("use_cudnn_fusion", use_cudnn_fusion) else 128


def get_moe_recv_capacity_per_rank(
    *,
    num_experts: int,
    num_experts_per_tok: int,
    max_tokens_per_rank: int,
    ep_size: int,
    recv_capacity_factor: float | None = None,
    alignment: int | None = None,
    use_cudnn_fusion: bool = True,
) -> int:
    """A rank's aligned rows in the worst case, or a factor times those of even routing."""
    check_integer("num_experts", num_experts, 1, checks.MAX_GROUPS)
    check_integer("num_experts_per_tok", num_experts_per_tok, 1, checks.MAX_TOP_K)
    check_integer("max_tokens_per_rank", max_tokens_per_rank, 1)
    check_integer("ep_size", ep_size, 1)
    alignment = _alignment_for(use_cudnn_fusion) if alignment is None else alignment
    check_integer("alignment", alignment, 1)
    if num_experts % ep_size:
        raise ValueError(f"{num_experts} experts do not divide among {ep_size} ranks.")
    experts = num_experts // ep_size
    worst_case = _alignment.worst_case_rows(
        ep_size * max_tokens_per_rank, num_experts_per_tok, experts, alignment
    )
    if recv_capacity_factor is None:
        return worst_case
    if not 1 <= recv_capacity_factor < math.inf:
        raise ValueError(
            f"recv_capacity_factor must be finite and at least 1; got {recv_capacity_factor}."
        )
    even = _alignment.round_up(max_tokens_per_rank * num_experts_per_tok, experts * alignment)
    return min(_alignment.round_up(math.ceil(even * recv_capacity_factor), alignment), worst_case)


def record_ep_bootstrap_signature_for_moe(
    num_experts: int,
    max_tokens_per_rank: int,
    recv_capacity_per_rank: int,
    hidden_dim: int,
    ep_size: int,
) -> None:
    """Does nothing: `moe` sizes its buffers from its own arguments."""


@functools.cache  # The same activation must give the same function, for jit's cache.
def _gated(activation_type: str | Callable[[jax.Array], jax.Array]) -> Any:
    if activation_type in _FUSED_ACTIVATIONS:
        return _FUSED_ACTIVATIONS[activation_type]
    name = "identity" if activation_type == "linear" else activation_type
    function = getattr(jax.nn, name, None) if isinstance(name, str) else name
    if not callable(function):
        raise ValueError(
            f"activation_type must name a function of jax.nn; got {activation_type!r}."
        )

    def activation(preactivation: jax.Array) -> jax.Array:
        gate, up = jnp.split(preactivation, 2, axis=-1)
        return function(gate) * up

    return activation


def _gate_then_up(wi: jax.Array, hidden: int, width: int, is_native: bool | None) -> jax.Array:
    """wi as [E,H,2F]. cuDNN's native layout is [E,2F,H]."""
    wi = checks.as_float("wi", wi)
    could_be_native = wi.shape[1:] == (2 * width, hidden) and width % _NATIVE_BLOCK == 0
    if is_native is None and could_be_native and hidden == 2 * width:
        raise ValueError(
            f"wi is square, {list(wi.shape)}, so give cudnn_native_weight_layout: False for "
            "[E, H, 2F] with the gate half first, or True for cuDNN's [E, 2F, H]."
        )
    if not (could_be_native if is_native is None else is_native):
        return wi
    if not could_be_native:
        raise ValueError(
            f"In cuDNN's native layout, wi must have shape [E, {2 * width}, {hidden}], and "
            f"{_NATIVE_BLOCK} must divide F={width}; got {list(wi.shape)}."
        )
    warn_once(Call.here("moe"), "copies wi in every call", "store it as [E, H, 2F] to avoid that")

    def reorder(wi: jax.Array) -> jax.Array:
        blocks = wi.reshape(len(wi), -1, 2, _NATIVE_BLOCK, hidden)
        return blocks.transpose(0, 4, 2, 1, 3).reshape(len(wi), hidden, 2 * width)

    experts, _, rows = (*jax.typeof(wi).sharding.spec, None, None, None)[:3]
    return left_to_compiler(reorder, wi, specs=jax.P(experts, rows))


def _ranks(resource: MeshResource) -> Ranks:
    if not isinstance(resource.ep_resource, str):
        raise ValueError(
            f"The MeshResource's ep_resource must name one mesh axis; got {resource.ep_resource!r}."
        )
    named = filter(None, (resource.dp_resource, resource.fsdp_resource))
    return Ranks.along(tuple(dict.fromkeys(named)), resource.ep_resource)


def _parallel(ranks: Ranks, fsdp_axis: str | None, hidden: int) -> te.ExpertParallel:
    fsdp_axes = (fsdp_axis,) if fsdp_axis and hidden % ranks.mesh.shape[fsdp_axis] == 0 else ()
    return te.ExpertParallel(axis=ranks.ep_axis, data_axes=ranks.data_axes, fsdp_axes=fsdp_axes)


def _with_capacity(
    parallel: te.ExpertParallel, capacity: int, slots_per_rank: int, alignment: int
) -> te.ExpertParallel:
    checks.check_limit("rows in recv_capacity_per_rank", capacity, checks.MAX_ROWS)
    if capacity <= 0 or capacity % alignment:
        raise ValueError(
            f"recv_capacity_per_rank must be a positive multiple of {alignment}; got {capacity}."
        )
    may_drop = bootstrapped.value is not None and bootstrapped.value.drop_on_overflow
    return dataclasses.replace(
        parallel,
        # Half a row under, so that rounding up gives the capacity whatever the division's error.
        capacity_factor=(capacity - 0.5) / slots_per_rank,
        overflow="drop" if may_drop else "rounds",
    )


def _rows_received(ids: jax.Array, num_experts: int, ranks: Ranks, alignment: int) -> jax.Array:
    """The aligned rows [ranks,1] that TransformerEngine's ranks would need.

    `te_jax.moe` counts over all data-parallel groups at once, so this counts again.
    """

    def on_rank(ids: jax.Array) -> jax.Array:
        own = jax.lax.psum_scatter(count_ids(ids, num_experts), ranks.ep_axis, tiled=True)
        return _alignment.round_up(own, alignment).sum(dtype=jnp.int32).reshape(1, 1)

    return ranks.map(on_rank, ids)


def _rounded(gate: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds the router to the tokens' dtype, as TransformerEngine does, but not its gradient."""
    return gate + jax.lax.stop_gradient(gate.astype(dtype).astype(gate.dtype) - gate)


@functools.partial(jax.jit, static_argnames=("config", "parallel", "ranks", "alignment"))
def _run(
    x: jax.Array,
    params: te.MoEParams,
    config: te.MoEConfig,
    parallel: te.ExpertParallel,
    ranks: Ranks,
    alignment: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = ranks.place(x)
    params = dataclasses.replace(params, router=_rounded(params.router, x.dtype))
    with ranks.as_current():
        y, stats = te.moe(x, params, config, parallel=parallel, return_routing=True)
    assert stats.routing
    received = _rows_received(stats.routing.expert_ids, config.num_experts, ranks, alignment)
    return y, stats.balance_loss, received


def moe(
    x: jax.Array,
    gate_kernel: jax.Array,
    wi: jax.Array,
    wo: jax.Array,
    wi_0_bias: jax.Array | None = None,
    wi_1_bias: jax.Array | None = None,
    wo_bias: jax.Array | None = None,
    expert_bias: jax.Array | None = None,
    *,
    num_experts: int,
    num_experts_per_tok: int,
    activation_type: str = "silu",
    score_function: str | ScoreFunction = "softmax",
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    aux_loss_coeff: float = 0.0,
    apply_topk_weights_early: bool = False,
    quantizer_sets: tuple[Any, Any] = (noop_quantizer_set, noop_quantizer_set),
    mesh_resource: MeshResource | None = None,
    quant_before_fsdp_ag: bool = False,
    input_axes: tuple[str | None, ...] = (),
    gate_kernel_axes: tuple[str | None, ...] = (),
    wi_kernel_axes: tuple[str | None, ...] = ("exp", "embed", "mlp"),
    wo_kernel_axes: tuple[str | None, ...] = ("exp", "mlp", "embed"),
    dtype: DTypeLike = jnp.float32,
    recv_capacity_per_rank: int | None = None,
    wi_0_checkpoint_name: str | None = None,
    wi_1_checkpoint_name: str | None = None,
    wo_checkpoint_name: str | None = None,
    dispatch_checkpoint_name: str | None = None,
    use_cudnn_fusion: bool = True,
    cudnn_native_weight_layout: bool | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """Runs x [B,S,H] through a router [H,E] and gated experts wi [E,H,2F] and wo [E,F,H].

    Rows past `recv_capacity_per_rank` are dropped if `ep_bootstrap` was given
    `drop_on_overflow=True`, and otherwise computed in further rounds. The logical axis names,
    which are only sharding hints, are ignored. `use_cudnn_fusion` sets only the alignment by which
    rows are counted: 256, or else 128.

    Gate and up are saved together, under either's checkpoint name. `wo_checkpoint_name` names the
    block's output, which is smaller than the experts' and spares as much.

    Returns:
      output [B,S,H].
      aux_loss, a scalar of `dtype`, or None if `aux_loss_coeff` is 0.
      total_recv_tokens [ranks,1], counting each expert's rows padded to the alignment.
    """
    del input_axes, gate_kernel_axes, wi_kernel_axes, wo_kernel_axes
    for quantizer_set in quantizer_sets:
        refuse_quantizers("Each of quantizer_sets", quantizer_set)
    if quant_before_fsdp_ag:
        raise NotImplementedError(
            f"quant_before_fsdp_ag is not supported. {_missing.QUANTIZER_ADVICE}"
        )
    router = router_config(
        num_experts_per_tok,
        use_pre_softmax,
        num_groups,
        group_topk,
        scaling_factor,
        score_function,
        expert_bias,
    )
    if ranks_groups_by_logits(router):
        raise NotImplementedError(
            "Expert groups with softmax after top-k are not supported in moe. Set use_pre_softmax, "
            "use sigmoid scores, or call fused_topk_with_score_function and ep_dispatch."
        )
    bi = None
    if wi_0_bias is not None or wi_1_bias is not None or wo_bias is not None:
        if wi_0_bias is None or wi_1_bias is None or wo_bias is None:
            raise ValueError("Give all of wi_0_bias, wi_1_bias and wo_bias, or none.")
        if apply_topk_weights_early:
            raise NotImplementedError(
                "apply_topk_weights_early would leave wo_bias unweighted, which is not supported. "
                "Turn it off: te_jax fuses the weights either way."
            )
        halves = checks.as_float("wi_0_bias", wi_0_bias), checks.as_float("wi_1_bias", wi_1_bias)
        bi = left_to_compiler(jnp.hstack, halves)

    x, wo = checks.as_float("x", x), checks.as_float("wo", wo)
    *_, hidden = checks.check_shape("x", x, "B S H")
    _, width, _ = checks.check_shape("wo", wo, "E F H", E=num_experts, H=hidden)
    config = te.MoEConfig(
        num_experts=num_experts,
        hidden_size=hidden,
        expert_size=width,
        router=router,
        activation=_gated(activation_type),
        use_expert_bias=bi is not None,
        use_selection_bias=expert_bias is not None,
    )
    params = te.MoEParams(
        router=checks.as_float("gate_kernel", gate_kernel),
        experts=te.ExpertParams(
            _gate_then_up(wi, hidden, width, cudnn_native_weight_layout), wo, bi, wo_bias
        ),
        selection_bias=None if expert_bias is None else jnp.asarray(expert_bias, jnp.float32),
    )
    resource = global_mesh_resource() if mesh_resource is None else mesh_resource
    ranks, alignment = _ranks(resource), _alignment_for(use_cudnn_fusion)
    slots = ranks.tokens_per_rank("x", x) * num_experts_per_tok
    parallel = _parallel(ranks, resource.fsdp_resource, hidden)
    if recv_capacity_per_rank is not None:
        parallel = _with_capacity(parallel, recv_capacity_per_rank, slots, alignment)
    names = [
        (remat.PREACTIVATION_NAME, wi_0_checkpoint_name),
        (remat.PREACTIVATION_NAME, wi_1_checkpoint_name),
        (remat.RECEIVED_NAME, dispatch_checkpoint_name),
    ]
    with remat.aliases(tuple((ours, theirs) for ours, theirs in names if theirs)):
        y, balance_loss, total_recv_tokens = _run(x, params, config, parallel, ranks, alignment)
    for name in filter(None, [PRODUCT_NAME, wo_checkpoint_name]):
        y = checkpoint_name(y, name)
    aux_loss = (float(aux_loss_coeff / num_experts_per_tok) * balance_loss).astype(dtype)
    return y, aux_loss if aux_loss_coeff > 0 else None, total_recv_tokens
