"""Devices, markers and fixtures for every test."""

import types

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

import te_jax as te  # noqa: E402
from te_jax._src.core import native  # noqa: E402
from te_jax._src.core.choice import local_gpu  # noqa: E402
from tests.support import GPU_BACKENDS  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "memcheck: is quick enough to run under compute-sanitizer")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and local_gpu() is None:
        pytest.skip("needs an NVIDIA GPU, and JAX sees none")


@pytest.fixture
def cuda_library(monkeypatch):
    """Lets `explain` and lowering answer for CUDA even if the library was built without it."""
    library = types.SimpleNamespace(**{**vars(native.library), "built_with_cuda": True})
    monkeypatch.setattr(native, "library", library)


@pytest.fixture
def on_cpu():
    """Keeps a test on the CPU on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(
    params=["cpu", "reference", *(pytest.param(b, marks=pytest.mark.gpu) for b in GPU_BACKENDS)]
)
def gemm_backend(request):
    """Forces each grouped GEMM backend in turn, on a device that can run it."""
    device = jax.devices("cuda" if request.param in GPU_BACKENDS else "cpu")[0]
    with te.config.grouped_gemm_backend(request.param), jax.default_device(device):
        yield request.param
