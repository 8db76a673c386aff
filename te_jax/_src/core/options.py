"""The options, and the snapshot of them that each call carries."""

import dataclasses
import re
from typing import Any

from te_jax._src.core import flags

enforce_v2_grouped_gemm = flags.bool_state(
    "enforce_v2_grouped_gemm",
    False,
    "Raise an error if a grouped GEMM, forward or backward, cannot run on V2.",
    variables=["NVTE_JAX_ENFORCE_V2_GROUPED_GEMM"],
)
stream_annotation = flags.bool_state(
    "stream_annotation", True, "Put expert-parallel work on XLA's collective stream."
)
grouped_gemm_backend = flags.enum_state(
    "grouped_gemm_backend",
    ["auto", "v2", "v2_portable", "v1", "cpu", "reference"],
    "The backend of every grouped GEMM.",
)
ep_transport = flags.enum_state(
    "ep_transport", ["auto", "ragged", "padded"], "How expert parallelism exchanges rows."
)


def _parse_compute_capability(value: Any) -> str:
    if isinstance(value, tuple):
        value = ".".join(map(str, value))
    text = str(value).strip()
    if not re.fullmatch(r"auto|\d+\.\d", text):
        raise ValueError("auto or a version such as 9.0")
    return text


compute_capability: flags.State[Any] = flags.State(
    "compute_capability",
    "auto",
    "The GPU to choose kernels for, such as 8.0. auto is the local GPU, or else 9.0.",
    _parse_compute_capability,
)
sm_margin = flags.int_state(
    "sm_margin", 0, "SMs that persistent kernels leave free for collectives.", maximum=1024
)
check_values = flags.bool_state(
    "check_values", False, "Raise on bad group sizes or expert ids at run time. May synchronise."
)
batch_invariant = flags.bool_state(
    "batch_invariant", False, "Give a token's output the same bits whatever else is in its batch."
)
replace_ragged_dot = flags.bool_state(
    "replace_ragged_dot",
    False,
    "Run jax.lax.ragged_dot on te_jax's kernels. Set it outside the outermost jit.",
)
log_fallbacks = flags.bool_flag(
    "log_fallbacks", True, "Warn once for each call site that falls back to a slower backend."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The States as a caller saw them. Its contexts are gone when backward rules are traced."""

    enforce_v2_grouped_gemm: bool
    stream_annotation: bool
    grouped_gemm_backend: str
    ep_transport: str
    compute_capability: str
    sm_margin: int
    check_values: bool
    batch_invariant: bool

    @classmethod
    def current(cls) -> "Options":
        return cls(**{f.name: flags.OPTIONS[f.name].value for f in dataclasses.fields(cls)})
