"""compat's one-device functions, against NumPy."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_jax as te
from te_jax.compat import checkpoint_policies
from te_jax.compat.dense import dense, grouped_dense
from te_jax.compat.moe import get_moe_recv_capacity_per_rank
from te_jax.compat.permutation import token_combine, token_dispatch
from te_jax.compat.router import (
    ScoreFunction,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from tests import support
from tests.compat.modes import MODES, in_mode

pytestmark = pytest.mark.usefixtures("on_cpu")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_grouped_dense_with_either_kernel_layout():
    x, kernel, bias, sizes = normal(7, 4), normal(3, 4, 4), normal(3, 4), np.array([2, 0, 5])
    group = np.repeat(np.arange(3), sizes)
    for axis, subscripts in (1, "mk,mkn->mn"), (2, "mk,mnk->mn"):
        expected = np.einsum(subscripts, x, kernel[group]) + bias[group]
        assert_close(grouped_dense(x, kernel, sizes, ((1,), (axis,)), bias), expected)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"quantizer_set": object()}, "quantization='fp8'"),
        ({"contracting_dims": ((0,), (0,))}, "Reshape"),
        ({"group_offset": np.zeros(1, np.int32)}, "te_jax.grouped_gemm"),
        ({"kernel_fsdp_info": ("fsdp", 1)}, "fsdp_axes"),
    ],
)
def test_what_is_unsupported_says_what_to_use(arguments, advice):
    with pytest.raises(NotImplementedError, match=advice):
        grouped_dense(normal(2, 2), normal(1, 2, 2), np.array([2]), **arguments)


def test_offsets_given_as_sizes_are_refused():
    with pytest.raises(ValueError, match="add up to 20"):
        grouped_dense(normal(8, 2), normal(4, 2, 2), [2, 4, 6, 8])


def test_dense_contracts_any_dimensions():
    x, kernel, bias = normal(2, 3, 4, 5), normal(4, 5, 6, 2), normal(6, 2)
    actual = dense(x, kernel, bias, ((2, -1), (0, 1)))
    np.testing.assert_allclose(actual, np.tensordot(x, kernel) + bias, atol=1e-5)
    assert dense(x.astype(jnp.bfloat16), kernel, bias, ((2, 3), (0, 1))).dtype == jnp.bfloat16


@pytest.mark.parametrize("policy", checkpoint_policies.__all__)
def test_a_policy_spares_the_products(policy):
    def loss(x):
        return jnp.sin(grouped_dense(jnp.sin(dense(x, x)), normal(1, 4, 4), np.array([4]))).sum()

    def products(function):
        text = str(jax.make_jaxpr(jax.value_and_grad(function))(normal(4, 4)))
        return text.count("dot_general"), text.count("te_grouped_gemm")

    saving = jax.checkpoint(loss, policy=getattr(checkpoint_policies, policy))
    assert products(saving) == products(loss) == (3, 2)
    assert products(jax.checkpoint(loss)) == (4, 3)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def route_one(
    logits,
    topk,
    use_pre_softmax=False,
    num_groups=1,
    group_topk=1,
    scaling_factor=1.0,
    score_function="softmax",
    expert_bias=0,
):
    if score_function == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
    elif score_function == "sqrtsoftplus":
        scores = np.sqrt(np.logaddexp(0, logits))
    else:
        scores = softmax(logits) if use_pre_softmax else logits
    groups = (scores + expert_bias).reshape(num_groups, -1)
    totals = np.sort(groups)[:, -(topk // group_topk) :].sum(axis=1)
    groups[np.argsort(totals)[:-group_topk]] = -np.inf
    chosen = np.argsort(groups.reshape(-1))[-topk:]
    weights = scores[chosen]
    if score_function != "softmax" and topk > 1:
        weights /= weights.sum()
    if score_function == "softmax" and not use_pre_softmax:
        weights = softmax(weights)
    probs = np.zeros_like(logits)
    probs[chosen] = scaling_factor * weights
    return probs


GROUPS = {"topk": 6, "num_groups": 4, "group_topk": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        {"topk": 2},
        {"topk": 2, "use_pre_softmax": True, "scaling_factor": 2.5},
        {"topk": 1, "score_function": "sigmoid"},
        {"topk": 1, "score_function": "sqrtsoftplus"},
        GROUPS | {"score_function": "sqrtsoftplus", "expert_bias": normal(20, seed=1) / 4},
        GROUPS,
        GROUPS | {"use_pre_softmax": True},
        GROUPS | {"score_function": "sigmoid", "expert_bias": normal(20, seed=1) / 4},
    ],
)
def test_routing(arguments):
    logits = 2 * normal(64, 20)
    expected = np.stack([route_one(row, **arguments) for row in logits])
    probs, chosen = jax.jit(functools.partial(fused_topk_with_score_function, **arguments))(logits)
    assert_close(probs, expected)
    np.testing.assert_array_equal(chosen, expected > 0, strict=True)


def test_aux_scores_bitmap_and_loss():
    logits = normal(5, 10)

    @jax.jit
    def run(logits):
        scores, bitmap = fused_topk_with_score_function(
            logits,
            2,
            scaling_factor=9.0,
            score_function=ScoreFunction.SIGMOID,
            compute_aux_scores=True,
            routing_map_format="bitmap_u8",
        )
        return scores, bitmap, fused_moe_aux_loss(scores, jnp.arange(10), topk=2, coeff=0.3)

    scores, bitmap, loss = run(logits)
    expected = 1 / (1 + np.exp(-logits))
    expected /= expected.sum(axis=1, keepdims=True)
    assert_close(scores, expected)
    bits = (1 << np.argsort(logits)[:, -2:]).sum(axis=1)
    np.testing.assert_array_equal(bitmap, np.column_stack([bits & 255, bits >> 8]))
    assert_close(loss, 10 * 0.3 / (2 * 5**2) * expected.sum(axis=0) @ np.arange(10))


@pytest.mark.parametrize("shift", [-50, -100, -1000])
def test_sigmoids_that_underflow_keep_their_ratios(shift):
    logits = normal(16, 8) + np.float32(shift)
    route = functools.partial(fused_topk_with_score_function, topk=2, score_function="sigmoid")
    expected = softmax(np.float64(logits) - shift)
    best = expected * (expected >= np.sort(expected)[:, -2:-1])
    for aux, scores in (True, expected), (False, best / best.sum(axis=1, keepdims=True)):
        actual, pullback = jax.vjp(lambda x, aux=aux: route(x, compute_aux_scores=aux)[0], logits)
        np.testing.assert_allclose(actual, scores, rtol=1e-4)
        dy = normal(16, 8, seed=1)
        gradient = scores * (dy - (scores * dy).sum(axis=1, keepdims=True))
        np.testing.assert_allclose(pullback(dy)[0], gradient, atol=1e-4)


def test_groups_whose_scores_underflow_stay_open():
    logits = np.float32([[-9, -9, -8, -8, 1, 2, 500, 400]])
    _, chosen = fused_topk_with_score_function(logits, 4, num_groups=4, group_topk=2)
    assert np.flatnonzero(chosen).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize(
    "arguments", [{}, {"use_pre_softmax": True}, {"score_function": "sigmoid"}]
)
def test_a_nan_logit_shows_in_its_token_alone(arguments, nan):
    logits = np.float32([[nan, 1, 2, 3], [0, 1, 2, 3]])
    probs, _ = fused_topk_with_score_function(logits, 2, num_groups=2, group_topk=1, **arguments)
    assert np.isnan(probs).any(axis=1).tolist() == [True, False]


def test_routing_needs_no_memory_for_every_slot_and_expert():
    logits = jax.ShapeDtypeStruct((256, 1024), np.float32)
    step = jax.grad(lambda x: jnp.sum(fused_topk_with_score_function(x, 64)[0] ** 2))
    temporaries = jax.jit(step).lower(logits).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 8 * 4 * logits.size


def test_the_loss_of_many_float16_scores():
    probs, counts = np.full((70_000, 2), 0.5, np.float16), np.full(2, 70_000)
    np.testing.assert_allclose(fused_moe_aux_loss(probs, counts, 2, 1e-3), 1e-3, rtol=1e-3)


def test_bad_routing_arguments():
    for arguments, message in [
        ({"score_function": "tanh"}, "score_function must be 'sigmoid' or 'softmax'"),
        ({"expert_bias": np.zeros(4)}, "expert_bias needs score_function='sigmoid'"),
        ({"group_topk": 1}, "positive num_groups"),
        ({"num_groups": 3, "group_topk": 1}, "must divide the 4 experts"),
    ]:
        with pytest.raises(ValueError, match=message):
            fused_topk_with_score_function(normal(2, 4), 2, **arguments)


@pytest.mark.parametrize(
    ("align_size", "tokens", "sizes", "pad_offsets"),
    [
        (None, [0, 2, 3, 0, 3], [3, 0, 2], None),
        (4, [0, 2, 3, -1, 0, 3, -1, -1, -1, -1, -1, -1], [4, 0, 4], [0, 1, 1]),
    ],
)
def test_token_dispatch_and_combine(align_size, tokens, sizes, pad_offsets):
    routing_map = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 0], [1, 0, 1]])
    x, probs = normal(4, 2), normal(4, 3, seed=1)
    real = np.array(tokens) >= 0

    def round_trip(x, probs):
        dispatched = token_dispatch(x[None], routing_map[None], 5, probs[None], align_size)
        rows, _, row_id_map, offsets, _ = dispatched
        y = token_combine(jnp.where(real[:, None], rows, jnp.nan), row_id_map, probs, offsets)
        return y.sum(), (y, dispatched)

    (dx, dprobs), (y, dispatched) = jax.jit(jax.grad(round_trip, (0, 1), has_aux=True))(x, probs)
    rows, row_probs, row_id_map, offsets, counts = dispatched
    np.testing.assert_array_equal(rows, np.where(real[:, None], x[tokens], 0))
    np.testing.assert_array_equal(row_probs[real], probs.T[routing_map.T == 1])
    np.testing.assert_array_equal(counts, sizes)
    np.testing.assert_array_equal(offsets, pad_offsets)
    assert row_id_map[3].tolist() == [2, 4, -1, 0, 2, -1, 2]
    weight = (probs * routing_map).sum(axis=1, keepdims=True)
    assert_close(y, x * weight)
    assert_close(dx, np.broadcast_to(weight, x.shape))
    assert_close(dprobs, x.sum(axis=1, keepdims=True) * routing_map)


@pytest.mark.parametrize(
    ("experts", "dtype"), [(5, "float32"), (200, "bfloat16"), (4200, "float32")]
)
def test_tokens_with_any_number_of_experts(experts, dtype):
    marks = np.random.default_rng(0).random((6, experts)) < np.c_[[1, 0, 0.02, 0.5, 1, 0.9]]
    x, probs = normal(6, 8).astype(jnp.dtype(dtype)), np.abs(normal(6, experts, seed=1))

    def round_trip(x, probs):
        rows, _, row_id_map, offsets, _ = token_dispatch(x, marks, int(marks.sum()), align_size=2)
        return token_combine(rows, row_id_map, probs, offsets)

    y, (dx, dprobs) = jax.jit(lambda *p: (round_trip(*p), jax.vjp(round_trip, *p)[1](x)))(x, probs)
    wide = np.float64(x)
    expected = wide * (probs * marks).sum(axis=1, keepdims=True, dtype=np.float64)
    support.assert_close((y, dx), (expected, expected))
    support.assert_close(dprobs, (wide**2).sum(axis=1, keepdims=True) * marks)


@pytest.mark.parametrize("dtype", ["int32", "bool", "float8_e4m3fn"])
def test_dispatch_copies_any_dtype(dtype):
    x = jnp.asarray([[1, 0], [0, 1]], dtype)
    rows = token_dispatch(x, [[1, 1], [1, 0]], 4)[0]
    assert (rows.dtype, np.float32(rows).tolist()) == (dtype, [[1, 0], [0, 1], [1, 0], [0, 0]])


@pytest.mark.parametrize("experts", [8, 256])
def test_no_row_is_summed_by_a_scatter(cuda_library, experts):
    """On a GPU, XLA's scatter adds in whatever order its threads arrive."""

    def loss(x, marks, probs):
        rows, _, row_id_map, _, _ = token_dispatch(x, marks, 32)
        return jnp.sum(token_combine(rows, row_id_map, probs) ** 2)

    operands = normal(16, 24), np.eye(16, experts, dtype=bool), normal(16, experts)
    text = support.lower_for("cuda", jax.value_and_grad(loss, (0, 2)), *operands)
    scattered = re.findall(r'"stablehlo.scatter".*?\}\) : .*? -> tensor<(\w+)>', text, re.S)
    # Those of floats are of the probs' gradient, and give each element a single term.
    assert {type for type in scattered if "i32" not in type} == {"32xf32", f"{16 * experts}xf32"}
    assert "te_sum_slots_v2" in text


MARKS = np.tile([[1, 1, 0, 0], [0, 0, 1, 1]], (4, 1))  # Four for each expert.


@pytest.mark.parametrize("align_size", [None, 4])
def test_too_many_marks_are_refused_where_they_can_be_seen(align_size):
    x, message = normal(8, 2), "routing_map has 16 marks, but num_out_tokens is 10"

    def dispatch(x, marks):
        return token_dispatch(x, marks, 10, align_size=align_size)

    for marks in MARKS, MARKS.tolist(), jnp.asarray(MARKS):
        with pytest.raises(ValueError, match=message):
            dispatch(x, marks)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda x: dispatch(x, MARKS))(x)
    with te.config.check_values(True), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(jax.jit(dispatch)(x, MARKS))


@pytest.mark.parametrize(("align_size", "sizes"), [(None, [4, 4, 2, 0]), (3, [6, 6, 3, 0])])
def test_traced_marks_that_do_not_fit_are_as_if_unmarked(align_size, sizes):
    x, probs, kept = normal(8, 2), normal(8, 4), MARKS.copy()
    kept[4:, 2] = kept[:, 3] = 0
    dispatch = jax.jit(lambda marks: token_dispatch(x, marks, 10, probs, align_size))
    rows, _, row_id_map, pad_offsets, counts = dispatched = dispatch(MARKS)
    assert counts.tolist() == sizes
    jax.tree.map(np.testing.assert_array_equal, dispatched, dispatch(kept))
    y = token_combine(rows, row_id_map, pad_offsets=pad_offsets)
    assert_close(y, x * kept.sum(axis=1, keepdims=True))


def test_bad_permutation_arguments():
    x = normal(8, 2)
    rows, _, row_id_map, _, _ = jax.device_get(token_dispatch(x, MARKS, 16))
    for call, message in [
        (lambda: token_dispatch(x, MARKS, 2**31), "num_out_tokens must be between 1 and"),
        (lambda: token_dispatch(x, MARKS, 16, align_size=np.int32(2**30)), "padding of align_size"),
        (lambda: token_combine(rows[:10], row_id_map), "names row 15, but inp has 10 rows"),
        (lambda: token_combine(rows, row_id_map[:, 1:]), r"shape \[T, 2E\+1\]"),
        (lambda: token_combine(rows, row_id_map, None, [0, 0]), "pad_offsets must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def layer(x, gate, kernel):
    """Every function here, composed as a layer of 16 tokens, and its gradients."""

    def loss(x, gate, kernel):
        logits = x[..., :4] * gate
        probs, marks = fused_topk_with_score_function(logits, 2, num_groups=2, group_topk=1)
        scores, bitmap = fused_topk_with_score_function(
            logits, 2, score_function="sigmoid", compute_aux_scores=True, routing_map_format=1
        )
        rows, row_probs, row_id_map, offsets, sizes = token_dispatch(x, marks, 32, probs, 4)
        y = token_combine(grouped_dense(rows, kernel, sizes), row_id_map, probs, offsets)
        aux = fused_moe_aux_loss(scores.sum(axis=1), sizes, 2, np.float64(0.1))
        return jnp.sum(y**2) + aux, (y, aux, row_probs, bitmap)

    return jax.grad(loss, (0, 1, 2), has_aux=True)(x, gate, kernel)


LAYER = normal(4, 4, 8), normal(1, 1, 4, seed=1), normal(4, 8, 8, seed=2) / 4


def assert_same(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, strict=True)
    jax.tree.map(close, actual, expected)


@pytest.mark.parametrize(
    ("spec", "style"),
    [(P("a"), "eager"), (P("a", "b"), "jit"), (P(None, "a"), "jit with no mesh set")],
    ids=str,
)
def test_tokens_split_over_explicit_axes(spec, style):
    devices = jax.devices("cpu")[:4]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=devices)
    split = jax.device_put(LAYER, tuple(NamedSharding(mesh, s) for s in (spec, P(), P())))
    with contextlib.nullcontext() if "no mesh" in style else jax.set_mesh(mesh):
        actual = jax.device_get((layer if style == "eager" else jax.jit(layer))(*split))
    assert_same(actual, jax.jit(layer)(*LAYER))


@pytest.mark.parametrize("mode", MODES)
def test_strict_and_debug_modes(mode):
    with in_mode(mode):
        # debug_nans looks at every step of an eager call, but only at the results of a jit.
        actual = jax.device_get((layer if mode == "debug_nans" else jax.jit(layer))(*LAYER))
        _, (y, *_) = jax.eval_shape(layer, *(array.astype(jnp.bfloat16) for array in LAYER))
    assert_same(actual, jax.jit(layer)(*LAYER))
    assert y.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("experts", "top_k", "tokens", "ranks", "factor", "capacity"),
    [
        (8, 2, 32, 4, None, 256),
        (256, 8, 4096, 8, None, 266_240),
        (256, 8, 4096, 8, 1.3, 42_624),
        (16, 4, 100, 2, 50.0, 1920),
    ],
)
def test_capacity_is_transformer_engines(experts, top_k, tokens, ranks, factor, capacity):
    assert capacity == get_moe_recv_capacity_per_rank(
        num_experts=experts,
        num_experts_per_tok=top_k,
        max_tokens_per_rank=tokens,
        ep_size=ranks,
        recv_capacity_factor=factor,
        use_cudnn_fusion=False,
    )


def test_capacity_is_aligned_to_256_by_default():
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "max_tokens_per_rank": 32, "ep_size": 4}
    assert get_moe_recv_capacity_per_rank(**sizes) == 512
    assert get_moe_recv_capacity_per_rank(**sizes, alignment=16) == 256
