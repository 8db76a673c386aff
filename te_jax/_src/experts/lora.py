"""Low-rank updates of the experts' matrices, and the products that apply them."""

import dataclasses
import math
from typing import Any

import jax

from te_jax._src.core import checks
from te_jax._src.core.call import Call
from te_jax._src.core.derivatives import with_gradient
from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.experts.params import ExpertParams, is_pair, parts_of
from te_jax._src.experts.prepared import Prepared
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.gemm import primitives as gemm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA:
    """An update of rank r to each routed expert: `wi + alpha / r * wi_a @ wi_b`, and so for `wo`.

    Attributes:
      wi_a: [E, H, r].
      wi_b: [E, r, W], or a pair of [E, r, F] if `wi` is one.
      wo_a: [E, F, r].
      wo_b: [E, r, H].
      alpha: A constant, and no leaf of the pytree.
    """

    wi_a: Any
    wi_b: Any
    wo_a: Any
    wo_b: Any
    alpha: float = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.wi_a.shape[-1]


def as_alpha(alpha: Any) -> float:
    number = checks.as_number("alpha", alpha)
    if not 0 < number < math.inf:
        raise ValueError(f"alpha must be positive and finite; got {alpha}.")
    return number


def as_lora(lora: Any, params: ExpertParams) -> LoRA:
    """`lora` as arrays that fit `params`, which may have further leading dimensions."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"lora must be a LoRA; got {type(lora).__name__}.")
    wi = tuple(params.wi) if is_pair(params.wi) else (params.wi,)
    wi_b = tuple(lora.wi_b) if is_pair(lora.wi_b) else (lora.wi_b,)
    if len(wi) != len(wi_b):
        raise ValueError("lora.wi_b and the experts' wi must both be (gate, up) pairs, or neither.")
    *leading, width, hidden = params.wo.shape
    *_, rank = (0, *checks.as_float("lora.wi_a", lora.wi_a).shape)
    checks.check_integer("lora's rank", rank, 1)

    def checked(name: str, value: Any, *shape: int) -> jax.Array:
        value, wanted = checks.as_float(f"lora.{name}", value), (*leading, *shape)
        if value.shape != wanted:
            raise ValueError(
                f"lora.{name} must have shape {list(wanted)}, to fit the experts at rank {rank}; "
                f"got {list(value.shape)}."
            )
        return value

    wi_a = checked("wi_a", lora.wi_a, hidden, rank)
    halves = tuple(checked("wi_b", half, rank, wi[0].shape[-1]) for half in wi_b)
    return LoRA(
        wi_a=wi_a,
        wi_b=halves if len(halves) == 2 else halves[0],
        wo_a=checked("wo_a", lora.wo_a, width, rank),
        wo_b=checked("wo_b", lora.wo_b, rank, hidden),
        alpha=as_alpha(lora.alpha),
    )


def with_update(
    result: jax.Array, rows: jax.Array, name: str, sizes: jax.Array, spec: ExpertsSpec
) -> jax.Array:
    """`result`, which is `rows` times the experts' "wi" or "wo", plus what any LoRA adds to it."""
    if spec.lora is None:
        return result
    a, b = (getattr(spec.lora, f"{name}_{side}") for side in "ab")
    settings = _Settings(spec.call, spec.full_precision)
    thin = _product(settings, rows, a, sizes)
    thin = (widen(thin) * (spec.lora.alpha / thin.shape[1])).astype(thin.dtype)
    terms = [_product(settings, thin, part, sizes) for part in parts_of(b)]
    return result + jax.lax.concatenate(terms, 1)


@dataclasses.dataclass(frozen=True)
class _Settings:
    call: Call
    full_precision: bool


def _multiply(settings: _Settings, rows: jax.Array, matrices: Prepared, sizes: Any) -> jax.Array:
    return gemm.product(rows, matrices.value, sizes, **vars(settings))


def _forward(settings: _Settings, rows: jax.Array, matrices: Prepared, sizes: Any) -> Any:
    saved = rows, dataclasses.replace(matrices, trained=None), sizes
    return _multiply(settings, rows, matrices, sizes), saved


def _backward(settings: _Settings, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """JAX's own rule would round the matrices' gradient to the rows' dtype."""
    rows, matrices, sizes = saved
    options: dict[str, Any] = vars(settings) | {"call": settings.call.backward()}
    drows = gemm.product(dy, matrices.value, sizes, transpose_rhs=True, **options)
    wide = wide_dtype(rows.dtype)
    sums = gemm.weight_grad(rows, dy, sizes, num_groups=len(sizes), out_dtype=wide, **options)
    gradient = sums.astype(wide_dtype(matrices.gradient_dtype))
    return drows, dataclasses.replace(matrices, value=None, trained=gradient), None


_product = with_gradient(_multiply, _forward, _backward)
