"""The steps from which TransformerEngine composes its expert-parallel functions."""

from te_jax.compat.cpp_extensions import ep
from te_jax.compat.cpp_extensions.ep import (
    EpLayerConfig,
    ep_combine_fwd,
    ep_dispatch_fwd,
    ep_prepare,
    get_ep_config,
)

__all__ = [
    "EpLayerConfig",
    "ep",
    "ep_combine_fwd",
    "ep_dispatch_fwd",
    "ep_prepare",
    "get_ep_config",
]
