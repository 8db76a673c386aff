"""Describes this installation and checks one MoE step against the reference."""

import dataclasses
import importlib.metadata
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

import te_jax as te
from te_jax._src.core import driver, flags, native, versions
from te_jax._src.core.choice import Target
from te_jax._src.core.options import Options
from te_jax._src.explain import default_platform
from te_jax._src.gemm import kernels

# Both sides round to bfloat16, at different points.
_TOLERANCE = 2e-2


def _versions() -> Iterator[tuple[str, str]]:
    yield "te_jax", te.__version__
    yield "Python", platform.python_version()
    is_newer = jax.__version_info__[:3] > versions.NEWEST_TESTED_JAX
    note = f" (untested: newer than {versions.dotted(versions.NEWEST_TESTED_JAX)})" * is_newer
    yield "jax", jax.__version__ + note
    yield "jaxlib", importlib.metadata.version("jaxlib")
    yield "kernels", native.why_no_kernels("cuda") or "built for CPU and CUDA"
    cuda = driver.cuda_version()
    found = f"for CUDA {versions.dotted(cuda)}" if cuda else "none"
    yield "driver", native.why_driver_is_too_old() or found


def _devices() -> Iterator[tuple[str, str]]:
    for kind, count in Counter(device.device_kind for device in jax.local_devices()).items():
        yield kind, f"x{count}"


def _backends() -> Iterator[tuple[str, str]]:
    bfloat16 = np.dtype(jnp.bfloat16)
    problem = kernels.Problem(m=128, k=128, n=128, groups=8, dtype=bfloat16, out_dtype=bfloat16)
    options = dataclasses.replace(Options.current(), enforce_v2_grouped_gemm=False)
    for name in ("v2", "v2_portable", "v1", "cpu", "reference"):
        target = Target.of("cpu" if name == "cpu" else default_platform(), options)
        forced = dataclasses.replace(options, grouped_gemm_backend=name)
        choice = kernels.select(problem, target, forced)
        if choice.refusal:
            yield name, f"no: {choice.refusal.partition(', but ')[2]}"
        else:
            yield name, f"yes, with the {choice.kernel} kernel" if choice.kernel else "yes"


def _check_one_step() -> bool:
    router = te.RouterConfig(top_k=2)
    config = te.MoEConfig(num_experts=8, hidden_size=64, expert_size=32, router=router)
    params = te.init_moe(jax.random.key(0), config)
    x = np.random.default_rng(0).normal(size=(100, 64)).astype(jnp.bfloat16)

    @jax.jit
    def step(params: te.MoEParams, x: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda params, x: te.moe(x, params, config)[0], params, x)
        return y, pullback(x)

    used = sorted({call.backend for call in te.explain(step, params, x).calls})
    actual = step(params, x)
    with te.config.grouped_gemm_backend("reference"), te.config.enforce_v2_grouped_gemm(False):
        expected = step(params, x)

    def relative_error(actual: jax.Array, expected: jax.Array) -> Any:
        a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    error = np.max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected)))
    passed = bool(error <= _TOLERANCE)
    print(
        f"One MoE step on {' and '.join(used)}, against the reference: "
        f"{'OK' if passed else 'FAILED'} (relative error {error:.1e})"
    )
    return passed


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    sections = {
        "Versions": _versions(),
        "Devices": _devices(),
        "Options": ((name, option.value) for name, option in flags.OPTIONS.items()),
        "Grouped GEMM backends": _backends(),
    }
    for title, rows in sections.items():
        print(title, *(f"  {name:<25} {value}" for name, value in rows), "", sep="\n")
    if native.library is None:
        sys.exit(f"{native.why_no_kernels('cpu')}. Reinstall te_jax for this Python.")
    try:
        sys.exit(0 if _check_one_step() else 1)
    except RuntimeError as error:
        sys.exit(f"One MoE step FAILED: {error}")
