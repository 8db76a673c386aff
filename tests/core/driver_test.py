"""A driver that is too old for the library's CUDA runtime, and GPUs that are not peers."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from te_jax._src.cli import check
from te_jax._src.core import choice, driver, native
from tests.support import assert_close, lower_for

pytestmark = [
    pytest.mark.skipif(not native.library.built_with_cuda, reason="a CPU-only build"),
    pytest.mark.usefixtures("on_cpu"),
]

TOO_OLD = r"driver is too old: it supports CUDA 12\.8, .* need a driver for CUDA 13"
H100 = types.SimpleNamespace(compute_capability="9.0")


@pytest.fixture
def install(monkeypatch):
    """Puts a driver with these functions, each returning its answer, in place of libcuda."""

    def writing(function):
        return lambda answer, *arguments: setattr(answer._obj, "value", function(*arguments))

    def install(**functions):
        answers = {"cuDeviceGetCount": lambda: 0, **functions}
        library = types.SimpleNamespace(**{name: writing(f) for name, f in answers.items()})
        monkeypatch.setattr(driver, "_library", lambda: library if functions else None)

    monkeypatch.setattr(choice, "local_gpu", lambda: None)
    monkeypatch.setattr("te_jax._src.core.call._warned", set())
    jax.clear_caches()
    yield install
    jax.clear_caches()


def layer(quantization=None, parallel=None):
    """A step and its arguments."""
    router = te.RouterConfig(top_k=2)
    config = te.MoEConfig(
        num_experts=4, hidden_size=32, expert_size=16, router=router, quantization=quantization
    )

    def loss(params, x):
        return te.moe(x, params, config, parallel=parallel)[0].astype(jnp.float32).sum()

    x = np.random.default_rng(0).normal(size=(16, 32)).astype(jnp.bfloat16)
    return jax.grad(loss, (0, 1)), te.init_moe(jax.random.key(0), config), x


def backends(**options):
    return {call.backend for call in te.explain(*layer(**options), platform="cuda").calls}


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("parallel", [None, te.ExpertParallel()], ids=["alone", "parallel"])
def test_with_an_old_driver_nothing_calls_our_kernels(install, quantization, parallel):
    install(cuDriverGetVersion=lambda: 12080)
    program = layer(quantization, parallel)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[: 4 if parallel else 1], ("ep",))):
        calls = te.explain(*program, platform="cuda").calls
        with pytest.warns(RuntimeWarning, match=f"falls back to the reference .*{TOO_OLD}"):
            assert "custom_call @te_" not in lower_for("cuda", *program)
    assert {call.backend for call in calls} == {"reference"}
    assert all(re.search(TOO_OLD, call.reason) for call in calls)


@pytest.mark.parametrize(
    ("option", "value", "guard"),
    [
        ("enforce_v2_grouped_gemm", True, "V2 is not available: "),
        ("grouped_gemm_backend", "v2", "V2 is not available: "),
        ("grouped_gemm_backend", "v1", "grouped_gemm_backend is v1, but "),
    ],
)
def test_a_refusal_names_the_driver(install, option, value, guard):
    install(cuDriverGetVersion=lambda: 12080)
    operands = jnp.ones((4, 8)), jnp.ones((2, 8, 8)), jnp.array([1, 3])
    with getattr(te.config, option)(value):
        (call,) = te.explain(te.grouped_gemm, *operands, platform="cuda").calls
        with pytest.raises(RuntimeError, match=f"{guard}.*{TOO_OLD}"):
            lower_for("cuda", te.grouped_gemm, *operands)
    assert call.refused
    assert re.search(TOO_OLD, call.reason)


@pytest.mark.parametrize("version", [None, 0, 13000, 14020], ids=["none", "stub", "13.0", "14.2"])
def test_with_no_driver_or_a_new_one_the_answer_is_v2(install, version):
    install(**({} if version is None else {"cuDriverGetVersion": lambda: version}))
    assert backends() == {"v2"}


def test_the_driver_does_not_count_for_a_gpu_that_is_elsewhere(install, monkeypatch):
    install(cuDriverGetVersion=lambda: 12080)
    with te.config.compute_capability("9.0"):
        assert backends() == {"v2"}
        monkeypatch.setattr(choice, "local_gpu", lambda: H100)
        assert backends() == {"reference"}


def test_the_report_of_the_installation_names_the_driver(install, monkeypatch):
    install(cuDriverGetVersion=lambda: 13000)
    assert dict(check._versions())["driver"] == "for CUDA 13.0"
    install(cuDriverGetVersion=lambda: 12080)
    monkeypatch.setattr(check, "default_platform", lambda: "cuda")
    rows = dict([*check._versions(), *check._backends()])
    assert all(re.search(TOO_OLD, rows[name]) for name in ("driver", "v2", "v2_portable", "v1"))


@pytest.mark.parametrize("strangers", [None, (2, 1)])
def test_one_pair_without_peer_access_is_enough(install, strangers):
    install(
        cuDeviceGetCount=lambda: 3,
        cuDeviceGet=lambda ordinal: ordinal,
        cuDeviceCanAccessPeer=lambda a, b: a != b and (a, b) != strangers,
    )
    assert driver.all_gpus_are_peers() == (strangers is None)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:te_jax.*falls back to the reference")
def test_the_real_driver_answers_and_the_fallback_runs_on_a_gpu(monkeypatch):
    gpu = jax.local_devices(backend="cuda")[0]
    assert driver.cuda_version() >= (13, 0)
    assert driver._ask("cuDeviceGetCount") >= 1
    step, *arguments = layer()
    arguments = jax.device_put(arguments, gpu)
    expected = jax.jit(step)(*arguments)

    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 8))
    jax.clear_caches()
    compiled = jax.jit(step).lower(*arguments).compile()
    jax.clear_caches()
    assert 'custom_call_target="te_' not in compiled.as_text()
    # The two round to bfloat16 at different points, as in `python -m te_jax`.
    assert_close(compiled(*arguments), expected, tolerance=2e-2)
