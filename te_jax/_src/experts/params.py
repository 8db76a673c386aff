"""The experts' parameters, as a caller gives them."""

import dataclasses
from typing import Any

import jax

from te_jax._src.core import checks
from te_jax._src.formats.quantized import QuantizedWeights, as_frozen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertParams:
    """The weights of E experts. W is 2F for a gated activation and F otherwise.

    Attributes:
      wi: [E, H, W], the gate half and then the up half, or a pair `(gate, up)` of [E, H, F].
        Arrays or `QuantizedWeights`.
      wo: [E, F, H], an array or `QuantizedWeights`.
      bi: [E, W], a pair of [E, F] if `wi` is one, or None.
      bo: [E, H] or None.
    """

    wi: Any
    wo: Any
    bi: Any = None
    bo: Any = None


def is_pair(parameter: Any) -> bool:
    """Whether it is a gate and an up projection, and not a list of numbers that spells an array."""
    return isinstance(parameter, tuple | list) and all(hasattr(part, "shape") for part in parameter)


def parts_of(parameter: Any) -> tuple[Any, ...]:
    """A checked parameter's pair, or else itself alone."""
    return parameter if isinstance(parameter, tuple) else (parameter,)


def named_matrices(params: ExpertParams) -> dict[str, Any]:
    """One of each kind, since the halves of a pair are stored alike."""
    return {"wi": parts_of(params.wi)[0], "wo": params.wo}


def expert_size(name: str, params: Any, leading: str = "E", **sizes: int) -> int:
    """F, from `params.wo`."""
    if not isinstance(params, ExpertParams):
        raise TypeError(f"{name} must be an ExpertParams; got {type(params).__name__}.")
    wo = params.wo if hasattr(params.wo, "shape") else checks.as_array(f"{name}.wo", params.wo)
    return checks.check_shape(f"{name}.wo", wo, f"{leading} F H", **sizes)[-2]


def as_expert_params(
    name: str, params: Any, is_gated: bool, leading: str = "E", **sizes: int
) -> ExpertParams:
    """`params` with arrays whose shapes fit each other, the activation and the given `sizes`."""
    sizes["F"] = expert_size(name, params, leading, **sizes)
    sizes["2F"] = 2 * sizes["F"]

    def checked(field: str, value: Any, dims: str) -> Any:
        if field.startswith("w") and isinstance(value, QuantizedWeights):
            value = as_frozen(f"{name}.{field}", value)
            if value.gated and field != "wi":
                raise ValueError(
                    f"{name}.{field} has no gate, so it must be quantised with gated=False."
                )
        else:
            value = checks.as_float(f"{name}.{field}", value)
        dims = f"{leading} {dims}"
        shape = checks.check_shape(f"{name}.{field}", value, dims, **sizes)
        sizes.update(zip(dims.split(), shape, strict=True))
        return value

    def gate_and_up(field: str, dims: str) -> Any:
        value = getattr(params, field)
        if not is_pair(value):
            return checked(field, value, f"{dims} {'2F' if is_gated else 'F'}")
        if len(value) != 2:
            raise ValueError(f"{name}.{field} must be one array or (gate, up); got {len(value)}.")
        if not is_gated:
            raise ValueError(
                f"{name}.{field} is a (gate, up) pair, but the activation has no gate."
            )
        gate, up = (checked(f"{field}[{i}]", part, f"{dims} F") for i, part in enumerate(value))
        if _storage(gate) != _storage(up):
            raise TypeError(
                f"The gate and up halves of {name}.{field} must be stored alike; "
                f"got {_storage(gate)} and {_storage(up)}."
            )
        return gate, up

    wo, wi = checked("wo", params.wo, "F H"), gate_and_up("wi", "H")
    if params.bi is not None and is_pair(params.bi) != is_pair(wi):
        raise ValueError(f"{name}.wi and {name}.bi must both be (gate, up) pairs, or neither.")
    bi = None if params.bi is None else gate_and_up("bi", "")
    return ExpertParams(wi, wo, bi, None if params.bo is None else checked("bo", params.bo, "H"))


def _storage(part: Any) -> str:
    if not isinstance(part, QuantizedWeights):
        return str(part.dtype)
    details = "" if part.format == "fp8" else f" in {part.format} with {part._scales.dtype} scales"
    return f"QuantizedWeights{details}"
