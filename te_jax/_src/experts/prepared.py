"""The experts' parameters as the passes read them: cast or quantised, but with the gradient of the
caller's own arrays, which is then never rounded to a narrower dtype than theirs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.experts.params import ExpertParams, parts_of
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats import fp8
from te_jax._src.formats.quantized import is_quantized
from te_jax._src.formats.transposed import Transposed

MATRICES = ("wi", "wo")
_FIELDS = (*MATRICES, "bi", "bo")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """One of the experts' parameters. In a gradient, `value` is None.

    Attributes:
      value: What the products read: an array of x's dtype, or `QuantizedWeights`. Until `rounded`,
        a matrix that is to be quantised is still an array of any dtype.
      trained: What receives the gradient. Its values are never read, so it need never be computed.
      gradient_dtype: That of `trained`, or None if the caller's weights came quantised.
      transposed: Of FP8 weights, for the backward pass. The first of a pair has it for both.
    """

    value: Any
    trained: Any
    gradient_dtype: np.dtype | None = dataclasses.field(metadata={"static": True})
    transposed: Transposed | None = None


def reading(
    params: ExpertParams, values: ExpertParams, transposed: ExpertParams | None
) -> ExpertParams:
    """`params`, whose matrices now only receive the gradient of those in `values`."""

    def field(name: str) -> tuple[Prepared, ...]:
        parts = []
        for own, other in zip(*(parts_of(getattr(p, name)) for p in (params, values)), strict=True):
            parts.append(dataclasses.replace(_as_prepared(own), value=values_of(other)))
        return dataclasses.replace(parts[0], transposed=getattr(transposed, name, None)), *parts[1:]

    wi, (wo,) = field("wi"), field("wo")
    return dataclasses.replace(params, wi=wi if len(wi) == 2 else wi[0], wo=wo)


def prepare(params: ExpertParams, dtype: Any, spec: ExpertsSpec) -> ExpertParams:
    """`params` for x of `dtype`, each as a tuple of `Prepared` parts. Some may be that already."""

    def part(given: Any, is_matrix: bool) -> Prepared:
        prepared = _as_prepared(given)
        if is_quantized(prepared.value):
            return prepared
        if spec.is_composed:  # Each product then quantises its own weights.
            return cast(prepared, dtype)
        if is_matrix and spec.recipe.weights:
            return prepared
        return dataclasses.replace(prepared, value=prepared.value.astype(dtype))

    def field(name: str) -> Any:
        given = getattr(params, name)
        return None if given is None else tuple(part(p, name in MATRICES) for p in parts_of(given))

    return ExpertParams(*map(field, _FIELDS))


def rounded(params: ExpertParams, spec: ExpertsSpec, *, for_backward: bool) -> ExpertParams:
    """The prepared `params`, with their matrices quantised if the recipe says so."""

    def field(name: str) -> tuple[Prepared, ...]:
        parts = getattr(params, name)
        sources = [part.value for part in parts]
        if is_quantized(sources[0]):
            return parts
        gated = has_halves(name, len(parts), spec.activation.is_gated)
        if for_backward:
            values, transposed = fp8.quantize_in_both_layouts(sources, gated=gated, call=spec.call)
        else:
            values = tuple(fp8.quantize_weights(w, gated=gated, call=spec.call) for w in sources)
            transposed = None
        return _holding(parts, values, transposed)

    if spec.is_composed or not spec.recipe.weights:
        return params
    return dataclasses.replace(params, **{name: field(name) for name in MATRICES})


def has_halves(name: str, parts: int, is_gated: bool) -> bool:
    """Whether the one array of the matrix `name` holds a gate and an up projection."""
    return name == "wi" and is_gated and parts == 1


def transposed_of(parts: Sequence[Prepared]) -> Transposed:
    """Weights that came quantised, and were not prepared, are transposed only now."""
    return parts[0].transposed or Transposed.of([part.value for part in parts])


def _holding(
    parts: Sequence[Prepared], values: Sequence[Any], transposed: Any
) -> tuple[Prepared, ...]:
    first, *rest = (dataclasses.replace(p, value=v) for p, v in zip(parts, values, strict=True))
    return dataclasses.replace(first, transposed=transposed), *rest


def cast(given: Any, dtype: Any) -> Prepared:
    """For composed passes and LoRA. JAX adds up the rounds' gradients in the dtype of `trained`."""
    prepared = _as_prepared(given)
    return Prepared(prepared.value.astype(dtype), widen(prepared.trained), prepared.gradient_dtype)


def _as_prepared(given: Any) -> Prepared:
    if isinstance(given, Prepared):
        return given
    return (
        Prepared(given, None, None) if is_quantized(given) else Prepared(given, given, given.dtype)
    )


def as_cotangents(sums: ExpertParams, params: ExpertParams) -> ExpertParams:
    """The cotangents of the prepared `params`, from a backward pass's sums."""

    def cotangent(prepared: Prepared, total: jax.Array) -> Prepared:
        return Prepared(None, total.astype(prepared.gradient_dtype), prepared.gradient_dtype)

    def field(name: str) -> Any:
        totals = getattr(sums, name)
        return None if totals is None else tuple(map(cotangent, getattr(params, name), totals))

    return ExpertParams(*map(field, _FIELDS))


def as_wide_cotangent(of: Prepared, sums: jax.Array) -> Prepared:
    """The cotangent of what `cast` returned."""
    return Prepared(None, sums.astype(wide_dtype(of.gradient_dtype)), of.gradient_dtype)


def map_prepared(function: Callable[..., Any], params: Any, *others: Any) -> Any:
    """`jax.tree.map` that takes each `Prepared` whole."""
    return jax.tree.map(function, params, *others, is_leaf=lambda node: isinstance(node, Prepared))


def values_of(tree: Any) -> Any:
    """`tree`, with each `Prepared` replaced by its value."""
    return map_prepared(lambda part: part.value if isinstance(part, Prepared) else part, tree)


def without_trained(tree: Any) -> Any:
    return map_prepared(lambda prepared: dataclasses.replace(prepared, trained=None), tree)


def to_save(params: ExpertParams) -> ExpertParams:
    """The prepared `params` without what the backward pass does not read."""
    params = without_trained(params)
    for name in MATRICES:
        if transposed := (parts := getattr(params, name))[0].transposed:
            params = dataclasses.replace(
                params, **{name: _holding(parts, [None] * len(parts), transposed)}
            )
    return params


def restored(saved: ExpertParams, hidden_size: int, width: int) -> ExpertParams:
    """What `to_save` left, fit for a forward pass again. `width` is that of the pre-activations."""
    for name, columns in ("wi", width), ("wo", hidden_size):
        if transposed := (parts := getattr(saved, name))[0].transposed:
            values = transposed.undone(columns, len(parts))
            saved = dataclasses.replace(saved, **{name: _holding(parts, values, transposed)})
    return saved
