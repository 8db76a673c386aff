"""Mixture-of-Experts operations for JAX, on their own CUDA and CPU kernels."""

from te_jax import config, ep
from te_jax._src.base.quantized import QuantizedWeights
from te_jax._src.ops.expert_parallel import ExpertParallel
from te_jax._src.ops.experts import ExpertParams, experts
from te_jax._src.ops.explain import explain
from te_jax._src.ops.export import export_checks
from te_jax._src.ops.fp8 import quantize
from te_jax._src.ops.grouped_gemm import grouped_gemm
from te_jax._src.ops.moe import MoEConfig, MoEParams, MoEStats, init_moe, moe
from te_jax._src.ops.permute import permute, unpermute
from te_jax._src.ops.route import RouterConfig, Routing, route, update_selection_bias

__version__ = "0.1.0"

__all__ = [
    "ExpertParallel",
    "ExpertParams",
    "MoEConfig",
    "MoEParams",
    "MoEStats",
    "QuantizedWeights",
    "RouterConfig",
    "Routing",
    "config",
    "ep",
    "experts",
    "explain",
    "export_checks",
    "grouped_gemm",
    "init_moe",
    "moe",
    "permute",
    "quantize",
    "route",
    "unpermute",
    "update_selection_bias",
]
