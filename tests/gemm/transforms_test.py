"""grouped_gemm under JAX's transformations, against the same function in dense products."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata

import te_jax as te
from te_jax._src.core import native, versions
from tests.support import assert_close, lower_for

pytestmark = pytest.mark.usefixtures("on_cpu")

M, K, N, G = 12, 8, 16, 3
RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape).astype(np.float32) for shape in [(M, K), (G, K, N), (G, N)])
SIZES = np.int32([4, 0, 7])


def ours(x, w, b, sizes=SIZES, offset=None):
    return te.grouped_gemm(x, w, sizes, bias=b, group_offset=offset)


def dense(x, w, b, sizes=SIZES, offset=0):
    group = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1)
    member = jax.nn.one_hot(group - offset, len(w), dtype=x.dtype)
    return jnp.einsum("mg,mk,gkn->mn", member, x, w) + member @ b


def loss(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def grad(f):
    return jax.grad(f, (0, 1, 2))


def norm(f):
    return lambda *args: sum(jnp.square(leaf).sum() for leaf in f(*args))


def jvp(f):
    return lambda *args: jax.jvp(f, args, args)[1]


def assert_same_under(transform, *args):
    actual, expected = jax.jit(lambda *args: [transform(f)(*args) for f in (ours, dense)])(*args)
    assert_close(actual, expected, tolerance=2e-5)


TRANSFORMS = {
    "jvp": jvp,
    "jvp_of_bias_alone": lambda f: lambda x, w, b: jvp(lambda b: f(x, w, b))(b),
    "grad": lambda f: grad(loss(f)),
    "jvp_of_grad": lambda f: jvp(grad(loss(f))),
    "grad_of_jvp": lambda f: grad(jvp(loss(f))),
    "third_order": lambda f: grad(norm(grad(norm(grad(loss(f)))))),
    "hessian": lambda f: jax.hessian(loss(f)),
    "remat": lambda f: grad(loss(jax.checkpoint(f))),
    "linear_transpose": lambda f: (
        lambda x, w, b: jax.linear_transpose(functools.partial(f, x), w, b)(jnp.tile(x, 2))
    ),
    "per_example_grads": lambda f: (
        lambda x, w, b: jax.vmap(grad(loss(f)), (0, None, None))(jnp.stack([x, -2 * x]), w, b)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(name):
    assert_same_under(TRANSFORMS[name], X, W, B)


def test_eager_calls_and_disabled_jit():
    expected = jax.jit(grad(loss(dense)))(X, W, B)
    assert_close(grad(loss(ours))(X, W, B), expected)
    with jax.disable_jit():
        assert_close(grad(loss(ours))(X, W, B), expected)


def test_vmap_over_every_subset_of_arguments():
    args = (X, W, B, np.int32([2, 4, 0, 5]), np.int32(1))
    others = (-2 * X, W + 1, B - 1, np.int32([5, 1, 3, 3]), np.int32(0))
    batches = [np.stack(pair, -1) for pair in zip(args, others, strict=True)]

    def every_subset(f):
        def results(args, batches):
            return [
                jax.vmap(f, axes, axis_size=2)(
                    *(
                        a if axis is None else b
                        for axis, a, b in zip(axes, args, batches, strict=True)
                    )
                )
                for axes in itertools.product([None, -1], repeat=5)
            ]

        return results

    assert_same_under(every_subset, args, batches)


def test_vmap_over_rows_is_one_call():
    text = lower_for("cpu", jax.vmap(ours, (0, None, None)), np.stack([X, X]), W, B)
    assert text.count("@te_grouped_gemm_cpu") == 1
    assert "while" not in text


def test_scan_traces_its_body_once():
    traces = []

    def layers(f):
        def layer(x, parameters):
            traces.append(f)
            return jnp.tanh(f(x, *parameters))[:, :K], None

        return grad(lambda x, w, b: jax.lax.scan(layer, x, (w, b))[0].sum())

    assert_same_under(layers, X, np.stack([W, -W, W]) / 4, np.stack([B, B, -B]))
    assert traces.count(ours) == 1


def test_new_sizes_need_no_new_trace():
    traces = []

    @jax.jit
    def function(sizes):
        traces.append(sizes)
        return ours(X, W, B, sizes)

    for sizes in np.int32([[4, 0, 7], [0, 12, 0]]):
        assert_close(function(sizes), jax.jit(dense)(X, W, B, sizes))
    assert len(traces) == 1


@pytest.mark.parametrize("rows", ["12", "m"])
def test_export(rows):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, {K}"), X.dtype)
    export = jax.export.export(jax.jit(ours), platforms=["cpu"], disabled_checks=te.export_checks())
    function = export(x, W, B).call
    actual, expected = (jax.jit(jax.value_and_grad(loss(f), 1))(X, W, B) for f in (function, dense))
    assert_close(actual, expected)


def test_export_for_several_platforms(cuda_library):
    export = jax.export.export(
        jax.jit(ours),
        platforms=["cpu", "cuda", "tpu"],
        disabled_checks=[
            *te.export_checks(),
            jax.export.DisabledSafetyCheck.custom_call(
                native.target("te_grouped_gemm_v2")
            ),  # For CPU-only builds.
        ],
    )
    with pytest.warns(RuntimeWarning, match="no kernels for the platform tpu"):
        exported = export(X, W, B)
    targets = re.findall(r"@(te_\w+)_r\d+", exported.mlir_module())
    assert sorted(targets) == ["te_grouped_gemm_cpu", "te_grouped_gemm_v2"]
    assert_close(exported.call(X, W, B), jax.jit(dense)(X, W, B))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_plain_call_is_one_custom_call_and_nothing_else(platform, cuda_library):
    x, w, b = (array.astype(jnp.bfloat16) for array in (X, W, B))
    for args in [(x, w, None, SIZES), (x, w, b, SIZES, np.int32([0]))]:
        text = lower_for(platform, ours, *args)
        # Scalar constants and empty arrays, which stand for absent operands, cost nothing.
        work = [
            line for line in text.splitlines() if not re.search(r"tensor<(0x)?[bfi]+\d+>$", line)
        ]
        assert re.findall(r"= stablehlo\.(\w+)", "\n".join(work)) == ["custom_call"]
        assert "transforms_test" not in text


def our_calls(text):
    calls = [line for line in text.splitlines() if "custom_call @te_" in line]
    assert calls
    return calls


def test_metadata_reaches_every_custom_call(cuda_library):
    def function(*args):
        with set_xla_metadata(purpose="experts"):
            return ours(*args)

    calls = our_calls(lower_for("cuda", grad(loss(function)), X, W, B))
    assert len(calls) == 4
    assert all('purpose = "experts"' in call for call in calls)


def computed_on(compute_type):
    return lambda *args: versions.compute_on(compute_type, lambda: ours(*args))


def test_a_stream_reaches_the_custom_call(cuda_library):
    function = computed_on("gpu_stream:collective")
    (call,) = our_calls(lower_for("cuda", function, X, W, B))
    assert '_xla_stream_annotation = "collective"' in call
    (row,) = te.explain(function, X, W, B, platform="cuda").calls
    assert row.stream == "collective"


def test_device_host_never_gets_a_gpu_kernel(cuda_library):
    function = grad(loss(computed_on("device_host")))
    assert all(
        f"{native.target('_cpu')}(" in call
        for call in our_calls(lower_for("cpu", function, X, W, B))
    )
    assert all(row.refused for row in te.explain(function, X, W, B, platform="cuda").calls)
    with pytest.raises(RuntimeError, match=r"transforms_test.py.*device_host.*CPU device"):
        lower_for("cuda", function, X, W, B)
