"""The kernel that runs is the one that `explain` names, chosen on the shard's shape."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from te_jax._src.core import native
from te_jax._src.gemm.ffi import product_scratch
from tests.layer.cases import PLAIN, each, normal, random_params
from tests.support import cuda_graph

PRODUCTS = ("grouped_", "experts_")
# The first that matches a launch names it.
LAUNCHES = {
    "fused": r"ProductKernel<.*(UpEpilogue|DownGradEpilogue|Gathered)",
    "wgmma_fp8": r"ProductKernel<.*MathFp8",
    "wgmma": r"ProductKernel<",
    "portable": r"GroupedGemmKernel|WeightGradKernel",
}


def product(k=64, n=32, dtype="bfloat16", **options):
    def function(x, w):
        return te.grouped_gemm(x, w, jnp.array([5, 0, 20, 7]), **options)

    return function, (normal(32, k, dtype=dtype), normal(4, k, n, dtype=dtype))


def layer(dtype="bfloat16", **changes):
    config = dataclasses.replace(PLAIN, **changes)
    inputs = normal(32, config.hidden_size, dtype=dtype), random_params(config, dtype)
    return lambda x, params: te.moe(x, params, config)[0], inputs


@pytest.mark.gpu
@each(
    wgmma=functools.partial(product),
    odd_k=functools.partial(product, k=60),
    odd_n=functools.partial(product, n=36),
    float32=functools.partial(product, dtype="float32"),
    fp8=functools.partial(product, quantization="fp8"),
    fp8_odd_n=functools.partial(product, n=36, quantization="fp8"),
    layer=functools.partial(layer),
    half_of_wi_too_narrow=functools.partial(layer, expert_size=4),
    odd_hidden_size=functools.partial(layer, hidden_size=12),
    fp8_layer=functools.partial(layer, expert_size=16, quantization="fp8"),
    unfused_fp8_layer=functools.partial(layer, quantization="fp8"),
)
def test_the_kernel_launched_is_the_one_that_explain_names(case):
    function, inputs = case()

    def step(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(y)

    named = [
        call.kernel for call in te.explain(step, *inputs).calls if call.step.startswith(PRODUCTS)
    ]
    _, launches = cuda_graph.launches(cuda_graph.compile_for_graphs(step, *inputs), *inputs)
    matches = (
        [k for k, pattern in LAUNCHES.items() if re.search(pattern, launch.kernel)]
        for launch in launches
    )
    assert sorted(match[0] for match in matches if match) == sorted(named), launches


@pytest.mark.gpu
def test_the_native_library_raises_where_it_cannot_run_what_it_is_told():
    _, (x, w) = product(k=60)
    results = [jax.ShapeDtypeStruct((32, 32), x.dtype), product_scratch(4)]
    absent = np.zeros(0, np.int32), np.zeros(0, x.dtype)
    call = native.ffi_call("te_grouped_gemm_v2", results)
    options = {"portable": False, "sm_margin": np.int32(0), "transpose_rhs": False}
    with pytest.raises(Exception, match="the wgmma kernel needs"):
        jax.block_until_ready(call(x, w, np.int32([5, 0, 20, 7]), *absent, **options))


@pytest.mark.usefixtures("cuda_library")
@each(
    "axis_type, n, kernel, is_certain",
    explicit=(AxisType.Explicit, 16, "portable", True),
    auto=(AxisType.Auto, 16, "wgmma", False),
    auto_with_room=(AxisType.Auto, 64, "wgmma", True),
)
def test_explain_says_when_it_cannot_know_the_shard(axis_type, n, kernel, is_certain):
    function, (x, w) = product(n=n)
    mesh = jax.sharding.AbstractMesh((4,), ("model",), (axis_type,))
    w = jax.ShapeDtypeStruct(
        w.shape, w.dtype, sharding=jax.NamedSharding(mesh, P(None, None, "model"))
    )
    with te.config.compute_capability("9.0"), jax.sharding.use_abstract_mesh(mesh):
        (call,) = te.explain(function, x, w, platform="cuda").calls
    assert call.kernel == kernel
    assert ("not certain" in call.reason) != is_certain


@pytest.mark.usefixtures("cuda_library")
@each("k, portable", any_size=("k", "true"), multiple_of_8=("8*k", "false"))
def test_a_symbolic_size_takes_wgmma_only_if_it_is_sure_to_fit(k, portable):
    function, inputs = product()
    shapes = jax.export.symbolic_args_specs(inputs, (f"_, {k}", f"_, {k}, _"))
    with te.config.compute_capability("9.0"):
        options = {"platforms": ["cuda"], "disabled_checks": te.export_checks()}
        exported = jax.export.export(jax.jit(function), **options)(*shapes)
    assert f"portable = {portable}" in exported.mlir_module()
