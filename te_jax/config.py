"""Options. Each is also an absl flag `--te_jax_<name>` and a variable `TE_JAX_<NAME>`.

>>> with te_jax.config.enforce_v2_grouped_gemm(True): ...
>>> te_jax.config.update("sm_margin", 8)
>>> te_jax.config.stream_annotation.value
"""

from te_jax._src.core.flags import Flag, State, bool_flag, bool_state, enum_state, int_state, update
from te_jax._src.core.options import (
    batch_invariant,
    check_values,
    compute_capability,
    enforce_v2_grouped_gemm,
    ep_transport,
    grouped_gemm_backend,
    log_fallbacks,
    replace_ragged_dot,
    sm_margin,
    stream_annotation,
)

__all__ = [
    "Flag",
    "State",
    "batch_invariant",
    "bool_flag",
    "bool_state",
    "check_values",
    "compute_capability",
    "enforce_v2_grouped_gemm",
    "enum_state",
    "ep_transport",
    "grouped_gemm_backend",
    "int_state",
    "log_fallbacks",
    "replace_ragged_dot",
    "sm_margin",
    "stream_annotation",
    "update",
]
