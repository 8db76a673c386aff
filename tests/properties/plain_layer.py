"""The layer as a textbook would write it: every expert on every token, in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import te_jax as te
from tests.layer import oracle


def _swiglu(alpha, limit, up_bias):
    def function(gate, up):
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + up_bias)

    return function


_GATED = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: jax.nn.gelu(gate) * up,
    "clamped_swiglu": _swiglu(1.702, 7, 1),
    te.SwiGLU(alpha=0.7, limit=10, up_bias=-2): _swiglu(0.7, 10, -2),
}
_UNGATED = {"gelu": jax.nn.gelu, "squared_relu": lambda x: jax.nn.relu(x) ** 2}
GATED, UNGATED = list(_GATED), list(_UNGATED)
SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


def _expert(x, params, activation):
    """x [..., T, H] through experts with the same leading axes."""
    wi, bi = (jnp.concatenate(a, -1) if isinstance(a, tuple) else a for a in (params.wi, params.bi))
    pre = x @ wi + (0 if bi is None else bi[..., None, :])
    if callable(activation):
        hidden = activation(pre.reshape(-1, pre.shape[-1])).reshape(*pre.shape[:-1], -1)
    elif activation in _GATED:
        hidden = _GATED[activation](*jnp.split(pre, 2, -1))
    else:
        hidden = _UNGATED[activation](pre)
    return hidden @ params.wo + (0 if params.bo is None else params.bo[..., None, :])


def merged(params, lora):
    if lora is None:
        return params
    scale, experts = lora.alpha / lora.wi_a.shape[-1], params.experts
    wi = jax.tree.map(lambda w, b: w + scale * lora.wi_a @ b, experts.wi, lora.wi_b)
    wo = experts.wo + scale * lora.wo_a @ lora.wo_b
    return dataclasses.replace(params, experts=dataclasses.replace(experts, wi=wi, wo=wo))


def logits_of(x, params):
    return x @ params.router + (0 if params.router_bias is None else params.router_bias)


def choose(x, params, config):
    """The ids [T, k] for x [T, H]."""
    return oracle.route(logits_of(x, params), config.router, params.selection_bias).expert_ids


def moe(x, seen, params, config, chosen, kept, sequences):
    """y and the statistics for real tokens x [T, H], whose `chosen` experts [T, E] are given.

    `kept` is `chosen` without the slots that are dropped, and `sequences` numbers each token's.
    `seen` is what the router reads.
    """
    router, logits = config.router, logits_of(seen, params)
    scores = SCORES[router.score](logits)
    weights = scores * chosen
    weights = router.scale * (
        weights / weights.sum(1, keepdims=True) if router.normalize else weights
    )

    weights *= 1 if params.expert_scale is None else params.expert_scale
    weights, used = weights.T[..., None], kept.T[..., None]
    before, after = (jnp.where(used, weights, 1), 1) if config.weight_input else (1, weights)
    y = (used * after * _expert(before * x[None], params.experts, config.activation)).sum(0)
    if params.shared is not None:
        gate = 1 if params.shared_gate is None else jax.nn.sigmoid(x @ params.shared_gate)[:, None]
        activation = config.shared_activation or config.activation
        y += gate * config.shared_expert_scale * _expert(x, params.shared, activation)

    shares = scores / scores.sum(1, keepdims=True)
    sequences = sequences * config.balance_per_sequence
    means = np.unique(sequences)[:, None] == sequences
    means = means / means.sum(1, keepdims=True)
    return y, te.MoEStats(
        balance_loss=config.num_experts * ((means @ chosen) * (means @ shares)).sum(1).mean(),
        z_loss=(jax.nn.logsumexp(logits, 1) ** 2).mean(),
        counts=chosen.sum(0),
        dropped=chosen.sum() - kept.sum(),
    )
