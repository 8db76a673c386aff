"""`route` against float64, for routers drawn at random and logits from all of float32's range."""

import functools

import jax
import numpy as np
import pytest

import te_jax as te
from tests.layer.cases import backend_fixture

backend = backend_fixture("cpu", "reference", "v2")

TOKENS = 400
LARGEST = float(np.finfo(np.float32).max)


def draw_router(rng, seed):
    """The seed walks through every score and option; the sizes are random."""
    groups, size = int(rng.choice([2, 4, 9])), int(rng.choice([3, 8]))
    top_groups = int(rng.integers(1, groups)) if seed // 6 % 2 else groups
    router = te.RouterConfig(
        top_k=int(rng.integers(1, min(top_groups * size, 8) + 1)),
        score=["softmax", "sigmoid", "sqrtsoftplus"][seed % 3],
        normalize=bool(seed // 3 % 2),
        scale=rng.choice([1, 2.5]),
        num_groups=groups,
        top_groups=top_groups,
        top_per_group=int(rng.integers(1, 4)),
    )
    biases = None, np.zeros(groups * size), rng.normal(0, 0.1, groups * size)
    bias = biases[seed // 12]
    return router, groups * size, None if bias is None else np.float32(bias)


def draw_logits(rng, num_experts, limit):
    """Each token has an offset and a spread of its own, and some have one outlier."""
    sizes = [size for size in (0, 1, 10, 50, 100, 300, 1e4, 1e15, 1e37, LARGEST) if size <= limit]
    offset = rng.choice(sizes, (TOKENS, 1)) * rng.choice([-1, 1], (TOKENS, 1))
    logits = offset + rng.choice(sizes[1:], (TOKENS, 1)) * rng.normal(size=(TOKENS, num_experts))
    logits[::4, 0] += 200
    return np.float32(logits.clip(-LARGEST, LARGEST))


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def log_scores(logits, router):
    if router.score == "sqrtsoftplus":
        return np.where(logits < -40, logits, np.log(np.logaddexp(0, logits.clip(-40)))) / 2
    return logits if router.score == "softmax" else log_sigmoid(logits)


def log_slopes(logits, router):
    if router.score == "sqrtsoftplus":
        return np.exp(log_sigmoid(logits) - 2 * log_scores(logits, router)) / 2
    return np.exp(log_sigmoid(-logits)) if router.score == "sigmoid" else 1


def scores_of(logits, router):
    return softmax(logits) if router.score == "softmax" else np.exp(log_scores(logits, router))


def best(count, *keys):
    return np.lexsort([-key for key in reversed(keys)])[..., :count]


def choose(logits, router, bias, noise=0, least=0):
    """The ids. Where even float64's scores underflow or saturate, their logits tell them apart."""
    merits = scores_of(logits, router) * (1 + noise) + bias
    bias = np.broadcast_to(bias, logits.shape)
    if router.limits_groups:
        grouped = [a.reshape(TOKENS, router.num_groups, -1) for a in (merits, bias, logits)]
        leaders = best(router.top_per_group, *grouped)
        their_merits, _, their_logits = (np.take_along_axis(a, leaders, -1) for a in grouped)
        odds = np.logaddexp.reduce(log_scores(their_logits, router), -1)
        if router.score == "sigmoid":
            odds -= np.logaddexp.reduce(log_sigmoid(-their_logits), -1)
        odds = np.where(np.abs(odds) < least, 0, odds)
        closed = best(router.num_groups, their_merits.sum(-1), odds)[:, router.top_groups :]
        np.put_along_axis(grouped[0], closed[..., None], -np.inf, 1)
    return best(router.top_k, merits, bias, logits)


def is_clear(rng, logits, router, bias):
    """Whether a token's choice is the same whatever float32's roundings do."""
    adds_unlike_terms = bias.any() or router.top_per_group > {"softmax": 3, "sigmoid": 2}.get(
        router.score, 1
    )
    expected, clear = choose(logits, router, bias), np.ones(TOKENS, bool)
    for _ in range(20):
        noise = rng.choice([-1e-6, 1e-6], (3, *logits.shape))
        moved = logits + noise[0] * (10 + np.abs(logits) * router.limits_groups)
        ids = choose(
            moved, router, bias * (1 + noise[1]), noise[2] * adds_unlike_terms, least=1e-37
        )
        clear &= (ids == expected).all(1)
    return clear


def outputs_and_gradients(logits, router, ids, real, dweights):
    """The weights, the balance loss and the z loss for these ids, and the gradient of each."""
    tokens, num_experts = real.sum(), logits.shape[1]
    slope = log_slopes(logits, router)
    shares, real = softmax(log_scores(logits, router)), real[:, None]

    if router.normalize:
        weights = softmax(np.take_along_axis(log_scores(logits, router), ids, 1))
        dchosen = weights * (dweights - (weights * dweights).sum(1, keepdims=True))
    else:
        weights = np.take_along_axis(scores_of(logits, router), ids, 1)
        dchosen = weights * dweights
    dlog = np.zeros_like(logits)
    np.put_along_axis(dlog, ids, dchosen, 1)
    if router.score == "softmax" and not router.normalize:
        dlog -= shares * dlog.sum(1, keepdims=True)

    load = np.bincount(ids[real[:, 0]].ravel(), minlength=num_experts) * num_experts / tokens**2
    dbalance = shares * (load - (shares * load).sum(1, keepdims=True))
    lse = np.logaddexp.reduce(logits, 1, keepdims=True)
    outputs = router.scale * weights, (shares * load).sum(1, keepdims=True), lse**2 / tokens
    gradients = router.scale * slope * dlog, slope * dbalance, 2 * lse * softmax(logits) / tokens
    weights, balance, z = (np.where(real, output, 0) for output in outputs)
    return (weights, balance.sum(), z.sum()), [np.where(real, d, 0) for d in gradients]


@functools.partial(jax.jit, static_argnums=1)
def run(logits, router, bias, mask, dweights):
    def outputs(logits):
        routing = te.route(logits, router, selection_bias=bias, mask=mask)
        return (routing.weights, routing.balance_loss, routing.z_loss), routing

    _, pull_back, routing = jax.vjp(outputs, logits, has_aux=True)
    cotangents = (dweights, 0.0, 0.0), (0 * dweights, 1.0, 0.0), (0 * dweights, 0.0, 1.0)
    return routing, [pull_back(cotangent)[0] for cotangent in cotangents]


@pytest.mark.parametrize("seed", range(36))
def test_the_router_matches_float64_for_any_finite_logits(seed, backend):
    rng = np.random.default_rng(seed)
    router, num_experts, bias = draw_router(rng, seed)
    mask = rng.random(TOKENS) < 0.9
    dweights = np.float32(rng.normal(size=(TOKENS, router.top_k)))
    for limit in 100, 1e15, LARGEST:
        logits = draw_logits(rng, num_experts, limit)
        routing, gradients = jax.device_get(run(logits, router, bias, mask, dweights))
        wide, wide_bias = np.float64(logits), np.float64(0 if bias is None else bias)

        clear = is_clear(rng, wide, router, wide_bias) & mask
        assert clear.sum() >= 25, "too few choices are compared"
        ids = routing.expert_ids
        np.testing.assert_array_equal(ids[clear], choose(wide, router, wide_bias)[clear])

        (weights, balance, z), expected = outputs_and_gradients(wide, router, ids, mask, dweights)
        np.testing.assert_allclose(routing.weights, weights, rtol=2e-5, atol=1e-36)
        np.testing.assert_allclose(routing.balance_loss, balance, rtol=1e-5)
        if limit < LARGEST:  # Beyond that, float32 cannot hold the squares.
            np.testing.assert_allclose(routing.z_loss, z, rtol=1e-5)
        # A token's gradient is a difference of terms of about this size.
        sizes = (
            np.maximum(1, np.abs(weights).max(1, keepdims=True)),
            num_experts / TOKENS,
            (1 + np.abs(wide.max(1, keepdims=True))) / TOKENS,
        )
        for actual, wanted, size in zip(gradients, expected, sizes, strict=True):
            np.testing.assert_allclose(actual / size, wanted / size, rtol=2e-5, atol=5e-6)

    # A NaN logit shows in its own token's weights, and in no other's.
    spoiled = rng.random(TOKENS) < 0.5
    logits[spoiled, rng.integers(num_experts, size=spoiled.sum())] = np.inf
    logits[spoiled, rng.integers(num_experts, size=spoiled.sum())] = np.nan
    routing, _ = run(logits, router, bias, mask, dweights)
    np.testing.assert_array_equal(np.isnan(routing.weights).any(1), spoiled & mask)
