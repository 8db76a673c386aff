"""Makes a layer's LoRA, and merges it into the layer's weights."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_jax._src.core import checks
from te_jax._src.core.dtypes import widen
from te_jax._src.experts.activations import input_width, resolve
from te_jax._src.experts.lora import LoRA, as_alpha, as_lora
from te_jax._src.experts.params import ExpertParams, is_pair
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.layer.config import MoEConfig, check_config
from te_jax._src.layer.parallel import ExpertParallel, check_parallel
from te_jax._src.layer.params import MoEParams, made_on_mesh

Params = TypeVar("Params", MoEParams, ExpertParams)

DEFAULT_ALPHA = 32.0


def init_lora(
    key: jax.Array,
    config: MoEConfig,
    rank: int = 16,
    alpha: float = DEFAULT_ALPHA,
    *,
    dtype: DTypeLike = jnp.float32,
    parallel: ExpertParallel | None = None,
) -> LoRA:
    """A LoRA that changes nothing yet: each a is normal, of variance 1 / fan-in, and each b zero.

    `parallel` is as in `init_moe`.
    """
    check_config(config)
    check_parallel(parallel)
    checks.check_integer("rank", rank, 1)
    checks.check_float_dtype("dtype", dtype)
    settings = config, int(rank), as_alpha(alpha), dtype
    if parallel is None:
        return _initial(*settings, key)
    return made_on_mesh(_initial, settings, key, config, parallel)


def _initial(config: MoEConfig, rank: int, alpha: float, dtype: DTypeLike, key: jax.Array) -> LoRA:
    experts, hidden, width = config.num_experts, config.hidden_size, config.expert_size

    def a(key: jax.Array, size: int) -> jax.Array:
        values = jax.random.normal(key, (experts, size, rank), jnp.float32)
        return (values * size**-0.5).astype(dtype)

    def b(size: int) -> jax.Array:
        return jnp.zeros((experts, rank, size), dtype)

    joined = input_width(resolve(config.activation, width)[0], width)
    wi_b = (b(width), b(width)) if config.separate_gate else b(joined)
    first, second = jax.random.split(key)
    return LoRA(a(first, hidden), wi_b, a(second, width), b(hidden), alpha)


def merge_lora(params: Params, lora: LoRA, *, dtype: DTypeLike | None = None) -> Params:
    """`params` with `lora` added to the routed experts' matrices. Both may be stacked over layers.

    Args:
      params: A `MoEParams`, or routed experts' `ExpertParams`.
      lora: As for `moe`.
      dtype: Of the merged matrices. By default their own, or `lora`'s if they were quantised.
    """
    if dtype is not None:
        checks.check_float_dtype("dtype", dtype)
    if isinstance(params, ExpertParams):
        return _merged_experts(params, lora, dtype)
    if not isinstance(params, MoEParams):
        raise TypeError(f"params must be a MoEParams or ExpertParams; got {type(params).__name__}.")
    return dataclasses.replace(params, experts=_merged_experts(params.experts, lora, dtype))


def _merged_experts(params: ExpertParams, lora: LoRA, dtype: DTypeLike | None) -> Any:
    lora = as_lora(lora, params)
    merged = functools.partial(_merged, scale=lora.alpha / lora.rank, dtype=dtype)
    if is_pair(params.wi):
        wi = tuple(merged(w, lora.wi_a, b) for w, b in zip(params.wi, lora.wi_b, strict=True))
    else:
        wi = merged(params.wi, lora.wi_a, lora.wi_b)
    return dataclasses.replace(params, wi=wi, wo=merged(params.wo, lora.wo_a, lora.wo_b))


@functools.partial(jax.jit, static_argnames=("scale", "dtype"))
def _merged(weights: Any, a: jax.Array, b: jax.Array, *, scale: float, dtype: Any) -> jax.Array:
    own = a.dtype if is_quantized(weights) else weights.dtype
    wide = weights.dequantize() if is_quantized(weights) else widen(weights)
    like = jax.typeof(wide).sharding
    options: dict[str, Any] = {"out_sharding": like} if like.mesh.explicit_axes else {}
    a, b = a.astype(wide.dtype), b.astype(wide.dtype)
    update = jnp.matmul(a, b, precision="highest", **options)
    return (wide + scale * update).astype(own if dtype is None else dtype)
