"""The path for a few tokens: when it is taken, and that it gives the layer's results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.layer import oracle
from tests.layer.cases import Case, each, normal, random_params, separated
from tests.serving.cases import expanded
from tests.support import assert_close, lower_for, run_dirty

gpu, memcheck = pytest.mark.gpu, pytest.mark.memcheck
every_format = pytest.mark.parametrize("format", [None, "fp8", "mxfp4", "int4"])

CONFIG = te.MoEConfig(
    num_experts=8, hidden_size=96, expert_size=32, router=te.RouterConfig(top_k=2)
)


def quantized(experts, format, gated):
    if format is None:
        return experts
    round_to = functools.partial(te.quantize, format=format)
    is_pair = isinstance(experts.wi, tuple)
    wi = tuple(map(round_to, experts.wi)) if is_pair else round_to(experts.wi, gated=gated)
    return dataclasses.replace(experts, wi=wi, wo=round_to(experts.wo))


def steps(function, *args):
    return [call.step for call in te.explain(function, *args, platform="cuda").calls]


def layer_and_types(config=CONFIG, tokens=2, dtype=jnp.bfloat16, format=None, **options):
    def make():
        params = te.init_moe(jax.random.key(0), config)
        return te.quantize_experts(params, config, format=format) if format else params

    x = jax.ShapeDtypeStruct((tokens, config.hidden_size), dtype)
    return functools.partial(te.moe, config=config, **options), x, jax.eval_shape(make)


@every_format
def test_explain_names_it_and_the_program_is_one_call(format, cuda_library):
    layer = layer_and_types(format=format)
    (call,) = te.explain(*layer, platform="cuda").calls
    assert (call.step, call.kernel, call.graph_safe) == ("few_tokens_layer", "few_tokens", True)
    assert lower_for("cuda", *layer).count("custom_call") == 1
    assert te.explain(*layer, platform="cpu").calls[0].step == "route"


@each("format, most", plain=(None, 16), fp8=("fp8", 128), four_bit=("mxfp4", 2048))
def test_the_shapes_choose_it(format, most, cuda_library):
    assert steps(*layer_and_types(tokens=most, format=format))[-1].startswith("few_tokens")
    assert "sort_slots" in steps(*layer_and_types(tokens=most + 1, format=format))


@each(
    given_ids={"expert_ids": np.zeros((2, 2), np.int32)},
    expert_scale={"config": dataclasses.replace(CONFIG, use_expert_scale=True)},
    many_tokens={"tokens": 97, "format": "int4"},
    six_experts={"config": dataclasses.replace(CONFIG, num_experts=6)},
)
def test_the_experts_take_it_where_the_router_cannot(case, cuda_library):
    assert steps(*layer_and_types(**case)) == ["route", "few_tokens_experts"]


def test_what_takes_the_general_path(cuda_library):
    layer, x, params = layer_and_types()
    general = steps(*layer_and_types(dtype=jnp.float32))
    assert general[:2] == ["route", "sort_slots"]
    assert steps(jax.grad(lambda *a: layer(*a)[0].sum()), x, params)[: len(general)] == general
    config = te.config
    for option in (
        config.compute_capability("8.0"),
        config.grouped_gemm_backend("v2_portable"),
        config.batch_invariant(True),
    ):
        with option:
            assert steps(layer, x, params)[-len(general) :] == general


def test_a_vmap_and_a_scan_keep_it(cuda_library):
    layer, x, params = layer_and_types()
    xs = jax.ShapeDtypeStruct((3, *x.shape), x.dtype)
    assert steps(jax.vmap(layer, (0, None)), xs, params) == ["route", "few_tokens_experts"]
    scanned = lambda xs, params: jax.lax.map(lambda x: layer(x, params), xs)  # noqa: E731
    assert "te_few_tokens_layer" in lower_for("cuda", scanned, xs, params)


@each(
    "parallel, name",
    data=(None, "layer"),
    replicated=(te.ExpertParallel(replicated_tokens=True), "experts"),
    tensor=(te.ExpertParallel(axis=None, tensor_axes="ep"), "experts"),
)
def test_each_device_of_a_mesh_takes_it(parallel, name, cuda_library):
    config = dataclasses.replace(CONFIG, expert_size=64, separate_gate=True)
    mesh = jax.make_mesh((2,), ("ep",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        layer = layer_and_types(config, format="int4", parallel=parallel)
        assert steps(*layer)[-1] == f"few_tokens_{name}"
        assert f"te_few_tokens_{name}" in lower_for("cuda", *layer)


def check_experts(case, format, ids=None):
    x, ids, weights, params, dy = case.operands(ids)
    stored = separated(params) if case.separate_gate else params
    stored = quantized(stored, format, oracle.is_gated(case.activation))
    run = jax.jit(functools.partial(te.experts, quantization=case.quantization, **case.options))
    assert steps(run, x, ids, weights, stored) == ["few_tokens_experts"]
    all_used = np.arange(ids.size, dtype=ids.dtype).reshape(ids.shape) % case.num_experts
    dirty = x, all_used, weights, stored
    y = run_dirty(run, x, ids, weights, stored, dirty_args=dirty)
    np.testing.assert_array_equal(y, run(x, ids, weights, stored))

    plain = jax.device_get(expanded(stored, np.float32 if format == "fp8" else x.dtype))
    wi = np.concatenate(plain.wi, -1) if case.separate_gate else plain.wi
    params = dataclasses.replace(params, wi=wi, wo=plain.wo)
    expected = oracle.experts(x, ids, weights, params, dy, **case.options)["y"]
    is_fp8 = "fp8" in (format, case.quantization)
    assert_close(y, expected, tolerance=0.08 if is_fp8 else None)
    errors = np.linalg.norm(oracle.wide(y) - expected, axis=1)
    assert (errors <= (0.2 if is_fp8 else 0.03) * np.linalg.norm(expected, axis=1)).all()


FEW = Case(tokens=11, num_experts=9, hidden_size=352, expert_size=160)


@gpu
@memcheck
@every_format
@each(
    plain={},
    biases={"bias": True, "activation": "clamped_swiglu", "separate_gate": True},
    float16={"dtype": "float16", "bias": True, "activation": "geglu", "weight_input": True},
    ungated={"activation": "gelu", "bias": True, "tokens": 1, "top_k": 11},
    long={"hidden_size": 2336, "expert_size": 1056, "num_experts": 3, "tokens": 4},
    many_experts={"num_experts": 700, "tokens": 900, "hidden_size": 64, "expert_size": 32},
)
def test_the_experts(format, case):
    check_experts(dataclasses.replace(FEW, **case), format)


@gpu
@memcheck
@each(
    "format, tokens",
    medium_fp8=("fp8", 50),
    medium_mxfp4=("mxfp4", 50),
    medium_int4=("int4", 50),
    high_mxfp4=("mxfp4", 110),
    high_int4=("int4", 110),
    tall_mxfp4=("mxfp4", 1300),
    tall_int4=("int4", 200),
)
def test_taller_tiles(format, tokens):
    check_experts(dataclasses.replace(FEW, tokens=tokens, bias=True), format)


@gpu
@memcheck
@pytest.mark.parametrize("sm_margin", [0, 100])
@each("experts", high=60, tall=40)
def test_persistent_blocks_take_several_tiles_of_each_product(experts, sm_margin):
    case = Case(tokens=800, top_k=4, num_experts=experts, hidden_size=1056, expert_size=416)
    with te.config.sm_margin(sm_margin):
        check_experts(case, "mxfp4")


@gpu
@memcheck
@each(
    odd_sizes={"hidden_size": 136, "expert_size": 72, "bias": True},
    rounded_in_the_call={"hidden_size": 136, "expert_size": 72, "quantization": "fp8"},
    relu={"activation": "relu"},
    squared_relu={"activation": "squared_relu"},
)
def test_plain_weights(case):
    check_experts(dataclasses.replace(FEW, **case), None)


@gpu
@memcheck
@pytest.mark.parametrize("id", [-1, 3, 2**31 - 1])
def test_every_slot_has_one_id(id):
    case = dataclasses.replace(FEW, tokens=12)
    check_experts(case, None, np.full((case.tokens, case.top_k), id, np.int32))


_GROUPS = te.RouterConfig(top_k=6, score="sigmoid", scale=2.5, num_groups=4, top_groups=2)
_BIASES = {"use_router_bias": True, "use_selection_bias": True, "use_expert_bias": True}


@gpu
@memcheck
@pytest.mark.parametrize("tokens", [(1,), (2, 4), (3, 7)])
@each(
    "changes, dtype, param_dtype",
    softmax=({"num_experts": 128, "hidden_size": 2080}, "bfloat16", "bfloat16"),
    groups=({"num_experts": 60, "router": _GROUPS, **_BIASES}, "bfloat16", "float32"),
    widest=({"num_experts": 512, "router": te.RouterConfig(top_k=64)}, "float16", "float16"),
    unnormalized=(
        {
            "router": te.RouterConfig(top_k=2, score="sqrtsoftplus", normalize=False),
            "num_experts": 12,
            "weight_input": True,
            "balance_per_sequence": True,
            "shared_expert_size": 32,
            "needs_router_input": True,
        },
        "float16",
        "float32",
    ),
)
def test_the_layer_agrees_with_the_cpus(tokens, changes, dtype, param_dtype):
    config = dataclasses.replace(CONFIG, **changes)
    params = random_params(config, param_dtype)
    x = (normal(*tokens, config.hidden_size) * 3 / config.hidden_size**0.5).astype(dtype)
    mask = np.arange(x[..., 0].size).reshape(tokens) != 2
    x[~mask] = np.nan

    @jax.jit
    def layer(x, params):
        seen = -x if config.needs_router_input else None
        return te.moe(x, params, config, mask=mask, router_input=seen, return_routing=True)

    assert steps(layer, x, params) == ["few_tokens_layer"]
    y, stats = run_dirty(layer, x, params)
    expected, their_stats = layer(*jax.device_put((x, params), jax.devices("cpu")[0]))
    assert_close(y, expected, tolerance=1e-2 if dtype == "bfloat16" else 2e-3)
    assert_close(stats, their_stats, "float32")
