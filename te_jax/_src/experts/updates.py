"""LoRA's part in the experts' passes, on factors that are prepared.

Each of the four large products has a thin one before it, which multiplies the same rows by the
nearer factor. Those thin rows and the other factor are the large product's `Update`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.experts import primitives as stages
from te_jax._src.experts.activations import BUILT_IN
from te_jax._src.experts.lora import LoRA
from te_jax._src.experts.params import parts_of
from te_jax._src.experts.prepared import Prepared
from te_jax._src.experts.primitives import InputGrad, Up, Update, WeightGrad
from te_jax._src.experts.products import product
from te_jax._src.experts.spec import ExpertsSpec
from te_jax._src.formats.blocks import pad_to
from te_jax._src.gemm import primitives as gemm
from te_jax._src.permute.plan import Plan

_RANK_MULTIPLE = 8  # TMA needs rows that are multiples of 16 bytes.


def with_update(
    result: jax.Array, rows: jax.Array, lora: LoRA | None, name: str, plan: Plan, spec: ExpertsSpec
) -> jax.Array:
    """For composed passes: `result`, which is `rows` times "wi" or "wo", plus what `lora` adds."""
    if lora is None:
        return result
    a, b = (getattr(lora, f"{name}_{side}") for side in "ab")
    multiply = functools.partial(product, bias=None, sizes=plan.group_sizes, spec=spec)
    thin = _scaled(multiply(rows, a), lora.alpha / a.value.shape[-1])
    return result + jax.lax.concatenate([multiply(thin, part) for part in parts_of(b)], 1)


def padded(lora: LoRA) -> LoRA:
    """The same update, at a rank that the fused stages can address."""
    rank = lora.wi_a.value.shape[-1]

    def along(axis: int, factor: Prepared) -> Prepared:
        return jax.tree.map(lambda array: pad_to(array, _RANK_MULTIPLE, axis), factor)

    alpha = lora.alpha * ((rank + -rank % _RANK_MULTIPLE) / rank)
    factors = along(-1, lora.wi_a), along(-2, lora.wi_b), along(-1, lora.wo_a), along(-2, lora.wo_b)
    return LoRA(*factors, alpha=alpha)


class Updates(NamedTuple):
    """The updates of a plan's fused stages. Each is None without a `lora` of plain arrays."""

    lora: LoRA | None
    plan: Plan
    spec: ExpertsSpec

    def of_up(self, x: jax.Array) -> Update | None:
        if self.lora is None:
            return None
        return self._update(self._of_tokens(x, self.lora.wi_a), self.lora.wi_b)

    def of_down(self, activations: jax.Array) -> Update | None:
        if self.lora is None:
            return None
        thin = gemm.product(activations, self.lora.wo_a, self.plan.group_sizes, **self.spec.gemm)
        return self._update(thin, self.lora.wo_b)

    def of_down_grad(self, dy: jax.Array) -> Update | None:
        if self.lora is None:
            return None
        return self._update(self._of_tokens(dy, self.lora.wo_b.mT), self.lora.wo_a)

    def of_input_grad(self, dpre: jax.Array) -> Update | None:
        if self.lora is None:
            return None
        thin = stages.input_grad(InputGrad(dpre, parts_of(self.lora.wi_b), self.plan), self.spec)
        return self._update(thin, self.lora.wi_a)

    def wi_grads(
        self, x: jax.Array, thin: jax.Array, dthin: jax.Array, dproduct: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Of `wi_a` and `wi_b`, from the rows of the up product's update and of its gradient's."""
        assert self.lora
        db = self._sums(thin, dproduct)
        is_pair = isinstance(self.lora.wi_b, tuple)
        return self._sums_of_tokens(x, dthin, True), tuple(jnp.split(db, 2, -1)) if is_pair else db

    def wo_grads(
        self, weighted: jax.Array, thin: jax.Array, dthin: jax.Array, dy: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The same of `wo_a` and `wo_b`. `thin` has the routing weights, as `weighted` does."""
        return self._sums(weighted, dthin), self._sums_of_tokens(thin, dy, False)

    def _update(self, thin: jax.Array, factor: Any) -> Update:
        assert self.lora
        return Update(_scaled(thin, self.lora.alpha / self.lora.rank), parts_of(factor))

    def _of_tokens(self, tokens: jax.Array, factor: jax.Array) -> jax.Array:
        """The up stage is the product that gathers. Any ungated activation serves, unread."""
        spec = dataclasses.replace(self.spec, activation=BUILT_IN["relu"])
        operands = Up(tokens, (factor,), None, None, self.plan)
        return stages.up(operands, spec, keep_preactivation=True)[1]

    def _sums(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        sizes, dtype = self.plan.group_sizes, wide_dtype(lhs.dtype)
        return gemm.weight_grad(
            lhs, rhs, sizes, num_groups=len(sizes), out_dtype=dtype, **self.spec.gemm
        )

    def _sums_of_tokens(self, lhs: jax.Array, rhs: jax.Array, gather_lhs: bool) -> jax.Array:
        operands, dtype = WeightGrad(lhs, rhs, None, self.plan), wide_dtype(lhs.dtype)
        return stages.weight_grad(operands, self.spec, gather_lhs=gather_lhs, dtype=dtype)[0]


def _scaled(rows: jax.Array, scale: float) -> jax.Array:
    return (widen(rows) * scale).astype(rows.dtype)
