"""te_jax, built by this workspace, runs its own kernels on this workspace's JAX."""

import sys

import jax
import numpy as np
from absl.testing import absltest

import te_jax as te


class EmbeddingTest(absltest.TestCase):
    def test_jax_is_this_workspaces(self):
        self.assertStartsWith(jax.__file__, sys.prefix)

    def test_grouped_gemm_runs_on_a_compiled_kernel(self):
        rng = np.random.default_rng(0)
        lhs = rng.integers(-4, 5, (10, 8)).astype(np.float32)
        rhs = rng.integers(-4, 5, (2, 8, 16)).astype(np.float32)
        sizes = np.array([3, 7], np.int32)

        (call,) = te.explain(te.grouped_gemm, lhs, rhs, sizes).calls
        self.assertNotEqual(call.backend, "reference", call.reason)
        expected = np.concatenate([lhs[:3] @ rhs[0], lhs[3:] @ rhs[1]])
        np.testing.assert_array_equal(te.grouped_gemm(lhs, rhs, sizes), expected)


if __name__ == "__main__":
    absltest.main()
