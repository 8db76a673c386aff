"""compat's one-device functions, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_jax.compat import quantize
from te_jax.compat.dense import grouped_dense
from te_jax.compat.moe import get_moe_recv_capacity_per_rank
from te_jax.compat.permutation import token_combine, token_dispatch
from te_jax.compat.router import (
    ScoreFunction,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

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


def test_asking_for_a_quantizer_says_what_to_use():
    with pytest.raises(NotImplementedError, match="quantization='fp8'"):
        quantize.QuantizerFactory  # noqa: B018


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
    else:
        scores = softmax(logits) if use_pre_softmax else logits
    groups = (scores + expert_bias).reshape(num_groups, -1)
    totals = np.sort(groups)[:, -(topk // group_topk) :].sum(axis=1)
    groups[np.argsort(totals)[:-group_topk]] = -np.inf
    chosen = np.argsort(groups.reshape(-1))[-topk:]
    weights = scores[chosen]
    if score_function == "sigmoid" and topk > 1:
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


def test_bad_routing_arguments():
    for arguments, message in [
        ({"score_function": "tanh"}, "score_function must be 'sigmoid' or 'softmax'"),
        ({"expert_bias": np.zeros(4)}, "expert_bias needs score_function='sigmoid'"),
        ({"group_topk": 1}, "positive num_groups"),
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
    )
