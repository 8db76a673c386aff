"""`route` on every backend, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.router import reference
from tests.layer import oracle
from tests.layer.cases import backend_fixture, each, normal
from tests.support import assert_close

backend = backend_fixture("cpu", "reference", "v2")

Router = te.RouterConfig
DEEPSEEK = Router(top_k=8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4)
route = jax.jit(te.route, static_argnums=1)


def check(logits, router, bias=None, mask=None):
    actual = route(logits, router, selection_bias=bias, mask=mask)
    expected = oracle.route(logits, router, bias, mask)
    np.testing.assert_array_equal(actual.expert_ids, expected.expert_ids, strict=False)
    np.testing.assert_array_equal(actual.counts, expected.counts)
    assert [leaf.dtype for leaf in jax.tree.leaves(actual)] == ["i4", "f4", "i4", "f4", "f4"]
    assert_close(actual, expected, "float32")


@pytest.mark.memcheck
@each(
    "tokens, num_experts, router, biased",
    mixtral=(70, 8, Router(top_k=2), False),
    one_token=(1, 128, Router(top_k=8), False),
    one_expert=(5, 1, Router(top_k=1, normalize=True), False),
    many_tokens=(9001, 60, Router(top_k=4, normalize=False), False),
    llama4=(70, 16, Router(top_k=1, score="sigmoid", normalize=False), False),
    deepseek=(70, 256, DEEPSEEK, True),
    deepseek_v4=(70, 256, Router(top_k=6, score="sqrtsoftplus", scale=1.5), True),
    best_of_group=(70, 160, Router(top_k=6, num_groups=8, top_groups=3, top_per_group=1), False),
    groups_of_three=(70, 99, Router(top_k=9, num_groups=33, top_groups=3, top_per_group=3), True),
    every_expert=(9, 64, Router(top_k=64, scale=-2), False),
    most_in_registers=(20, 512, Router(top_k=10), True),
    past_the_registers=(20, 1000, DEEPSEEK, True),
    many_open_groups=(20, 2048, Router(top_k=8, num_groups=1024, top_groups=500), False),
    most_experts=(3, 16384, Router(top_k=64), False),
)
def test_matches_float64(tokens, num_experts, router, biased, backend):
    logits, mask = 2 * normal(tokens, num_experts), np.arange(tokens) % 5 != 3
    logits[~mask] = np.nan
    check(logits, router, 0.1 * normal(num_experts) if biased else None, mask)


def test_logits_of_16_bits_and_no_mask(backend):
    check(normal(70, 40, dtype="bfloat16"), Router(top_k=5))


def test_a_tie_when_every_expert_is_chosen(backend):
    check(np.float32([[*range(31), 7]]), Router(top_k=32))


@each("router", flat=Router(top_k=5), grouped=Router(top_k=5, num_groups=8, top_groups=3))
def test_ties_go_to_the_lower_id(router, backend):
    logits = np.random.default_rng(0).choice(np.float32([-1, -0.0, 0.0, 1]), (50, 96))
    logits[:10] *= 0
    check(logits, router)


def test_saturated_scores_keep_the_order_of_their_logits(backend):
    logits = np.float32([[30, 50, 40, 20], [-300, 0, -500, -200]])
    for score in "softmax", "sigmoid":
        routing = route(logits, Router(top_k=3, score=score))
        assert routing.expert_ids.tolist() == [[1, 2, 0], [1, 3, 0]]


def test_a_bias_of_zeros_changes_no_choice_where_scores_underflow(backend):
    logits, router = np.float32([[0, 5, 10, 200]]), Router(top_k=2)
    assert route(logits, router, selection_bias=np.zeros(4)).expert_ids.tolist() == [[3, 2]]
    grouped = Router(top_k=4, num_groups=3, top_groups=2)
    logits = np.float32([[0, 1, 5, 4, 300, 2]])
    assert route(logits, grouped).expert_ids.tolist() == [[4, 2, 3, 5]]


@each("router", flat=Router(top_k=2), grouped=Router(top_k=2, num_groups=4, top_groups=2))
def test_a_nan_bias_shows_in_the_weights(router, backend):
    bias = np.where(np.arange(8) == 6, np.nan, 0)
    assert np.isnan(route(normal(5, 8), router, selection_bias=bias).weights).any(1).all()


def test_a_bias_can_choose_experts_whose_scores_underflow(backend):
    logits, bias = np.float32([[0, -200, -201]]), np.float32([-5, 1, 0])
    routing = route(logits, Router(top_k=2), selection_bias=bias)
    assert routing.expert_ids.tolist() == [[1, 2]]
    assert_close(routing.weights, [[oracle.sigmoid(1), oracle.sigmoid(-1)]])


@pytest.mark.memcheck
@each("router", softmax=Router(top_k=8), deepseek=DEEPSEEK)
def test_ids_are_distinct_and_in_range_whatever_the_logits(router, backend):
    logits, bias = normal(64, 32), normal(32) if router.num_groups > 1 else None
    clean = route(logits, router, selection_bias=bias)
    hostile = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38])
    logits[:5] = hostile[:, None]
    logits[5:40] = np.random.default_rng(0).choice(hostile, (35, 32))
    logits[40, 17] = np.nan
    routing = route(logits, router, selection_bias=bias)
    ids = np.sort(routing.expert_ids)
    assert ids.min() >= 0 and ids.max() < 32 and np.diff(ids).min() > 0
    np.testing.assert_array_equal(routing.counts, np.bincount(ids.ravel(), minlength=32))
    assert np.isnan(routing.weights[40]).any(), "a NaN logit must not pass unseen"
    np.testing.assert_array_equal(routing.weights[41:], clean.weights[41:])


@each("tokens", all_masked=6, no_tokens=0)
def test_losses_are_zero_without_real_tokens(tokens, backend):
    logits = np.full((tokens, 4), np.nan, np.float32)
    routing = route(logits, Router(top_k=2), mask=np.zeros(tokens, bool))
    assert routing.expert_ids.tolist() == [[-1, -1]] * tokens
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(routing)[1:])


def test_a_balanced_load_has_a_balance_loss_of_k(backend):
    logits = np.stack([np.roll(np.arange(8, dtype=np.float32), shift) for shift in range(8)])
    assert route(logits, Router(top_k=3)).balance_loss == pytest.approx(3)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("normalize", [True, False])
def test_gradients_are_those_of_the_plain_formulas(score, normalize):
    router = Router(top_k=3, score=score, normalize=normalize, scale=1.5)
    logits, bias, mask = normal(12, 8), 0.1 * normal(8), np.arange(12) % 4 != 1
    cotangent = normal(12, 3)
    logits[~mask] = cotangent[~mask] = np.nan

    def ours(logits, bias):
        routing = te.route(logits, router, selection_bias=bias, mask=mask)
        return routing.weights, routing.balance_loss, routing.z_loss

    def plain(logits, bias):
        ids, weights = reference.route(logits, bias, mask, router)
        sums = reference.sums(logits, ids, mask, router)
        return weights, 8 * sums.counts @ sums.shares / 9**2, sums.squared_lse / 9

    def gradients(function):
        return jax.jit(lambda: jax.vjp(function, logits, bias)[1]((cotangent, 3.0, 0.5)))()

    (dlogits, dbias), (expected, _) = gradients(ours), gradients(plain)
    assert_close(dlogits, expected)
    assert not np.any(dlogits[~mask]) and not np.any(dbias)


def test_the_selection_bias_moves_against_the_load():
    counts = np.array([[9, 3, 0, 0], [7, 7, 7, 7]])
    bias = te.update_selection_bias(jnp.ones((2, 4)), counts, 0.25)
    assert bias.tolist() == [[0.75, 1, 1.25, 1.25], [1, 1, 1, 1]]


def test_a_bias_of_16_bits_keeps_its_steps():
    bias = jnp.full(4, 0.75, jnp.bfloat16)
    for _ in range(100):
        bias = te.update_selection_bias(bias, jnp.array([9, 1, 9, 1]), 1e-3)
    np.testing.assert_allclose(bias, [0.65, 0.85, 0.65, 0.85], atol=1e-5)


@pytest.mark.parametrize("least", [0, 2**24, 2**31 - 3])
def test_the_steps_sign_is_exact_for_any_counts(least):
    counts = least + np.random.default_rng(0).integers(3, size=(200, 3))
    expected = np.sign(counts.sum(1, keepdims=True) - 3 * counts)
    for given in jnp.int32(counts), jnp.uint32(counts), counts + 2**40:
        np.testing.assert_array_equal(te.update_selection_bias(0.0 * counts, given, 1), expected)


def test_settings_may_be_scalars_of_jax():
    router = Router(top_k=2, scale=jnp.float32(2.5), normalize=jnp.bool_(True))
    assert {router} == {Router(top_k=2, scale=2.5)}
