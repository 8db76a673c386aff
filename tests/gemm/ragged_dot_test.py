"""The option `replace_ragged_dot`."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.gemm.cases import Case, assert_exact
from tests.support import assert_close, lower_for, run_python

pytestmark = pytest.mark.usefixtures("cuda_library")

CASE = Case(32, 16, 64, (9, 0, 14, 6))
X, W, _, DY = CASE.operands()
SIZES = np.int32(CASE.sizes)
EXPECTED = list(CASE.answers(X, W, None, DY).values())[:3]


def product(x, w):
    return jax.lax.ragged_dot(x, w, SIZES)


SOURCE = f"ragged_dot_test.py:{inspect.getsourcelines(product)[1] + 1}"


def step(x, w, dy):
    y, pullback = jax.vjp(product, x, w)
    return [y, *pullback(dy)]


@pytest.fixture
def replaced():
    with te.config.replace_ragged_dot(True):
        yield


def test_values_and_gradients_keep_our_contract(replaced):
    # JAX's own lowering would spread the NaN in the empty group's weights to every row.
    assert_exact(jax.jit(step)(X, W, DY), EXPECTED)
    assert_exact(product(X, W), EXPECTED[0])


def test_explain_and_lowering_agree(replaced):
    with te.config.compute_capability("9.0"):
        calls = te.explain(step, X, W, DY, platform="cuda").calls
    assert [(c.op, c.kernel, c.source) for c in calls] == [("ragged_dot", "wgmma", SOURCE)] * 3
    targets = re.findall(r"@(te_\w+)_r\d+", lower_for("cuda", step, X, W, DY))
    assert sorted(targets) == ["te_grouped_gemm_v2"] * 2 + ["te_grouped_weight_grad_v2"]


def test_enforcement_names_the_line(replaced):
    message = f"ragged_dot at .*{SOURCE}: enforce_v2_grouped_gemm.*the platform is cpu"
    with te.config.enforce_v2_grouped_gemm(True), pytest.raises(RuntimeError, match=message):
        lower_for("cpu", product, X, W)


def test_each_stage_of_a_vmap_keeps_its_own_weights(replaced):
    def stages(x, w, dy, sizes):
        y, pullback = jax.vjp(lambda x, w: jax.vmap(jax.lax.ragged_dot)(x, w, sizes), x, w)
        return [y, *pullback(dy)]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("stage",))
    with jax.set_mesh(mesh):
        arrays = [np.stack([a, -a, a, a]) for a in (X, W, DY)] + [np.stack([SIZES] * 4)]
        inputs = jax.device_put(arrays, P("stage"))
        assert [call.backend for call in te.explain(stages, *inputs).calls] == ["cpu"] * 3
        compiled = jax.jit(stages).lower(*inputs).compile()
        assert_exact(compiled(*inputs), [np.stack([a] * 4) for a in EXPECTED])
    assert "all-gather" not in compiled.as_text()


def test_a_batched_weight_gradient_takes_an_explicit_sharding(replaced):
    numbers = jax.lax.RaggedDotDimensionNumbers((((1,), (1,)), ((0,), (0,))), [1], [])
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("stage",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        inputs = jax.device_put([np.stack([a, a]) for a in (X, DY, SIZES)], P("stage"))
        dw = jax.lax.ragged_dot_general(*inputs, numbers, out_sharding=P(None, "stage"))
    assert_exact(dw, np.stack([EXPECTED[2]] * 2, axis=1))


def batched_twice(x, w):
    numbers = jax.lax.RaggedDotDimensionNumbers((((3,), (3,)), ((0, 1), (0, 1))), [2], [2])
    return jax.lax.ragged_dot_general(x[None, None], w[None, None], SIZES[None, None], numbers)


def cast_to(lhs_dtype, rhs_dtype):
    return lambda x, w: product(x.astype(lhs_dtype), w.astype(rhs_dtype))


@pytest.mark.parametrize(
    "function",
    [
        batched_twice,
        cast_to(jnp.int8, jnp.int8),
        cast_to(jnp.bfloat16, jnp.int8),
        cast_to(jnp.int32, jnp.float32),
        cast_to(jnp.bfloat16, jnp.float8_e4m3fn),
    ],
)
def test_other_forms_keep_jaxs_lowering_and_are_seen(function, monkeypatch):
    monkeypatch.setattr("te_jax._src.core.call._warned", set())
    original = lower_for("cuda", function, X, W)
    with te.config.replace_ragged_dot(True):
        with pytest.warns(RuntimeWarning, match="falls back to the jax backend"):
            assert lower_for("cuda", function, X, W) == original
        (call,) = te.explain(function, X, W, platform="cuda").calls
        assert (call.backend, call.refused) == ("jax", False)
        with te.config.enforce_v2_grouped_gemm(True):
            assert te.explain(function, X, W, platform="cuda").calls[0].refused
            with pytest.raises(RuntimeError, match="the problem is unsupported"):
                lower_for("cuda", function, X, W)


@pytest.mark.parametrize(("operand", "cotangent"), [(1e-3, 3e4), (30, 1e-8)])
def test_float32_cotangents_are_not_rounded_to_float16(operand, cotangent, on_cpu):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(0, operand, a.shape).astype(np.float16) for a in (X, W))
    dy = rng.normal(0, cotangent, DY.shape).astype(np.float32)

    @jax.jit
    def gradients(x, w):
        _, pullback = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w, SIZES, None, np.float32), x, w)
        return pullback(dy)

    expected = gradients(x, w)
    with te.config.replace_ragged_dot(True):
        assert_close(gradients(x, w), expected, tolerance=2e-3)


def test_the_option_takes_effect_on_a_cached_function():
    function = jax.jit(product)
    assert "te_grouped" not in function.lower(X, W).as_text()
    with te.config.replace_ragged_dot(True):
        assert "te_grouped" in function.lower(X, W).as_text()
    assert "te_grouped" not in function.lower(X, W).as_text()


def test_with_the_option_off_jax_is_untouched():
    result = run_python("""
import jax, numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

def lowered():
    jax.clear_caches()
    mesh = AbstractMesh((2,), ("x",), (AxisType.Auto,))
    x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=NamedSharding(mesh, PartitionSpec("x")))
    traced = jax.jit(jax.lax.ragged_dot).trace(x, np.ones((2, 4, 4), "f"), np.int32([3, 5]))
    return [traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda", "tpu")]

def rules():
    by_platform = jax._src.interpreters.mlir._platform_specific_lowerings
    return [by_platform[p].get(jax._src.lax.lax.ragged_dot_general_p) for p in ("cpu", "cuda")]

before, jaxs_rules = lowered(), rules()
import te_jax
assert rules() == jaxs_rules
with te_jax.config.replace_ragged_dot(True):
    assert rules() != jaxs_rules
with te_jax.config.enforce_v2_grouped_gemm(True):
    assert lowered() == before
""")
    assert result.returncode == 0, result.stderr
    assert te.explain(step, X, W, DY).calls == ()


def test_the_environment_variable_alone_turns_it_on():
    program = """
import jax, numpy as np, te_jax
operands = np.ones((8, 4), "f"), np.ones((2, 4, 4), "f"), np.int32([3, 5])
print(jax.jit(jax.lax.ragged_dot).lower(*operands).as_text())
"""
    result = run_python(program, env={"TE_JAX_REPLACE_RAGGED_DOT": "1", "JAX_PLATFORMS": "cpu"})
    assert "te_grouped" in result.stdout, result.stderr


def test_out_sharding_on_an_explicit_mesh(replaced):
    mesh = jax.make_mesh((8,), ("n",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    function = jax.jit(lambda x, w: jax.lax.ragged_dot(x, w, SIZES, out_sharding=P(None, "n")))
    with jax.set_mesh(mesh):
        w = jax.device_put(W, P(None, None, "n"))
        compiled = function.lower(X, w).compile()
    assert "all-gather" not in compiled.as_text()
    assert_exact(compiled(X, w), EXPECTED[0])


@pytest.mark.parametrize("kind", ["auto", "shard_map"])
def test_sharded_weights_are_not_gathered(kind, replaced):
    mesh = jax.make_mesh((8,), ("n",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = P(), P(None, None, "n"), P(None, "n")
    function = step
    if kind == "shard_map":
        function = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=[specs[2], *specs[:2]])
    args = jax.device_put((X, W, DY), tuple(NamedSharding(mesh, spec) for spec in specs))
    compiled = jax.jit(function).lower(*args).compile()
    assert compiled.as_text().count('custom_call_target="te_') == 3
    assert "all-gather" not in compiled.as_text()
    assert_exact(compiled(*args), EXPECTED)
