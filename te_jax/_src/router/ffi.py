"""The FFI call that routes on one device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_jax._src.core import native
from te_jax._src.router.config import RouterConfig
from te_jax._src.router.reference import Sums

# A GPU routes with one warp for each share of the tokens; 4096 warps fill an H100.
_MOST_SHARES = {"v2": 4096, "cpu": 16}
# Each share has sums for all E experts, so many experts get fewer. They never get under half, since
# the time would then grow with the square of E.
_MOST_PARTIAL_SUMS = 2**21
# Rows of scratch with which a share works through one token.
_WORK_ROWS = 3


def route(
    backend: str,
    logits: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    router: RouterConfig,
) -> tuple[jax.Array, jax.Array, Sums]:
    """Expert ids [T, k], weights [T, k] and sums from logits [T, E], bias [E] and mask [T]."""
    tokens, num_experts = logits.shape
    most = _MOST_SHARES[backend]
    most = min(most, max(most // 2, _MOST_PARTIAL_SUMS // num_experts))
    shares = jax.core.max_dim(1, jax.core.min_dim(tokens, most))
    ids, weights, *parts, _ = native.ffi_call(
        f"te_route_{backend}", result_types(tokens, num_experts, router, shares)
    )(
        logits,
        native.or_empty(bias, jnp.float32),
        native.or_empty(mask, bool),
        **attributes(router),
    )
    # XLA fuses these sums with the losses, or drops them where nothing reads the statistics.
    return ids, weights, Sums(*(part.sum(0, dtype=part.dtype) for part in parts))


def result_types(
    tokens: int, num_experts: int, router: RouterConfig, shares: int
) -> list[jax.ShapeDtypeStruct]:
    """The ids, the weights, each share's three sums, and scratch."""
    return [
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.int32),
        jax.ShapeDtypeStruct((tokens, router.top_k), jnp.float32),
        jax.ShapeDtypeStruct((shares, num_experts), jnp.int32),
        jax.ShapeDtypeStruct((shares, num_experts), jnp.float32),
        jax.ShapeDtypeStruct((shares,), jnp.float32),
        jax.ShapeDtypeStruct((shares, _WORK_ROWS, num_experts), jnp.uint32),
    ]


def attributes(router: RouterConfig) -> dict[str, Any]:
    return {
        "score": router.score,
        "normalize": bool(router.normalize),
        "scale": np.float32(router.scale),
        "num_groups": np.int32(router.num_groups),
        "top_groups": np.int32(router.top_groups),
        "top_per_group": np.int32(router.top_per_group),
    }
