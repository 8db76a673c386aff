"""The number of rounds that a rank needs. It is a primitive so that `explain` shows them."""

import dataclasses

import jax
import jax.numpy as jnp

from te_jax._src.backends import routing
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.ep_layout import Layout
from te_jax._src.base.call import Call
from te_jax._src.primitives.primitive import Primitive

# Each is another copy of both passes in the program. This covers 8 ranks at the default capacity.
_MAX_UNROLLED_ROUNDS = 4


def count_rounds(group_sizes: jax.Array, layout: Layout, call: Call) -> jax.Array:
    return rounds_p(group_sizes, call=call, layout=layout)[0]


def is_unrolled(layout: Layout) -> bool:
    """Whether each later round is a conditional of its own, and not a turn of a loop.

    By default XLA captures conditionals in CUDA graphs, where the GPU decides them, but not loops.
    """
    return layout.max_rounds <= _MAX_UNROLLED_ROUNDS


def _select(target: Target, *_: object, call: Call, layout: Layout) -> Choice:
    form = (
        "as conditionals that a CUDA graph can hold"
        if is_unrolled(layout)
        else "in a loop that waits for the host unless --xla_gpu_enable_command_buffer=+WHILE"
    )
    return dataclasses.replace(
        routing.select(target, call=call),
        reason=f"up to {layout.max_rounds} rounds of {layout.capacity} rows, {form}",
        waits_for_host=not is_unrolled(layout),
    )


rounds_p = Primitive(
    "te_rounds",
    results=lambda *_, **__: [jax.ShapeDtypeStruct((), jnp.int32)],
    select=_select,
    run=lambda _, __, sizes, *, layout, call: [-(-sizes.sum(dtype=jnp.int32) // layout.capacity)],
)
