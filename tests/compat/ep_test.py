"""compat's expert-parallel functions, on a mesh of two data groups of two ranks."""

import collections
import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import te_jax as te
from te_jax.compat.cpp_extensions.ep import get_ep_config
from te_jax.compat.ep import EpLayerConfig, ep_bootstrap, ep_combine, ep_dispatch, ep_finalize
from te_jax.compat.moe import moe
from te_jax.compat.router import fused_moe_aux_loss, fused_topk_with_score_function
from te_jax.compat.sharding import MeshResource, global_shard_guard
from tests.compat.modes import MODES, in_mode
from tests.support import assert_close

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:`with mesh.` context manager:DeprecationWarning"),
]

RANKS, EXPERTS, TOP_K, TOKENS, HIDDEN = 4, 4, 2, 6, 8
RNG = np.random.default_rng(0)
X = RNG.normal(size=(RANKS, TOKENS, HIDDEN)).astype(np.float32)
WEIGHTS = RNG.uniform(0.1, 1, size=(RANKS, TOKENS, TOP_K)).astype(np.float32)
IDS = np.argsort(RNG.normal([-1, 0, 0, 1], size=(RANKS, TOKENS, EXPERTS)))[..., :TOP_K]
IDS[1, 2, 0] = -1


@contextlib.contextmanager
def bootstrap(capacity, style="with mesh", **options):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("dp", "ep"), axis_types=(kind, kind))
    resource = MeshResource(dp_resource="dp", ep_resource="ep")
    with mesh if style == "with mesh" else jax.set_mesh(mesh), global_shard_guard(resource):
        ep_bootstrap(None, None, EXPERTS, TOKENS, capacity, HIDDEN, **options)
        try:
            yield
        finally:
            ep_finalize()


def receive(rank, alignment):
    """The slots (sender, token, k) that a rank is sent, with None for padding, and the sizes."""
    first_sender, local = rank // 2 * 2, rank % 2
    slots, sizes = [], []
    for expert in 2 * local, 2 * local + 1:
        own = [tuple(s) for s in np.argwhere(expert == IDS) if 0 <= s[0] - first_sender < 2]
        own += [None] * (-len(own) % max(alignment, 1))
        slots += own
        sizes.append(len(own))
    return slots, sizes


def round_trip(x, weights, alignment, capacity):
    cfg = EpLayerConfig(TOP_K, alignment)
    rows, row_weights, handle, counts, total = ep_dispatch(cfg, IDS, x, weights, capacity)
    y = ep_combine(cfg, handle, counts, rows * row_weights[..., None], (RANKS, TOKENS))
    return y.sum(), (y, rows, row_weights, counts, total)


@pytest.mark.parametrize(
    ("style", "alignment", "capacity"),
    [("with mesh", 4, 24), ("explicit", 0, 24), ("auto", 4, 12)],
)
def test_layout_overflow_and_gradients(style, alignment, capacity):
    overflows = capacity < 24
    with bootstrap(capacity, style, drop_on_overflow=overflows):
        assert (get_ep_config().num_ep_groups, get_ep_config().num_local_experts) == (2, 2)
        assert (get_ep_config().world_size, get_ep_config().rank) == (RANKS, 0)
        step = jax.jit(jax.grad(round_trip, (0, 1), has_aux=True), static_argnums=(2, 3))
        results = jax.device_get(step(X, WEIGHTS, alignment, capacity))
    (dx, dweights), (y, rows, row_weights, counts, total) = results

    kept = np.zeros(IDS.shape, bool)
    for rank in range(RANKS):
        slots, sizes = receive(rank, alignment)
        assert total[rank].tolist() == [sum(sizes)]
        assert np.cumsum(counts[rank]).tolist() == np.minimum(np.cumsum(sizes), capacity).tolist()
        for row, slot in enumerate((slots + [None] * capacity)[:capacity]):
            np.testing.assert_array_equal(rows[rank, row], X[slot[:2]] if slot else 0)
            assert row_weights[rank, row] == (WEIGHTS[slot] if slot else 0)
            if slot:
                kept[slot] = True
    assert (kept.sum() < (IDS >= 0).sum()) == overflows
    weight = (WEIGHTS * kept).sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(y, X * weight, atol=1e-6)
    np.testing.assert_allclose(dx, np.broadcast_to(weight, X.shape), atol=1e-6)
    np.testing.assert_allclose(dweights, X.sum(axis=-1, keepdims=True) * kept, atol=1e-5)


def test_overflow_is_an_error_unless_dropping_was_asked_for():
    needed = max(sum(receive(rank, 0)[1]) for rank in range(RANKS))
    message = f"A rank needs {needed} rows, .* drop_on_overflow=True"
    with bootstrap(needed - 1), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(ep_dispatch(EpLayerConfig(TOP_K), IDS, X, WEIGHTS, needed - 1))
    with bootstrap(needed):
        jax.block_until_ready(ep_dispatch(EpLayerConfig(TOP_K), IDS, X, WEIGHTS, needed))


def test_tokens_cross_the_mesh_once_each_way():
    with bootstrap(24):
        step = jax.jit(round_trip, static_argnums=(2, 3))
        hlo = step.lower(X, WEIGHTS, 4, 24).compile().as_text()
    exchanges = re.findall(r"= (.*) all-to-all\(", hlo)
    assert sum(f",{HIDDEN}]" in shapes for shapes in exchanges) == 2


def test_misuse_names_the_cause():
    cfg = EpLayerConfig(TOP_K)
    with pytest.raises(RuntimeError, match="call ep_bootstrap first"):
        ep_dispatch(cfg, IDS, X, WEIGHTS, 24)
    with pytest.raises(RuntimeError, match="enter global_shard_guard"):
        ep_bootstrap(RANKS, 0, EXPERTS, TOKENS, 24, HIDDEN)
    with (
        global_shard_guard(MeshResource(ep_resource="ep")),
        pytest.raises(ValueError, match="mesh"),
    ):
        ep_bootstrap(RANKS, 0, EXPERTS, TOKENS, 24, HIDDEN)
    with bootstrap(24):
        for call, message in [
            (lambda: ep_bootstrap(RANKS, 0, 3, TOKENS, 24, HIDDEN), "3 experts do not divide"),
            (lambda: ep_dispatch(cfg, IDS[:3], X[:3], WEIGHTS[:3], 24), "multiple of the 4 ranks"),
            (lambda: ep_dispatch(EpLayerConfig(1), IDS, X, WEIGHTS, 24), r"\[\.\.\., 1\]"),
            (lambda: ep_dispatch(cfg, IDS, X[:, :3], WEIGHTS, 24), "prepared for 24 tokens"),
            (lambda: ep_dispatch(cfg, IDS, X, WEIGHTS, 32), "ep_bootstrap was given 24"),
            (lambda: ep_bootstrap(RANKS, 0, 2**26, TOKENS, 24, HIDDEN), "between 1 and 16,384"),
            (lambda: ep_bootstrap(RANKS, 0, 4, TOKENS, 2**31, HIDDEN), "per_rank must be between"),
            (lambda: EpLayerConfig(65), "top_k must be between 1 and 64"),
            (lambda: ep_dispatch(EpLayerConfig(2, 2**30), IDS, X, WEIGHTS, 24), "their padding"),
        ]:
            with pytest.raises(ValueError, match=message):
                jax.eval_shape(call)


@pytest.mark.parametrize("style", ["with mesh", "auto", "explicit"])
def test_bad_ids_are_refused_where_they_can_be_seen(style):
    bad, message = IDS.copy(), r"topk_idx\[3, 1, 0\] is 4, but must be -1 or in \[0, 4\)"
    bad[3, 1, 0] = EXPERTS

    def dispatch(ids):
        return ep_dispatch(EpLayerConfig(TOP_K), ids, X, WEIGHTS, 24)

    with bootstrap(24, style):
        for ids in bad, bad.tolist():
            with pytest.raises(ValueError, match=message):
                dispatch(ids)
        with te.config.check_values(True), pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.block_until_ready(jax.jit(dispatch)(bad))


MOE_SHAPES = [(HIDDEN, 4), (4, HIDDEN, 12), (4, 6, HIDDEN), (4, 6), (4, 6), (4, HIDDEN)]
MOE_WEIGHTS = [RNG.normal(0, 0.4, shape).astype(np.float32) for shape in MOE_SHAPES]
compat_moe = functools.partial(moe, num_experts=EXPERTS, num_experts_per_tok=TOP_K)
WITH_FSDP = MeshResource(fsdp_resource="dp", ep_resource="ep")


def dense_moe(x, gate, wi, wo, gate_bias, up_bias, out_bias, *, activation_type, **routing):
    """Every token through every expert."""
    tokens = x.reshape(-1, HIDDEN)
    route = functools.partial(fused_topk_with_score_function, tokens @ gate, TOP_K, **routing)
    probs, chosen = route()
    gate, up = jnp.split(jnp.einsum("th,ehf->tef", tokens, wi), 2, axis=-1)
    hidden = getattr(jax.nn, activation_type)(gate + gate_bias) * (up + up_bias)
    y = jnp.einsum("te,teh->th", probs, jnp.einsum("tef,efh->teh", hidden, wo) + out_bias)
    aux = fused_moe_aux_loss(route(compute_aux_scores=True)[0], chosen.sum(0), TOP_K, 0.5)
    counts = chosen.reshape(2, -1, EXPERTS).sum(axis=1).reshape(RANKS, 2)
    return y.reshape(x.shape), aux, (-(-counts // 256) * 256).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("score", "resource"), [("sigmoid", None), ("sqrtsoftplus", WITH_FSDP)])
def test_moe_and_its_gradients(score, resource):
    # The bias keeps every token from expert 1, so that the ranks receive different totals.
    bias = np.array([0, -4, 0, 0.1], np.float32)
    options = {"activation_type": "relu", "score_function": score, "expert_bias": bias}

    def run(block):
        def loss(arrays):
            y, aux, total = block(*arrays, **options)
            return jnp.sum(y**2) + aux, (y, aux, total)

        return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))([X, *MOE_WEIGHTS]))

    with bootstrap(128):
        actual = run(functools.partial(compat_moe, aux_loss_coeff=0.5, mesh_resource=resource))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)
    jax.tree.map(close, actual, run(dense_moe))


@pytest.mark.parametrize(("style", "drop"), [("explicit", False), ("with mesh", True)])
def test_moe_drops_only_if_bootstrapped_to(style, drop):
    # Equal tokens choose experts 0 and 1, so one rank of each group needs 256 rows.
    x, gate = np.ones((RANKS, 64, HIDDEN), np.float32), np.zeros((HIDDEN, EXPERTS), np.float32)
    with bootstrap(128, style, drop_on_overflow=drop):
        y, aux, total = compat_moe(
            x, gate, *MOE_WEIGHTS[1:3], recv_capacity_per_rank=128, use_cudnn_fusion=False
        )
    assert aux is None
    assert np.asarray(total).tolist() == [[256], [0], [256], [0]]
    assert np.asarray(y).any(axis=-1).sum() == (128 if drop else 256)


@pytest.mark.parametrize("style", ["with mesh", "explicit"])
def test_float32_parameters_get_float32_gradients_from_16_bit_tokens(style):
    def loss(weights):
        return compat_moe(X.astype(jnp.bfloat16), *weights)[0].astype(np.float32).sum()

    with bootstrap(128, style):
        gradients = jax.device_get(jax.jit(jax.grad(loss))(MOE_WEIGHTS))
    for gradient in gradients:
        assert (gradient != gradient.astype(jnp.bfloat16).astype(np.float32)).any()


def test_a_small_aux_loss_trains_the_router_from_float16_tokens():
    x = RNG.normal(size=(RANKS, 4096, HIDDEN)).astype(np.float16)
    gate = MOE_WEIGHTS[0].astype(np.float16).astype(np.float32)

    def loss(gate, x):
        return compat_moe(x, gate, *MOE_WEIGHTS[1:3], aux_loss_coeff=1e-4)[1]

    with bootstrap(128):
        step = jax.jit(jax.grad(loss))
        assert_close(step(gate, x), step(gate, x.astype(np.float32)), tolerance=0.02)


def sum_of_squares(**options):
    def loss(x, weights):
        return jnp.sum(jnp.square(compat_moe(x, *weights, **options)[0].astype(np.float32)))

    return loss


def test_fsdp_scatters_the_weights_gradients():
    step = jax.jit(jax.grad(sum_of_squares(mesh_resource=WITH_FSDP), 1))
    with bootstrap(128, "auto"):
        compiled = step.lower(X, MOE_WEIGHTS[:3]).compile()
        _, dwi, dwo = compiled(X, MOE_WEIGHTS[:3])
    assert [w.sharding.shard_shape(w.shape) for w in (dwi, dwo)] == [(2, 4, 12), (2, 6, 4)]
    reduced = " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", compiled.as_text()))
    assert "f32[8,4]" in reduced or "f32[4,8]" in reduced  # The router's
    assert not re.search(r"\[\d+,\d+,\d+\]", reduced)


@pytest.mark.parametrize(
    ("saved", "again"),
    [
        ([], {"experts_up", "grouped_gemm", "ep_send"}),
        (["output"], {"experts_up", "ep_send"}),
        (["output", "gate"], {"ep_send"}),
        (["output", "up", "received"], set()),
    ],
)
def test_a_checkpoint_name_spares_its_step(saved, again):
    loss = sum_of_squares(
        wi_0_checkpoint_name="gate",
        wi_1_checkpoint_name="up",
        wo_checkpoint_name="output",
        dispatch_checkpoint_name="received",
    )

    def steps(function):
        calls = te.explain(jax.value_and_grad(function, (0, 1)), X, MOE_WEIGHTS[:3]).calls
        return collections.Counter(call.step for call in calls)

    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    with bootstrap(128, "auto"):
        repeated = steps(jax.checkpoint(loss, policy=policy)) - steps(loss)
    assert repeated.keys() & {"experts_up", "grouped_gemm", "ep_send"} == again


def test_moe_takes_the_kernels_of_te_moe(cuda_library):
    shapes = (RANKS, TOKENS, 128), (128, EXPERTS), (EXPERTS, 128, 64), (EXPERTS, 32, 128)
    x, *weights = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    router = te.RouterConfig(top_k=TOP_K)
    config = te.MoEConfig(num_experts=EXPERTS, hidden_size=128, expert_size=32, router=router)
    parallel = te.ExpertParallel(data_axes=("dp",), fsdp_axes=("dp",))

    def native(x, weights):
        params = te.MoEParams(router=weights[0], experts=te.ExpertParams(*weights[1:]))
        return te.moe(x, params, config, parallel=parallel)[0].astype(np.float32).sum()

    def kernels(loss):
        calls = te.explain(jax.grad(loss, (0, 1)), x, weights, platform="cuda").calls
        return [(call.step, call.backend, call.kernel) for call in calls]

    with bootstrap(128, "auto"):
        ours = kernels(sum_of_squares(mesh_resource=WITH_FSDP))
        assert ours == kernels(native)
    assert {kernel for _, _, kernel in ours} == {None, "fused", "ragged", "wgmma"}


@pytest.mark.filterwarnings("ignore:.*copies wi in every call")
@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_cudnns_layout_of_wi(style):
    hidden, width = 128, 64
    shapes = (RANKS, 2, hidden), (hidden, 4), (2, 4, hidden, width), (4, width, hidden)
    x, router, (gate, up), wo = (RNG.normal(0, 0.2, shape).astype(np.float32) for shape in shapes)
    wi = np.concatenate([gate, up], axis=-1)
    native = np.concatenate([gate[..., :32], up[..., :32], gate[..., 32:], up[..., 32:]], -1).mT
    with bootstrap(128, style):
        expected = compat_moe(x, router, wi, wo, cudnn_native_weight_layout=False)[0]
        actual = compat_moe(x, router, native, wo, cudnn_native_weight_layout=True)[0]
        np.testing.assert_array_equal(actual, expected)
        with pytest.raises(ValueError, match="wi is square"):
            compat_moe(x, router, wi, wo)


# Under disable_jit, each operation of each rank is compiled alone, which takes minutes.
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "disable_jit"])
def test_strict_and_debug_modes(mode):
    def loss(x, weights):
        y, aux, total = compat_moe(x, *weights, aux_loss_coeff=0.5)
        exchanged, _ = round_trip(x, WEIGHTS, 2, 22)
        return jnp.sum(y**2) + aux + exchanged, total

    step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    with bootstrap(22, "auto"):
        expected = jax.device_get(step(X, MOE_WEIGHTS))
        with in_mode(mode):
            actual = jax.device_get(step(X, MOE_WEIGHTS))
    assert_close(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1], strict=True)


def test_moe_refuses_what_it_would_compute_differently():
    for options, message in [
        ({"quantizer_sets": (object(), object())}, "quantization='fp8'"),
        ({"quant_before_fsdp_ag": True}, "quantization='fp8'"),
        ({"apply_topk_weights_early": True}, "wo_bias unweighted"),
        ({"num_groups": 2, "group_topk": 1}, "softmax after top-k"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            compat_moe(X, *MOE_WEIGHTS, **options)
