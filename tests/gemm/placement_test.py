"""`compute_on` round a grouped GEMM, on a real GPU."""

import jax
import numpy as np
import pytest

import te_jax as te
from te_jax._src.base import versions
from tests.gemm.cases import Case, assert_exact, value_and_grads

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("compute_type", "backend"), [("gpu_stream:collective", "v2"), ("device_host", "reference")]
)
def test_results_are_right_wherever_they_are_computed(compute_type, backend):
    case = Case(32, 16, 24, (9, 0, 14, 6), "float32", bias=True)
    operands = case.operands()

    @jax.jit
    def function(*args):
        return versions.compute_on(compute_type, lambda: value_and_grads(*args))

    with te.config.grouped_gemm_backend(backend):
        assert_exact(function(*operands, np.int32(case.sizes)), case.answers(*operands))
