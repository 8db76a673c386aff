"""The experts' forward and backward passes over the rows of one plan, on one device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type

from te_jax._src.core.arrays import take
from te_jax._src.core.dtypes import wide_dtype
from te_jax._src.core.remat import PREACTIVATION_NAME
from te_jax._src.experts import primitives as stages
from te_jax._src.experts import quantized
from te_jax._src.experts.activations import Own, activate, activate_rows
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import ExpertParams
from te_jax._src.experts.prepared import Prepared, transposed_of, values_of
from te_jax._src.experts.primitives import Down, DownGrad, InputGrad, Up, WeightGrad
from te_jax._src.experts.products import product_in_recipe
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.experts.updates import Updates, with_update
from te_jax._src.formats.quantized import QuantizedRows
from te_jax._src.gemm import primitives as gemm
from te_jax._src.gemm import quantized as quantized_gemm
from te_jax._src.permute.plan import Plan
from te_jax._src.permute.primitives import gather_rows, slot_dots, sum_slots

# The fewest columns that the fused weight gradient can address.
_NARROWEST_OPERAND = 8
_WORD = jnp.uint32


class Gradients(NamedTuple):
    """What a backward pass returns, and can add to in place. None is a zero."""

    x: Any = None
    weights: Any = None
    params: ExpertParams = ExpertParams(None, None)  # Sums, for `prepared.as_cotangents`
    lora: Any = None  # Sums, in at least float32


class Kept(NamedTuple):
    """What a forward pass keeps for the backward pass.

    `scan` first fills what it stacks with zeros, which XLA does twice as fast in 32 bits. So pairs
    of 16-bit pre-activations are seen as words, which on a GPU moves nothing.
    """

    stored: Any  # The pre-activations [R, W], or uint32 [R, W / 2]
    thin: Any  # With LoRA, the rows of both products' updates

    @classmethod
    def of(cls, preactivation: jax.Array, thin: Any = None) -> "Kept":
        rows, width = preactivation.shape
        if preactivation.dtype.itemsize != 2 or width % 2 != 0:
            return cls(preactivation, thin)
        return cls(bitcast_convert_type(preactivation.reshape(rows, width // 2, 2), _WORD), thin)

    @property
    def width(self) -> int:
        return self.stored.shape[1] * (2 if self.stored.dtype == _WORD else 1)

    def preactivation(self, dtype: Any) -> jax.Array:
        return bitcast_convert_type(self.stored, dtype).reshape(self.stored.shape[0], self.width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Tokens with their routing. The methods take `params` and any `lora` prepared and rounded.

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
        self, spec: ExpertsSpec, params: ExpertParams, lora: Any, *, keep: bool, into: Any = None
    ) -> tuple[jax.Array, Any]:
        """y [T, H], added in place to any `into`, and `Kept` if that is wanted."""
        before, after = self._weights(spec)
        if spec.is_composed:
            rows, kept = self._composed(spec, params, lora, before), None
        else:
            rows, kept = self._in_stages(spec, values_of(params), values_of(lora), before, keep)
        y = sum_slots(rows, self.plan, after, into, call=spec.call)
        return y, spec.call.named(kept, PREACTIVATION_NAME) if keep else None

    def backward(
        self,
        spec: ExpertsSpec,
        params: ExpertParams,
        lora: Any,
        kept: Kept,
        dy: jax.Array,
        into: Gradients,
        weight_grad: Callable[..., Any] = stages.weight_grad,
    ) -> Gradients:
        """Adds to `into`, unless the passes are composed. `weight_grad` may replace that stage."""
        x, plan, call, values = self.x, self.plan, spec.call, values_of(params)
        before, after = self._weights(spec)

        def add_to(total: Any, wrt: tuple[Prepared, ...], *factors: Any, gather_lhs: bool) -> Any:
            if wrt[0].gradient_dtype is None:
                return None
            dtype = x.dtype if wrt[0].gradient_dtype == x.dtype else wide_dtype(x.dtype)
            operands = WeightGrad(factors[0], factors[1], total, plan)
            return weight_grad(operands, spec, gather_lhs=gather_lhs, dtype=dtype, parts=len(wrt))

        updates, dlora = Updates(values_of(lora), plan, spec), None
        pre = kept.preactivation(dy.dtype)
        down = DownGrad(dy, values.wo[0], pre, after, plan, updates.of_down_grad(dy))
        if spec.recipe.weights:
            down, wi = down._replace(wo=transposed_of(params.wo)), transposed_of(params.wi)
            dpre, weighted, row_dots, drows = quantized.down_and_input_grads(down, wi, spec)
        else:
            dpre, weighted, row_dots = stages.down_grad(down, spec)
            up = InputGrad(dpre, values.wi, plan, updates.of_input_grad(dpre))
            drows = stages.input_grad(up, spec)
        dwo = add_to(into.params.wo, params.wo, weighted, dy, gather_lhs=False)
        dx = sum_slots(drows, plan, before, into.x, call=call)

        if spec.weight_input:
            dweights = slot_dots(drows, x, plan, call=call)
        else:
            dweights = take(row_dots, plan.slot_rows)
            if values.bo is not None:
                dweights += slot_dots(values.bo[0], dy, _to_experts(plan), call=call)
        dproduct = plan.weighted(dpre, before)
        dwi = add_to(into.params.wi, params.wi, x, dproduct, gather_lhs=True)
        if lora is not None:
            dlora = LoRA(
                *updates.wi_grads(x, kept.thin[0], plan.weighted(up.update.rows, before), dproduct),
                *updates.wo_grads(
                    weighted, plan.weighted(kept.thin[1], after), down.update.rows, dy
                ),
                alpha=lora.alpha,
            )

        dbi, dbo = self._bias_grads(spec, params, dpre, dy)
        sums = ExpertParams(dwi, dwo, _add(into.params.bi, dbi), _add(into.params.bo, dbo))
        dweights = _add(into.weights, dweights.astype(self.weights.dtype))
        return Gradients(dx, dweights, sums, _add(into.lora, dlora))

    def _weights(self, spec: ExpertsSpec) -> tuple[Any, Any]:
        """The routing weights of the experts' input and of their output, one of which is None."""
        return (self.weights, None) if spec.weight_input else (None, self.weights)

    def _in_stages(
        self, spec: ExpertsSpec, values: Any, lora: Any, input_weights: Any, keep: bool
    ) -> tuple[jax.Array, Kept | None]:
        """The experts' outputs [R, H], and what is kept."""
        x, plan, updates = self.x, self.plan, Updates(lora, self.plan, spec)
        up = Up(x, values.wi, values.bi, input_weights, plan, updates.of_up(x))
        wo, bo = values.wo[0], values.bo and values.bo[0]
        if not spec.recipe.weights:
            hidden, *kept = stages.up(up, spec, keep_preactivation=keep)
            down = Down(hidden, wo, bo, plan, updates.of_down(hidden))
            thin = lora and (up.update.rows, down.update.rows)
            return stages.down(down, spec), Kept.of(kept[0], thin) if keep else None
        if self.rounded is None:
            up = up._replace(x=quantized.quantize_rows(x, plan, spec))
        else:
            up = up._replace(x=self.rounded.take(plan.row_tokens))
        rows, *kept = quantized.up(up, spec, dtype=x.dtype, keep_preactivation=keep)
        options = {"call": spec.call, "out_dtype": x.dtype}
        outputs = quantized_gemm.product(rows, wo, plan.group_sizes, None, bo, **options)
        return outputs, Kept.of(kept[0]) if keep else None

    def _composed(
        self, spec: ExpertsSpec, params: ExpertParams, lora: Any, input_weights: Any
    ) -> jax.Array:
        """The outputs from steps that JAX can differentiate."""
        plan = self.plan
        product = functools.partial(product_in_recipe, sizes=plan.group_sizes, spec=spec)
        rows = gather_rows(self.x, plan, input_weights, call=spec.call)
        pre = stages.side_by_side(functools.partial(product, rows), params.wi, params.bi)
        pre = with_update(pre, rows, lora, "wi", plan, spec)
        if isinstance(spec.activation, Own):
            hidden = activate_rows(spec.activation, pre, plan.used)
        else:  # Recomputing it saves its 16-bit input in place of float32 terms.
            function = functools.partial(activate, spec.activation)
            hidden = jax.checkpoint(function, prevent_cse=False)(pre)
        outputs = product(hidden, params.wo[0], params.bo and params.bo[0])
        return with_update(outputs, hidden, lora, "wo", plan, spec)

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


def _add(old: Any, new: Any) -> Any:
    return new if old is None else jax.tree.map(jnp.add, old, new)


def _to_experts(plan: Plan) -> Plan:
    """`plan` with each used slot pointing at its expert, in place of its row."""
    ends = jnp.cumsum(plan.group_sizes, dtype=jnp.int32)
    # The default method is a loop, which would keep the step out of a CUDA graph.
    experts = jnp.searchsorted(ends, plan.slot_rows, side="right", method="scan_unrolled")
    experts = jnp.where(plan.slot_rows >= 0, experts.astype(jnp.int32), -1)
    return dataclasses.replace(plan, slot_rows=experts)
