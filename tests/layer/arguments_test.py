"""Bad arguments are refused at trace time, by name."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.layer.cases import EVERY_OPTION, PLAIN, each, normal, random_params

X, IDS, WEIGHTS, LOGITS = normal(6, 16), np.zeros((6, 2), np.int32), normal(6, 2), normal(6, 4)
PARAMS = random_params(PLAIN)
Router = te.RouterConfig
Config = functools.partial(dataclasses.replace, PLAIN)
Params = functools.partial(dataclasses.replace, PARAMS)
Experts = functools.partial(dataclasses.replace, PARAMS.experts)
GATE = normal(4, 16, 8)
PAIR = Experts(wi=(GATE, GATE))
route = functools.partial(te.route, logits=LOGITS, router=PLAIN.router)
moe = functools.partial(te.moe, x=X, params=PARAMS, config=PLAIN)
experts = functools.partial(te.experts, x=X, expert_ids=IDS, weights=WEIGHTS, experts=Experts())


def unpermute(rows, weights=None):
    return te.unpermute(rows, te.permute(X, IDS, 4)[2], weights)


def grouped(**settings):
    return Config(num_experts=8, router=Router(**{"top_k": 2, "num_groups": 4, **settings}))


@each(
    "call, message",
    no_slots=(lambda: Router(top_k=0), "top_k must be between 1 and 64; got 0"),
    too_many_slots=(lambda: Router(top_k=65), "top_k must be between 1 and 64; got 65"),
    one_slot=(lambda: Router(top_k=1), "top_k=1, give normalize.*no gradient"),
    tiny_scale=(lambda: Router(scale=1e-50), "not zero in float32"),
    score=(lambda: Router(score="tanh"), "score must be one of softmax, .*; got 'tanh'"),
    scale=(lambda: Router(scale=float("nan")), "scale must be finite"),
    top_groups=(lambda: grouped(top_groups=5), "top_groups must be between 1 and 4; got 5"),
    uneven_groups=(lambda: grouped(num_groups=3), r"num_groups \(3\) must divide the 8 experts"),
    small_groups=(lambda: grouped(top_k=3), "top_k is 3, but .* hold only 2 experts"),
    top_per_group=(lambda: grouped(top_per_group=3), "top_per_group is 3, but a group holds 2"),
    k_above_e=(lambda: route(router=Router(top_k=5)), "top_k is 5, but there are only 4 experts"),
    too_many_experts=(lambda: Config(num_experts=16385), "num_experts .* 16,384; got 16385"),
    activation=(lambda: Config(activation="swish"), "activation must be .*swiglu.*got 'swish'"),
    odd_activation=(lambda: Config(activation=lambda x: x[:, :3]), "keep or halve the last axis"),
    quantization=(lambda: experts(quantization="int3"), "quantization must be .*got 'int3'"),
    lone_gate=(lambda: Config(use_shared_gate=True), "use_shared_gate needs a shared expert"),
    logits_rank=(lambda: route(logits=LOGITS[0, 0]), r"logits must have shape \[..., E\]"),
    bias_shape=(lambda: route(selection_bias=normal(5)), r"selection_bias .*E=4; got \[5\]"),
    mask_shape=(lambda: moe(mask=np.ones((6, 1), bool)), r"mask .*shape \[6\]; got \[6, 1\]"),
    counts_shape=(lambda: te.update_selection_bias(normal(4), IDS, 1), r"got \[4\] and \[6, 2\]"),
    ids_shape=(lambda: experts(expert_ids=IDS[:5]), r"expert_ids .*T=6; got \[5, 2\]"),
    ids_width=(lambda: te.permute(X, np.zeros((6, 65), int), 4), "between 1 and 64; got 65"),
    weights_shape=(lambda: experts(weights=WEIGHTS.T), r"weights .*T=6, k=2; got \[2, 6\]"),
    rows_shape=(lambda: unpermute(X), r"rows .*T\*k=12; got \[6, 16\]"),
    gated_wi=(lambda: experts(activation="gelu"), r"experts.wi .*F=8; got \[4, 16, 16\]"),
    transposed_wo=(lambda: experts(experts=Experts(wo=normal(4, 16, 8))), "experts.wo .*H=16"),
    bi_shape=(lambda: experts(experts=Experts(bi=normal(4, 8))), r"experts.bi .*2F=16"),
    pair_shapes=(lambda: experts(experts=Experts(wi=(GATE, GATE[..., :4]))), r"wi\[1\] .*F=8"),
    three_parts=(lambda: experts(experts=Experts(wi=[GATE] * 3)), r"one array or \(gate, up\)"),
    pair_ungated=(lambda: experts(experts=PAIR, activation="gelu"), "activation has no gate"),
    joined_bias=(lambda: experts(experts=Experts(wi=PAIR.wi, bi=normal(4, 16))), "both be"),
    pair_unasked=(lambda: moe(params=Params(experts=PAIR)), "pair, but config.separate_gate"),
    pair_missing=(lambda: moe(config=Config(separate_gate=True)), "one array, but config.separ"),
    no_gate=(lambda: Config(separate_gate=True, activation="relu"), "needs a gated activation"),
    limit=(lambda: te.SwiGLU(limit=0), "limit must be positive"),
    alpha=(lambda: te.SwiGLU(alpha=np.nan), "alpha must be finite"),
    replayed_k=(lambda: moe(expert_ids=IDS[:, :1]), r"expert_ids .*k=2; got \[6, 1\]"),
    replayed_id=(lambda: route(expert_ids=IDS + 4), r"expert_ids\[0, 0\] is 4"),
    dropping=(lambda: experts(parallel=te.ExpertParallel(overflow="drop")), "refuses overflow"),
    x_width=(lambda: moe(x=X.T), r"x must have shape \[..., H\] with H=16; got \[16, 6\]"),
    router_shape=(lambda: moe(params=Params(router=normal(4, 16))), "params.router .*H=16, E=4"),
    other_size=(lambda: moe(config=Config(expert_size=4)), r"params.experts.wo .*F=4"),
    missing=(lambda: moe(config=Config(use_router_bias=True)), "params.router_bias is None, but"),
    ignored=(
        lambda: moe(params=Params(shared=random_params(EVERY_OPTION).shared)),
        "params.shared is given, but config.shared_expert_size is 0",
    ),
    too_many_rows=(lambda: moe(x=jnp.zeros((2**29 + 1, 16))), "At most 1,073,741,824 slots"),
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


@each(
    "call, message",
    float_k=(lambda: Router(top_k=2.0), "top_k must be a static integer; got 2.0"),
    text=(lambda: Router(normalize="false"), "normalize must be a static bool; got 'false'"),
    traced_scale=(lambda: Router(scale=jnp.ones(()) + 1), "scale must be a static number"),
    traced_experts=(lambda: te.permute(X, IDS, jnp.int32(4)), "num_experts must be a static"),
    router=(lambda: route(router=2), "router must be a RouterConfig; got int"),
    integer_mask=(lambda: moe(mask=np.ones(6, np.int32)), "mask must be boolean; got int32"),
    float_ids=(lambda: experts(expert_ids=WEIGHTS), "expert_ids must have an integer dtype"),
    pair_dtypes=(
        lambda: experts(experts=Experts(wi=(GATE, GATE.astype("float16")))),
        "stored alike; got float32 and float16",
    ),
    pair_formats=(
        lambda: experts(experts=Experts(wi=(te.quantize(GATE), GATE))),
        "stored alike; got QuantizedWeights and float32",
    ),
    float_replay=(lambda: moe(expert_ids=WEIGHTS), "expert_ids must have an integer dtype"),
    integer_x=(lambda: moe(x=X.astype(np.int32)), "x must be bfloat16, .*got int32"),
    plan=(lambda: te.unpermute(X, IDS), "plan must be the third result of permute"),
    experts=(lambda: experts(experts=(X, X)), "experts must be an ExpertParams; got tuple"),
    swapped=(lambda: te.moe(X, PLAIN, PARAMS), "config must be a MoEConfig; got MoEParams"),
    params=(lambda: moe(params={}), "params must be a MoEParams; got dict"),
    parallel=(lambda: moe(parallel="ep"), "parallel must be an ExpertParallel; got str"),
    dtype=(lambda: te.init_moe(jax.random.key(0), PLAIN, jnp.int8), "dtype must be bfloat16"),
)
def test_bad_types(call, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(call)


def test_check_values_reports_a_bad_id_but_not_a_masked_one():
    ids = jnp.array([[0, -1], [3, 4]])
    with te.config.check_values(True):
        assert te.permute(X[:2], ids, 5)[1].tolist() == [1, 0, 0, 1, 1]
        with pytest.raises(ValueError, match=r"permute at .*expert_ids\[1, 1\] is 4"):
            te.permute(X[:2], ids, 4)


@each("as_given", numpy=np.array, list=list)
def test_values_on_the_host_are_always_checked(as_given):
    ids = as_given([[0, 1], [2, 3], [4, 5], [6, 7], [0, 1], [2, 3]])
    for call in lambda: experts(expert_ids=ids), lambda: te.permute(X, ids, 4):
        with pytest.raises(ValueError, match=r"expert_ids\[2, 0\] is 4"):
            jax.eval_shape(call)
    product = functools.partial(te.grouped_gemm, normal(8, 16), PARAMS.experts.wi)
    with pytest.raises(ValueError, match="group_sizes add up to 20, but lhs has 8 rows"):
        jax.jit(lambda offset: product(as_given([2, 4, 6, 8]), group_offset=offset))(0)
    with pytest.raises(ValueError, match="group_offset must be from 0 to 0"):
        jax.jit(lambda sizes: product(sizes, group_offset=as_given([1])))(np.full(4, 2))
