"""`compute_on` round a grouped GEMM, on a real GPU."""

import jax
import numpy as np
import pytest

from te_jax._src.base import versions
from tests.gemm.cases import Case, assert_exact, value_and_grads

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compute_type", ["gpu_stream:collective", "device_host"])
def test_results_are_right_wherever_they_are_computed(compute_type):
    case = Case(32, 16, 24, (9, 0, 14, 6), "float32")
    operands = case.operands()

    @jax.jit
    def function(*args):
        return versions.compute_on(compute_type, lambda: value_and_grads(*args))

    assert_exact(function(*operands, np.int32(case.sizes)), case.answers(*operands))
