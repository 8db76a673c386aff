"""The steps from which TransformerEngine composes its expert-parallel functions."""

from te_jax.compat import _missing
from te_jax.compat.cpp_extensions import ep
from te_jax.compat.cpp_extensions.ep import (
    EpLayerConfig,
    ep_combine_fwd,
    ep_dispatch_fwd,
    ep_prepare,
    ep_prepare_and_dispatch_fwd,
    get_ep_config,
)

__all__ = [
    "EpLayerConfig",
    "ep",
    "ep_combine_fwd",
    "ep_dispatch_fwd",
    "ep_prepare",
    "ep_prepare_and_dispatch_fwd",
    "get_ep_config",
    "noop_collective_op_set",
]

__getattr__ = _missing.getattr_of(__name__)

# Stands for a product with no collective fused into it, which is the only kind here.
noop_collective_op_set = object()
