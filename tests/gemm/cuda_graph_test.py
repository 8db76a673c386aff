"""V2 is captured in a CUDA graph and replayed with new sizes, V1 is not, and streams work."""

import jax
import numpy as np
import pytest

import te_jax as te
from te_jax._src.core import versions
from tests.gemm.cases import Case, assert_exact, value_and_grads
from tests.support.cuda_graph import compile_for_graphs, launches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["v2", "v2_portable", "v1"])
def test_one_executable_is_replayed_with_new_sizes(backend):
    rng = np.random.default_rng(0)
    sizes = [tuple(rng.multinomial(rows, [1 / 64] * 64)) for rows in (8, 8, 3, 0, 8)]
    cases = [Case(8, 128, 256, s) for s in sizes]
    arguments = [(*case.operands(), np.int32(case.sizes)) for case in cases]
    with te.config.grouped_gemm_backend(backend):
        compiled = compile_for_graphs(value_and_grads, *arguments[0])

    for case, args in zip(cases[:-1], arguments, strict=False):
        assert_exact(compiled(*args), case.answers(*args[:-1]))
    results, kernels = launches(compiled, *arguments[-1])
    assert_exact(results, cases[-1].answers(*arguments[-1][:-1]))
    assert len(kernels) >= 3, kernels
    assert {kernel.in_graph for kernel in kernels} == {backend != "v1"}, kernels


def test_results_are_right_on_the_collective_stream():
    case = Case(32, 16, 24, (9, 0, 14, 6), bias=True)
    operands = case.operands()

    @jax.jit
    def function(*args):
        return versions.compute_on("gpu_stream:collective", lambda: value_and_grads(*args))

    assert_exact(function(*operands, np.int32(case.sizes)), case.answers(*operands))
