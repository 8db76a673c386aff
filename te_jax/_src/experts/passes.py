"""The experts' forward and backward passes over the rows of one plan, on one device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core.arrays import take
from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.core.remat import PREACTIVATION_NAME
from te_jax._src.experts import primitives as stages
from te_jax._src.experts import quantized
from te_jax._src.experts.activations import Own, activate, activate_rows
from te_jax._src.experts.lora import with_update
from te_jax._src.experts.params import ExpertParams
from te_jax._src.experts.prepared import Prepared, map_prepared
from te_jax._src.experts.primitives import DownGrad, InputGrad, Up, WeightGrad
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.quantized import QuantizedRows
from te_jax._src.gemm import primitives as gemm
from te_jax._src.gemm import quantized as quantized_gemm
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, slot_dots, sum_slots

# The fewest columns that the fused weight gradient can address.
_NARROWEST_OPERAND = 8


class Gradients(NamedTuple):
    """What a backward pass returns, and can add to in place. None is a zero."""

    x: Any = None
    weights: Any = None
    params: ExpertParams = ExpertParams(None, None)  # Sums, for `prepared.as_cotangents`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Tokens with their routing. The methods take the `params` that `prepare` returns.

    Attributes:
      x: [T, H].
      weights: [T, k], at least float32.
      plan: Their rows.
      rounded: `x` in the recipe's format for rows, if it came that way.
    """

    x: Any
    weights: Any
    plan: Any
    rounded: QuantizedRows | None

    def forward(
        self, spec: ExpertsSpec, params: ExpertParams, *, keep: bool, into: Any = None
    ) -> tuple[jax.Array, Any]:
        """y [T, H], added in place to any `into`, and the pre-activations [R, W] if kept."""
        before, after = self._weights(spec)
        if spec.is_composed:
            rows, *kept = self._composed(spec, params, before)
        else:
            rows, *kept = self._in_stages(spec, _values(params), before, keep)
        y = sum_slots(rows, self.plan, after, into, call=spec.call)
        return y, spec.call.named(kept[0], PREACTIVATION_NAME) if keep else None

    def backward(
        self,
        spec: ExpertsSpec,
        params: ExpertParams,
        preactivation: jax.Array,
        dy: jax.Array,
        into: Gradients,
        weight_grad: Callable[..., Any] = stages.weight_grad,
    ) -> Gradients:
        """Adds to `into`, unless the passes are composed. `weight_grad` may replace that stage."""
        x, plan, call, values = self.x, self.plan, spec.call, _values(params)
        before, after = self._weights(spec)
        products: Any = quantized if spec.recipe.weights else stages

        def add_to(total: Any, wrt: tuple[Prepared, ...], *factors: Any, gather_lhs: bool) -> Any:
            if wrt[0].gradient_dtype is None:
                return None
            dtype = x.dtype if wrt[0].gradient_dtype == x.dtype else wide_dtype(x.dtype)
            operands = WeightGrad(factors[0], factors[1], total, plan)
            return weight_grad(operands, spec, gather_lhs=gather_lhs, dtype=dtype, parts=len(wrt))

        down = DownGrad(dy, values.wo[0], preactivation, after, plan)
        dpre, weighted, row_dots = products.down_grad(down, spec)
        dwo = add_to(into.params.wo, params.wo, weighted, dy, gather_lhs=False)
        drows = products.input_grad(InputGrad(dpre, values.wi, plan), spec)
        dx = sum_slots(drows, plan, before, into.x, call=call)

        if spec.weight_input:
            dweights = slot_dots(drows, x, plan, call=call)
            dproduct = (widen(dpre) * plan.of_rows(self.weights)[:, None]).astype(x.dtype)
        else:
            dweights, dproduct = take(row_dots, plan.slot_rows), dpre
            if values.bo is not None:
                dweights += slot_dots(values.bo[0], dy, _to_experts(plan), call=call)
        dwi = add_to(into.params.wi, params.wi, x, dproduct, gather_lhs=True)

        dbi, dbo = self._bias_grads(spec, params, dpre, dy)
        sums = ExpertParams(dwi, dwo, _add(into.params.bi, dbi), _add(into.params.bo, dbo))
        return Gradients(dx, _add(into.weights, dweights.astype(self.weights.dtype)), sums)

    def _weights(self, spec: ExpertsSpec) -> tuple[Any, Any]:
        """The routing weights of the experts' input and of their output, one of which is None."""
        return (self.weights, None) if spec.weight_input else (None, self.weights)

    def _in_stages(
        self, spec: ExpertsSpec, values: Any, input_weights: Any, keep: bool
    ) -> list[jax.Array]:
        """The experts' outputs [R, H], and any pre-activations."""
        x, plan = self.x, self.plan
        up = Up(x, values.wi, values.bi, input_weights, plan)
        down = values.wo[0], plan.group_sizes, None, values.bo and values.bo[0]
        if not spec.recipe.weights:
            hidden, *kept = stages.up(up, spec, keep_preactivation=keep)
            return [gemm.product(hidden, *down, **spec.gemm), *kept]
        if self.rounded is None:
            up = up._replace(x=quantized.quantize_rows(x, plan, spec))
        else:
            up = up._replace(x=self.rounded.take(plan.row_tokens))
        rows, *kept = quantized.up(up, spec, dtype=x.dtype, keep_preactivation=keep)
        return [quantized_gemm.product(rows, *down, call=spec.call, out_dtype=x.dtype), *kept]

    def _composed(
        self, spec: ExpertsSpec, params: ExpertParams, input_weights: Any
    ) -> list[jax.Array]:
        """The same from steps that JAX can differentiate."""
        plan, values = self.plan, map_prepared(Prepared.differentiable, params)

        def product(rows: jax.Array, matrices: Any, bias: jax.Array | None) -> jax.Array:
            operands = gemm.Operands(rows, matrices, plan.group_sizes, None, bias)
            if not spec.recipe.weights:
                return gemm.product(*operands, **spec.gemm)
            options: dict[str, Any] = {"call": spec.call, "out_dtype": rows.dtype}
            return quantized_gemm.differentiable_product(operands, spec.recipe, **options)

        rows = gather_rows(self.x, plan, input_weights, call=spec.call)
        pre = stages.side_by_side(lambda w, b: product(rows, w, b), values.wi, values.bi)
        pre = with_update(pre, rows, "wi", plan.group_sizes, spec)
        if isinstance(spec.activation, Own):
            hidden = activate_rows(spec.activation, pre, plan.used)
        else:  # Recomputing it saves its 16-bit input in place of float32 terms.
            function = functools.partial(activate, spec.activation)
            hidden = jax.checkpoint(function, prevent_cse=False)(pre)
        outputs = product(hidden, values.wo[0], values.bo and values.bo[0])
        return [with_update(outputs, hidden, "wo", plan.group_sizes, spec), pre]

    def _bias_grads(
        self, spec: ExpertsSpec, params: ExpertParams, dpre: jax.Array, dy: jax.Array
    ) -> tuple[Any, Any]:
        """They are small, so they are summed in at least float32 whatever their dtype."""
        sizes, wide = self.plan.group_sizes, wide_dtype(dy.dtype)
        dbi = dbo = None
        if params.bi is not None:
            sums = gemm.bias_grad(dpre, sizes, num_groups=len(sizes), out_dtype=wide, **spec.gemm)
            dbi = tuple(jnp.split(sums, len(params.bi), axis=1))
        if params.bo is not None:
            weights = jnp.ones_like(self.weights) if spec.weight_input else self.weights
            columns = jnp.tile(
                self.plan.of_rows(weights).astype(dy.dtype)[:, None], _NARROWEST_OPERAND
            )
            operands = WeightGrad(columns, dy, None, self.plan)
            dbo = (stages.weight_grad(operands, spec, gather_lhs=False, dtype=wide)[0][:, 0],)
        return dbi, dbo


def _values(params: ExpertParams) -> Any:
    return map_prepared(lambda prepared: prepared.value, params)


def _add(old: Any, new: Any) -> Any:
    return new if old is None else jax.tree.map(jnp.add, old, new)


def _to_experts(plan: Plan) -> Plan:
    """`plan` with each used slot pointing at its expert, in place of its row."""
    ends = jnp.cumsum(plan.group_sizes, dtype=jnp.int32)
    # The default method is a loop, which would keep the step out of a CUDA graph.
    experts = jnp.searchsorted(ends, plan.slot_rows, side="right", method="scan_unrolled")
    experts = jnp.where(plan.slot_rows >= 0, experts.astype(jnp.int32), -1)
    return dataclasses.replace(plan, slot_rows=experts)
