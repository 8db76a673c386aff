"""Mixture-of-Experts operations for JAX, on their own CUDA and CPU kernels."""

import sys as _sys

from te_jax import config, ep
from te_jax._src import pickles as _pickles
from te_jax._src import serialization as _serialization  # noqa: F401
from te_jax._src.core.native import export_checks
from te_jax._src.experts.activations import SwiGLU
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams
from te_jax._src.explain import explain
from te_jax._src.formats.api import quantize
from te_jax._src.formats.quantized import QuantizedWeights
from te_jax._src.gemm.api import grouped_gemm
from te_jax._src.layer.api import experts, moe
from te_jax._src.layer.config import MoEConfig
from te_jax._src.layer.lora import init_lora, merge_lora
from te_jax._src.layer.parallel import ExpertParallel
from te_jax._src.layer.params import MoEParams, init_moe, param_specs, quantize_experts, trainable
from te_jax._src.layer.preparation import PreparedWeights, prepare
from te_jax._src.layer.stats import MoEStats, RoutingRecord
from te_jax._src.layer.totals import accumulate_gradients
from te_jax._src.permute.api import permute, unpermute
from te_jax._src.permute.plan import Plan
from te_jax._src.router.api import Routing, route
from te_jax._src.router.bias import update_selection_bias
from te_jax._src.router.config import RouterConfig

__version__ = "0.1.0"

__all__ = [
    "ExpertParallel",
    "ExpertParams",
    "LoRA",
    "MoEConfig",
    "MoEParams",
    "MoEStats",
    "Plan",
    "PreparedWeights",
    "QuantizedWeights",
    "RouterConfig",
    "Routing",
    "RoutingRecord",
    "SwiGLU",
    "accumulate_gradients",
    "config",
    "ep",
    "experts",
    "explain",
    "export_checks",
    "grouped_gemm",
    "init_lora",
    "init_moe",
    "merge_lora",
    "moe",
    "param_specs",
    "permute",
    "prepare",
    "quantize",
    "quantize_experts",
    "route",
    "trainable",
    "unpermute",
    "update_selection_bias",
]

_pickles.publish(_sys.modules[__name__], __all__)
_pickles.redirect_old_modules(_sys.modules[__name__])
