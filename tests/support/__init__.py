"""Checks and helpers that several test folders share."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

GPU_BACKENDS = ["v2", "v2_portable", "v1"]

# Bounds on relative error, a few times what one rounding to the dtype costs.
TOLERANCES = {"bfloat16": 6e-3, "float16": 8e-4, "tf32": 2e-3, "float32": 5e-6, "float64": 1e-13}


def relative_error(actual, expected):
    """|actual - expected| / |expected| in the 2-norm. Only exact zeros match zeros."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    error, scale = (np.sqrt(np.square(x).sum()) for x in (actual - expected, expected))
    if scale == 0:
        return 0.0 if error == 0 else np.inf
    return error / scale


def assert_close(actual, expected, dtype=None, *, tolerance=None):
    """Compares pytrees leaf by leaf, as tightly as `dtype` (or "tf32"; by default each leaf's)."""

    def check(path, actual, expected):
        name = "tf32" if isinstance(dtype, str) and dtype == "tf32" else None
        bound = tolerance or TOLERANCES[name or np.dtype(dtype or actual.dtype).name]
        error = relative_error(actual, expected)
        assert error <= bound, f"{jax.tree_util.keystr(path)}: relative error {error:.3g} > {bound}"

    jax.tree.map_with_path(check, actual, expected)


def run_dirty(jitted, *args, dirty_args=None):
    """Calls `jitted(*args)` just after a call that leaves NaN in the buffers that it will reuse.

    That call is on `dirty_args`, by default `args`, with every floating array replaced by NaN.
    """

    def poison(x):
        return np.full(x.shape, np.nan, x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    jax.block_until_ready(jitted(*jax.tree.map(poison, dirty_args or args)))
    return jitted(*args)


def lower_for(platform, fn, *args):
    """The StableHLO of `fn(*args)` for a platform that need not be present."""
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def run_python(code, *argv, env=None, timeout=300):
    """Runs `code` in a fresh interpreter that imports what this one does."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
    command = [sys.executable, "-c", code, *argv]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
