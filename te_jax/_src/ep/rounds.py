"""Runs a rank's experts in buffers of a fixed capacity, in as many rounds as its rows need.

A round is a window of the rows sorted by expert. The first lies outside the loop, where it can
overlap communication, and is the only one that saves its pre-activations. Later rounds add to the
results in place, and compute their pre-activations again for the backward pass. Ranks need
different numbers of rounds, so a round holds no collective.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from te_jax._src.core import versions
from te_jax._src.core.call import Call
from te_jax._src.core.choice import Choice, Target, select_native
from te_jax._src.core.dtypes import wide_dtype, widen
from te_jax._src.core.meshes import vary_alike
from te_jax._src.core.primitive import Primitive
from te_jax._src.ep.layout import Layout
from te_jax._src.experts import primitives as stages
from te_jax._src.experts.gradient import FEW_TERMS
from te_jax._src.experts.params import ExpertParams
from te_jax._src.experts.passes import Batch, Gradients, Kept
from te_jax._src.experts.prepared import restored
from te_jax._src.experts.spec import ExpertsSpec

T = TypeVar("T")

# Each is another copy of both passes in the program. This covers 8 ranks at the default capacity.
_MAX_UNROLLED_ROUNDS = 4


def _is_unrolled(layout: Layout) -> bool:
    """Whether each later round is a conditional of its own, and not a turn of a loop.

    By default XLA captures conditionals in CUDA graphs, where the GPU decides them, but not loops.
    """
    return layout.max_rounds <= _MAX_UNROLLED_ROUNDS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchInRounds(Batch):
    """The tokens that a rank received, whose plan may have more rows than the capacity."""

    layout: Layout = dataclasses.field(metadata={"static": True})

    def forward(
        self, spec: ExpertsSpec, params: ExpertParams, lora: Any, *, keep: bool, into: Any = None
    ) -> tuple[jax.Array, Any]:
        y, kept = self._round(0).forward(spec, params, lora, keep=keep, into=into)
        # If JAX differentiates the rounds, x's gradient is a total of theirs too.
        x = self._as_total(self.x) if spec.is_composed else self.x

        def add_round(number: jax.Array, total: jax.Array) -> jax.Array:
            batch = dataclasses.replace(self._round(number), x=x.astype(y.dtype))
            return batch.forward(spec, params, lora, keep=False, into=total)[0]

        return self._later_rounds(add_round, self._as_total(y), spec).astype(y.dtype), kept

    def backward(
        self,
        spec: ExpertsSpec,
        params: ExpertParams,
        lora: Any,
        kept: Kept,
        dy: jax.Array,
        into: Gradients,
        weight_grad: Callable[..., Any] | None = None,
    ) -> Gradients:
        def add_round(number: jax.Array, total: Gradients) -> Gradients:
            batch, whole = self._round(number), restored(params, dy.shape[1], kept.width)
            _, recomputed = batch.forward(spec, whole, lora, keep=True)
            return batch.backward(spec, params, lora, recomputed, dy, total, _add_weight_grad)

        dx, dweights, sums, dlora = self._round(0).backward(
            spec, params, lora, kept, dy, into, _add_weight_grad
        )
        if self.layout.max_rounds > FEW_TERMS:
            sums = dataclasses.replace(sums, wi=_Running.of(sums.wi), wo=_Running.of(sums.wo))
        first = Gradients(self._as_total(dx), dweights, sums, dlora)
        dx, dweights, sums, dlora = self._later_rounds(add_round, first, spec)
        sums = dataclasses.replace(sums, wi=_Running.end(sums.wi), wo=_Running.end(sums.wo))
        return Gradients(dx.astype(dy.dtype), dweights, sums, dlora)

    def _round(self, number: Any) -> Batch:
        capacity = self.layout.capacity
        return Batch(
            self.x, self.weights, self.plan.window(number * capacity, capacity), self.rounded
        )

    def _as_total(self, rows: jax.Array) -> jax.Array:
        """The first round's [N, H] result, in the dtype in which later rounds add to it.

        A token has a term for each round that holds one of its slots. That can be many only if the
        rounds are, and if the ranks are too few to share its slots out.
        """
        layout = self.layout
        return rows if _is_unrolled(layout) or layout.ranks > layout.top_k else widen(rows)

    def _later_rounds(
        self, add_round: Callable[[jax.Array, T], T], total: T, spec: ExpertsSpec
    ) -> T:
        layout = self.layout
        if layout.max_rounds == 1:
            return total
        (rounds,) = _rounds_p(_Load(self.plan.group_sizes), call=spec.call, layout=layout)

        def add_if_needed(number: jax.Array, total: T) -> T:
            number, _ = vary_alike(
                number, rounds
            )  # vmap of a cond needs all operands to vary alike.
            return jax.lax.cond(number < rounds, add_round, lambda _, total: total, number, total)

        step = add_if_needed
        if spec.is_composed:
            # JAX differentiates this, so the loop's length is fixed. It sums the gradient of what
            # the activation closes over across devices inside a round, so all take the same rounds.
            axes = sorted(jax.typeof(rounds).manual_axis_type.varying, key=str)
            rounds, step = jax.lax.pmax(rounds, tuple(axes)), jax.checkpoint(add_if_needed)
        elif not _is_unrolled(layout):
            return jax.lax.fori_loop(jnp.int32(1), rounds, add_round, total)
        return jax.lax.fori_loop(1, layout.max_rounds, step, total, unroll=_is_unrolled(layout))


class _Running(NamedTuple):
    """The parts of a 16-bit weight gradient that many rounds add to.

    Rows are sorted by expert, so only a round's first expert can have had rows in earlier rounds.
    Keeping that one's sum in float32 is as good as keeping them all, which would take far more.
    """

    whole: tuple[jax.Array, ...]  # [E, K, N] each
    expert: jax.Array  # The last round's first expert, or -1
    exact: tuple[jax.Array, ...]  # [1, K, N] each: its sum

    @classmethod
    def of(cls, whole: tuple[jax.Array, ...] | None) -> Any:
        """`whole` itself if it is wide enough, or absent."""
        if whole is None or whole[0].dtype == wide_dtype(whole[0].dtype):
            return whole
        exact = tuple(jax.lax.empty((1, *part.shape[1:]), jnp.float32) for part in whole)
        return cls(*vary_alike(whole, jnp.int32(-1), exact))

    @classmethod
    def end(cls, total: Any) -> Any:
        return total.whole if isinstance(total, cls) else total


def _add_weight_grad(
    operands: stages.WeightGrad, spec: ExpertsSpec, *, dtype: Any, **options: Any
) -> Any:
    """`stages.weight_grad` onto an initial value that may have any dtype, or be `_Running`."""

    def add(total: tuple[jax.Array, ...] | None, sizes: jax.Array) -> tuple[jax.Array, ...]:
        plan = dataclasses.replace(operands.plan, group_sizes=sizes)
        options["dtype"] = dtype if total is None else total[0].dtype
        return stages.weight_grad(operands._replace(initial=total, plan=plan), spec, **options)

    total, sizes = operands.initial, operands.plan.group_sizes
    if not isinstance(total, _Running):
        return add(total, sizes)
    expert = jnp.argmax(sizes > 0).astype(jnp.int32)
    own = sizes[expert]

    def so_far(whole: jax.Array, exact: jax.Array) -> jax.Array:
        rounded = jax.lax.dynamic_slice_in_dim(whole, expert, 1)
        return jnp.where(expert == total.expert, exact, widen(rounded))

    def updated(whole: jax.Array, exact: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, exact.astype(whole.dtype), expert, 0)

    # Reading before the update in place spares XLA a copy of the whole.
    whole, exact = jax.lax.optimization_barrier(
        (total.whole, jax.tree.map(so_far, total.whole, total.exact))
    )
    exact = add(exact, own[None])
    whole = add(whole, jnp.where(own == sizes.sum(dtype=jnp.int32), 0, sizes))
    return _Running(jax.tree.map(updated, whole, exact), expert, exact)


# The number of rounds that a rank needs is a primitive, so that `explain` shows them.


class _Load(NamedTuple):
    group_sizes: Any


def _select(target: Target, _: _Load, *, call: Call, layout: Layout) -> Choice:
    choice = select_native(target, call=call)
    reason = f"{choice.reason}; " if choice.is_fallback else ""
    reason += f"up to {layout.max_rounds} rounds of {layout.capacity} rows, "
    if not _is_unrolled(layout):
        reason += "in a loop that waits for the host unless --xla_gpu_enable_command_buffer=+WHILE"
        return dataclasses.replace(choice, reason=reason, waits_for_host=True)
    reason += "as conditionals that a CUDA graph can hold"
    if target.platform == "cuda" and versions.SKIPPED_BRANCH_COPIES:
        totals = "weight gradients" if call.is_backward else "results"
        reason += f"; before jax 0.11, even a skipped round copies the {totals}"
    return dataclasses.replace(choice, reason=reason)


def _count(_: Choice, __: Any, load: _Load, *, call: Call, layout: Layout) -> list[jax.Array]:
    return [-(-load.group_sizes.sum(dtype=jnp.int32) // layout.capacity)]


_rounds_p = Primitive(
    "te_rounds",
    results=lambda *_, **__: [jax.ShapeDtypeStruct((), jnp.int32)],
    select=_select,
    run=_count,
)
