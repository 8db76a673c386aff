"""A JAX that has renamed its private names loses only the features that need them."""

from tests.support import run_python

PROGRAM = """
import importlib, sys, types
import jax, numpy as np, pytest
from jax.sharding import NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
# JAX keeps its own modules, as it would keep working after a renaming. Importers get copies.
for module, names in {
    "compute_on": ["extend_compute_type"],
    "config": ["compute_on_context_manager"],
    "dispatch": ["prim_requires_devices_during_lowering"],
    "interpreters.mlir": ["_lowerings", "_platform_specific_lowerings"],
    "lax.lax": ["canonicalize_precision", "ragged_dot_general_p"],
    "mesh": ["thread_resources"],
    "sharding_impls": ["canonicalize_sharding"],
    "source_info_util": ["is_user_filename"],
}.items():
    original = importlib.import_module(f"jax._src.{module}")
    renamed = sys.modules[original.__name__] = types.ModuleType(original.__name__)
    vars(renamed).update({k: v for k, v in vars(original).items() if k not in names})

import te_jax as te

x, w, sizes = np.ones((8, 4), "f"), np.ones((2, 4, 4), "f"), np.int32([3, 5])
assert (jax.jit(te.grouped_gemm)(x, w, sizes) == 4).all()
config = te.MoEConfig(num_experts=2, hidden_size=4, expert_size=4, router=te.RouterConfig(top_k=2))
step = jax.jit(jax.grad(lambda params: te.moe(x, params, config)[0].sum()))
params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
assert te.explain(step, params).calls and step.lower(params)

split = NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), PartitionSpec("x"))
for feature, use in {
    "replace_ragged_dot": lambda: te.config.update("replace_ragged_dot", True),
    "choosing a precision": lambda: te.grouped_gemm(x, w, sizes, "BF16_BF16_F32"),
    "out_sharding": lambda: te.grouped_gemm(x, w, sizes, out_sharding=split),
    "meshes with Auto axes": lambda: te.grouped_gemm(jax.device_put(x, split), w, sizes),
}.items():
    with pytest.raises(RuntimeError, match=f"needs jax._src.* for {feature}, but jax .* lacks it"):
        use()
assert not te.config.replace_ragged_dot.value
"""


def test_without_jaxs_private_names():
    result = run_python(PROGRAM, env={"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr
