"""Balancing the load with the selection bias."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from te_jax._src.core import checks
from te_jax._src.core.dtypes import widen


def update_selection_bias(
    selection_bias: ArrayLike, counts: ArrayLike, rate: ArrayLike
) -> jax.Array:
    """Raises the bias of experts below the mean load by `rate`, and lowers those above it.

    Args:
      selection_bias: [..., E]. Leading axes, such as stacked layers, are updated separately.
      counts: [..., E], the step's load summed over all devices.
      rate: A scalar; DeepSeek-V3 trains with 0.001.

    Returns:
      The new bias. It is at least float32, since 16 bits would round such steps away.
    """
    bias = widen(checks.as_float("selection_bias", selection_bias))
    # Without x64, JAX would wrap NumPy's 64-bit counts.
    load = np.asarray(counts) if checks.is_on_host(counts) else checks.as_array("counts", counts)
    if bias.ndim == 0 or load.shape != bias.shape:
        raise ValueError(
            "selection_bias and counts must both have shape [..., E]; "
            f"got {list(bias.shape)} and {list(load.shape)}."
        )
    checks.check_limit("experts", bias.shape[-1], checks.MAX_GROUPS)
    below, above = _compare_with_mean(load)
    step = jnp.asarray(rate, bias.dtype)
    return jnp.where(below, bias + step, jnp.where(above, bias - step, bias))


def _compare_with_mean(load: Any) -> tuple[Any, Any]:
    """Where `load` is below its mean over the last axis, and where above."""
    experts = load.shape[-1]
    if not jnp.issubdtype(load.dtype, jnp.integer):
        # Comparing with the sum is exact where a rounded mean would tip a balanced load.
        load = widen(load)
        excess = load * experts - load.sum(-1, keepdims=True)
        return excess < 0, excess > 0
    # The sum could overflow, but the sums of the quotients and of the remainders cannot.
    load = load if load.dtype.itemsize >= 4 else load.astype(np.int32)
    whole, rest = (part.sum(-1, load.dtype, keepdims=True) for part in divmod(load, experts))
    mean, rest = whole + rest // experts, rest % experts
    return (load < mean) | ((load == mean) & (rest > 0)), load > mean
