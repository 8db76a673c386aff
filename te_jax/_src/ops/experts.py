"""`experts`: permute, both products, the activation and unpermute as one operation."""

from typing import Any

import jax
from jax.typing import ArrayLike

from te_jax._src.base import checks
from te_jax._src.base.activations import Activation, input_width, wide_dtype
from te_jax._src.base.call import Call
from te_jax._src.base.plan import Plan
from te_jax._src.base.quantized import QuantizedWeights, check_quantizable, check_quantization
from te_jax._src.ops.expert_passes import (
    ExpertParams,
    ExpertsSpec,
    experts_backward,
    experts_forward,
    experts_spec,
    prepare_params,
)
from te_jax._src.ops.permute import as_expert_ids, as_slot_weights
from te_jax._src.ops.token_shards import over_token_shards
from te_jax._src.primitives.permute import sort_slots
from te_jax._src.primitives.primitive import vary_alike

__all__ = ["ExpertParams", "experts"]


def experts(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    experts: ExpertParams,
    *,
    activation: Activation = "swiglu",
    weight_input: bool = False,
    quantization: str | None = None,
) -> jax.Array:
    """Computes `y[t] = sum over j of weights[t, j] * expert(x[t])`, for expert `expert_ids[t, j]`.

    An expert is `activation(x @ wi + bi) @ wo + bo`. For the backward pass only the inputs, the
    sort and the pre-activations are kept.

    Args:
      x: [T, H].
      expert_ids: [T, k] integers. An id outside [0, E) marks an unused slot.
      weights: [T, k].
      experts: The weights, which are cast to `x`'s dtype.
      activation: "swiglu", "geglu" or "clamped_swiglu" (gated); "gelu", "relu" or "squared_relu";
        or a function of each row, [R, W] -> [R, F], which is not fused.
      weight_input: Whether the weights scale an expert's input, as in Llama 4, and not its output.
      quantization: "fp8" runs the forward products and the input gradients in block-scaled FP8.
        `QuantizedWeights` for `wi` or `wo` imply it.

    Returns:
      [T, H], of `x`'s dtype.
    """
    call = Call.here("experts")
    x = checks.as_float("x", x)
    tokens, hidden_size = checks.check_shape("x", x, "T H")
    params = as_expert_params("experts", experts, activation, H=hidden_size)
    ids = as_expert_ids(expert_ids, tokens, params.wi.shape[0], call)
    slots = ids, as_slot_weights(weights, ids)
    spec = experts_spec(activation, weight_input, call, fp8=uses_fp8(x, params, quantization))

    def layer(x: jax.Array, slots: Any, params: ExpertParams, _: Any) -> tuple[jax.Array, None]:
        return local_experts(x, slots[0], slots[1], params, spec), None

    return over_token_shards(layer, x, slots, params)[0]


def uses_fp8(x: jax.Array, params: ExpertParams, quantization: str | None) -> bool:
    """Whether FP8 is asked for, by name or by quantised weights. Raises if it cannot be had."""
    check_quantization(quantization)
    arrays = {"x": x, "wi": params.wi, "wo": params.wo}
    plain = {name: a for name, a in arrays.items() if not isinstance(a, QuantizedWeights)}
    if quantization is None and len(plain) == len(arrays):
        return False
    for name, array in plain.items():
        check_quantizable(name, array.dtype)
    return True


def as_expert_params(
    name: str, params: Any, activation: Activation, leading: str = "E", **sizes: int
) -> ExpertParams:
    """`params` with arrays whose shapes fit each other, `activation` and the given `sizes`."""
    if not isinstance(params, ExpertParams):
        raise TypeError(f"{name} must be an ExpertParams; got {type(params).__name__}.")

    def checked(field: str, dims: str) -> Any:
        array = getattr(params, field)
        if field in ("bi", "bo") or not isinstance(array, QuantizedWeights):
            array = checks.as_float(f"{name}.{field}", array)
        dims = f"{leading} {dims}"
        shape = checks.check_shape(f"{name}.{field}", array, dims, **sizes)
        sizes.update(zip(dims.split(), shape, strict=True))
        return array

    wo = checked("wo", "F H")
    if isinstance(wo, QuantizedWeights) and wo.gated:
        raise ValueError(f"{name}.wo has no gate, so it must be quantised with gated=False.")
    width = input_width(activation, sizes["F"])
    width_name = "F" if width == sizes["F"] else "2F"
    sizes[width_name] = width
    wi = checked("wi", f"H {width_name}")
    bi = None if params.bi is None else checked("bi", width_name)
    bo = None if params.bo is None else checked("bo", "H")
    return ExpertParams(wi, wo, bi, bo)


def local_experts(
    x: jax.Array, expert_ids: jax.Array, weights: jax.Array, params: ExpertParams, spec: ExpertsSpec
) -> jax.Array:
    """`experts` on one device's checked arrays."""
    leaves, tree = jax.tree.flatten((x, expert_ids, weights, params))
    x, expert_ids, weights, params = jax.tree.unflatten(tree, vary_alike(*leaves))
    weights = weights.astype(wide_dtype(x.dtype))
    plan = sort_slots(expert_ids, params.wi.shape[0], call=spec.call)
    params = prepare_params(params, x.dtype, spec)
    # JAX differentiates a caller's own activation, which may close over parameters of its own.
    run = _inference if callable(spec.activation) else _with_fused_gradient
    return run(spec, x, weights, params, plan)


def _inference(
    spec: ExpertsSpec, x: jax.Array, weights: jax.Array, params: ExpertParams, plan: Plan
) -> jax.Array:
    return experts_forward(x, weights, params, plan, spec, keep_preactivation=False)[0]


def _forward(spec: ExpertsSpec, *inputs: Any) -> tuple[jax.Array, Any]:
    x, weights, params, plan = inputs
    y, preactivation = experts_forward(x, weights, params, plan, spec)
    return y, (inputs, preactivation)


def _backward(spec: ExpertsSpec, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    (x, weights, params, plan), preactivation = saved
    return *experts_backward(x, weights, params, plan, spec, preactivation, dy), None


_with_fused_gradient = jax.custom_vjp(_inference, nondiff_argnums=(0,))
_with_fused_gradient.defvjp(_forward, _backward)
