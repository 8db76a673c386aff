"""Kernels and cuBLAS are made ready before a program starts, when none of its collectives runs."""

import json

import jax
import pytest

from te_jax._src.core import native
from tests.support import run_python

pytestmark = pytest.mark.skipif(not native.library.built_with_cuda, reason="a CPU-only build")

# Only a new process has loaded nothing. The first run skips the product, so whatever is ready
# after it was made ready by the initialize stage.
PROGRAM = """
import json, sys
import jax, jax.numpy as jnp, numpy as np
import te_jax as te
from te_jax._src.core import versions
from te_jax._src.core.native import library

backend, options = json.loads(sys.argv[1])
te.config.update("grouped_gemm_backend", backend)
x, w = jnp.ones((16, 64), jnp.bfloat16), jnp.ones((2, 64, 64), jnp.bfloat16)
sizes = jnp.array([9, 7])

def step(taken, x, w, sizes):
    return jax.lax.cond(taken, lambda: te.grouped_gemm(x, w, sizes), lambda: x)

def on_another_stream(x, w, sizes):
    return versions.compute_on("gpu_stream:collective", lambda: te.grouped_gemm(x, w, sizes))

def state(y):
    return [int(np.asarray(y)[0, 0]), library.loaded_kernel_count(), library.cublas_handle_count()]

states = [state(x)]
compiled = jax.jit(step).lower(np.bool_(False), x, w, sizes).compile(options)
states += [state(compiled(np.bool_(taken), x, w, sizes)) for taken in (False, True)]
states += [state(jax.jit(on_another_stream)(x, w, sizes))]
print(json.dumps(states))
"""


def test_every_cuda_target_has_an_initialize_stage_and_the_kernels_are_known():
    stages = {(platform, *sorted(stages)) for _, platform, stages in native.library.handlers()}
    assert stages == {("cpu", "execute"), ("CUDA", "execute", "initialize")}
    assert native.library.kernel_count() > len(native.TARGETS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "options", "handles"),
    [
        ("v2", {"xla_gpu_graph_min_graph_size": 1}, 0),
        ("v2", {"xla_gpu_graph_min_graph_size": 1000}, 0),
        ("v1", {}, 2),  # One for the program's stream, and a spare.
    ],
    ids=["in_a_graph", "outside_graphs", "v1"],
)
def test_all_is_ready_before_a_handler_first_executes(backend, options, handles):
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result = run_python(PROGRAM, json.dumps([backend, options]), env=environment)
    assert result.returncode == 0, result.stderr
    before, skipped, taken, elsewhere = json.loads(result.stdout.splitlines()[-1])

    loaded = skipped[1]
    assert loaded > 0
    if jax.devices("cuda")[0].compute_capability == "9.0":  # Other GPUs cannot load wgmma.
        assert loaded == native.library.kernel_count()
    assert before == [1, 0, 0]
    assert skipped == [1, loaded, handles]
    assert taken == elsewhere == [64, loaded, handles]
