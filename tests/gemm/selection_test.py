"""Which backend is chosen, what `explain` says of it, and the three guards. No GPU is needed."""

import contextlib
import inspect
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import flagsaver

import te_jax as te
from te_jax._src.core import choice, native
from tests.support import lower_for

pytestmark = pytest.mark.usefixtures("on_cpu", "cuda_library")


@pytest.fixture(autouse=True)
def an_h100_and_no_history(monkeypatch):
    monkeypatch.setattr(choice, "local_gpu", lambda: None)
    monkeypatch.setattr("te_jax._src.core.call._warned", set())
    jax.clear_caches()


def operands(dtype="bfloat16", k=64, n=32):
    shapes = [((16, k), dtype), ((4, k, n), dtype), ((4,), "int32")]
    return [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in shapes]


def model(x, w, sizes, **arguments):
    return te.grouped_gemm(x, w, sizes, **arguments).astype(jnp.float32).sum()


SOURCE = f"selection_test.py:{inspect.getsourcelines(model)[1] + 1}"


@contextlib.contextmanager
def options(**values):
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(getattr(te.config, name)(value))
        yield


def targets(text):
    return re.findall(r"custom_call @(te_\w+)_r\d+\(", text)


@pytest.mark.filterwarnings("ignore:te_jax.*falls back")
@pytest.mark.parametrize(
    ("platform", "problem", "precision", "settings", "backend", "reason"),
    [
        ("cuda", {}, None, {}, "v2", "wgmma kernel"),
        ("cuda", {"dtype": "float16"}, "highest", {}, "v2", "wgmma kernel"),
        ("cuda", {"k": 2880, "n": 2880}, None, {}, "v2", "wgmma kernel"),
        ("cuda", {"k": 1025, "n": 43}, None, {}, "v2", "portable kernel.*K.*multiple of 8.*1025"),
        ("cuda", {"dtype": "float32"}, None, {}, "v2", "portable kernel.*float32"),
        ("cuda", {"dtype": "float32"}, "high", {}, "v2", "portable kernel"),
        ("cuda", {"dtype": "float32"}, "TF32_TF32_F32", {}, "v2", "portable kernel"),
        ("cuda", {}, None, {"compute_capability": 8.0}, "v2", "portable kernel.*not 8.0"),
        ("cuda", {}, None, {"compute_capability": "10.0"}, "v2", "portable kernel.*not 10.0"),
        ("cuda", {}, None, {"grouped_gemm_backend": "v2_portable"}, "v2", "portable kernel"),
        ("cuda", {}, None, {"compute_capability": "7.5"}, "v1", "too low"),
        ("cuda", {"dtype": "float32"}, "highest", {}, "v1", "precision highest"),
        ("cuda", {"dtype": "float32"}, "BF16_BF16_F32_X6", {}, "v1", "precision highest"),
        ("cuda", {"dtype": "float64"}, None, {}, "v1", "float64"),
        ("cuda", {}, None, {"grouped_gemm_backend": "v1"}, "v1", "grouped_gemm_backend"),
        ("cuda", {}, None, {"grouped_gemm_backend": "reference"}, "reference", "backend is"),
        ("cpu", {}, None, {}, "cpu", "platform is cpu"),
        ("tpu", {}, None, {}, "reference", "platform tpu"),
    ],
)
def test_explain_and_lowering_agree(platform, problem, precision, settings, backend, reason):
    def step(x, w, sizes):
        return jax.value_and_grad(model, (0, 1))(x, w, sizes, precision=precision)

    with options(**settings), jax.enable_x64(problem.get("dtype") == "float64"):
        calls = te.explain(step, *operands(**problem), platform=platform).calls
        text = lower_for(platform, step, *operands(**problem))

    assert [call.is_backward for call in calls] == [False, True, True]
    for call in calls:
        assert (call.op, call.backend, call.source) == ("grouped_gemm", backend, SOURCE)
        assert (call.graph_safe, call.stream, call.refused) == (backend == "v2", "compute", False)
    assert re.search(reason, calls[0].reason)
    expected = [f"te_{call.step}_{backend}" for call in calls if backend != "reference"]
    assert targets(text) == expected
    assert text.count("portable = true") == sum(call.kernel == "portable" for call in calls)


def test_default_matmul_precision_counts():
    with jax.default_matmul_precision("highest"):
        (call,) = te.explain(model, *operands("float32"), platform="cuda").calls
    assert call.backend == "v1"


def test_a_bias_and_its_gradient_stay_on_wgmma():
    step = jax.grad(lambda b, *args: model(*args, bias=b))
    calls = te.explain(step, jnp.ones((4, 32)), *operands(), platform="cuda").calls
    assert [call.kernel for call in calls] == ["wgmma"] * 2


def test_explain_looks_inside_control_flow_and_prints_a_table():
    def nested(x, w, sizes):
        def body(total, _):
            return jax.lax.cond(total > 0, lambda: model(x, w, sizes), lambda: total), None

        return jax.lax.scan(jax.checkpoint(body), jnp.float32(1), length=2)

    report = te.explain(jax.jit(nested), *operands(), platform="cuda")
    header, row = str(report).splitlines()
    assert header.split() == ["op", "step", "backend", "graph-safe", "stream", "source", "reason"]
    assert row.split()[:6] == ["grouped_gemm", "grouped_gemm", "v2", "yes", "compute", SOURCE]
    assert te.explain(jnp.sin, 1.0).calls == ()
    with pytest.raises(ValueError, match=r"platform must be one of .*; got 'h100'"):
        te.explain(jnp.sin, 1.0, platform="h100")


def without_cuda(monkeypatch):
    monkeypatch.setattr(native, "library", types.SimpleNamespace(built_with_cuda=False))


def failed_to_load(monkeypatch):
    monkeypatch.setattr(native, "library", None)
    monkeypatch.setattr(native, "_load_error", ImportError("undefined symbol"))


@pytest.mark.parametrize("differentiate", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("platform", "damage", "dtype", "settings", "guard"),
    [
        ("cpu", None, "bfloat16", {}, "V2 is not available: the platform is cpu"),
        ("cuda", without_cuda, "bfloat16", {}, "V2 is not available: .*built without CUDA"),
        ("cuda", failed_to_load, "bfloat16", {}, "V2 is not available: .*undefined symbol"),
        ("cuda", None, "bfloat16", {"compute_capability": "7.0"}, "found 7.0, and V2 needs 8.0"),
        ("cuda", None, "float32", {}, "unsupported.*float32.*highest, no bias, quantization None"),
        ("cuda", None, "bfloat16", {"grouped_gemm_backend": "v1"}, "grouped_gemm_backend is v1"),
    ],
)
def test_guards(platform, damage, dtype, settings, guard, differentiate, monkeypatch):
    if damage:
        damage(monkeypatch)

    def enforced(*args):
        # The context has ended long before the backward pass is traced and lowered.
        with options(enforce_v2_grouped_gemm=True, **settings):
            return model(*args, precision="highest")

    function = jax.grad(enforced) if differentiate else enforced
    what = "the gradient of grouped_gemm" if differentiate else "grouped_gemm"
    message = f"refuses {what} at .*{SOURCE}: enforce_v2_grouped_gemm is on, but .*{guard}"
    with pytest.raises(RuntimeError, match=message):
        lower_for(platform, function, *operands(dtype))
    report = te.explain(function, *operands(dtype), platform=platform)
    assert all(call.refused and re.search(guard, call.reason) for call in report.calls)
    assert "REFUSED" in str(report)


def test_enforcement_lets_v2_through():
    with te.config.enforce_v2_grouped_gemm(True):
        text = lower_for("cuda", jax.value_and_grad(model, (0, 1)), *operands(k=1025, n=43))
    assert [target[-2:] for target in targets(text)] == ["v2"] * 3


def test_enforcement_reaches_a_cached_jit_and_eager_calls():
    args = [np.ones(t.shape, t.dtype) for t in operands()]
    for function in (jax.jit(model), model):
        assert function(*args) == 4 * 32 * 64
        with te.config.enforce_v2_grouped_gemm(True), pytest.raises(RuntimeError, match=SOURCE):
            function(*args)
        assert function(*args) == 4 * 32 * 64


@pytest.mark.parametrize(("platform", "backend"), [("cpu", "v2"), ("cpu", "v1"), ("cuda", "cpu")])
def test_a_forced_backend_that_cannot_run_is_refused(platform, backend):
    message = f"grouped_gemm_backend is {backend}, but .*the platform is {platform}"
    with te.config.grouped_gemm_backend(backend), pytest.raises(RuntimeError, match=message):
        lower_for(platform, model, *operands())


def test_the_backward_pass_sees_the_forward_calls_options():
    def function(*args):
        with options(sm_margin=12, grouped_gemm_backend="v2_portable"):
            return model(*args)

    text = lower_for("cuda", jax.value_and_grad(function, (0, 1)), *operands())
    assert text.count("portable = true, sm_margin = 12") == 3


def two_call_sites(x, w, sizes):
    first = te.grouped_gemm(x, w, sizes, "highest")
    second = te.grouped_gemm(x, w, sizes, "highest")
    return (first * second).sum()


def fallback_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (32, 64):
            lower_for("cuda", jax.grad(two_call_sites), *operands("float32", n=n))
    return [str(warning.message) for warning in caught]


def test_v1_warns_once_for_each_call_site():
    first, second = fallback_warnings()
    assert first != second
    for message in (first, second):
        assert re.search(r"selection_test.py:\d+ falls back to the v1 .*precision highest", message)


def test_log_fallbacks_silences_it():
    with flagsaver.flagsaver(te_jax_log_fallbacks=False):
        assert fallback_warnings() == []


def test_without_the_library_the_reference_runs_and_says_why(monkeypatch):
    failed_to_load(monkeypatch)
    with pytest.warns(RuntimeWarning, match="reference.*failed to load.*undefined symbol"):
        assert model(*(np.ones(t.shape, t.dtype) for t in operands())) == 4 * 32 * 64
