"""The number of rounds that a rank needs. It is a primitive so that `explain` shows the loop."""

import dataclasses

import jax
import jax.numpy as jnp

from te_jax._src.backends import routing
from te_jax._src.backends.choice import Choice, Target
from te_jax._src.backends.ep_layout import Layout
from te_jax._src.base.call import Call
from te_jax._src.primitives.primitive import Primitive


def count_rounds(group_sizes: jax.Array, layout: Layout, call: Call) -> jax.Array:
    return rounds_p(group_sizes, call=call, layout=layout)[0]


def _select(target: Target, *_: object, call: Call, layout: Layout) -> Choice:
    reason = (
        f"up to {layout.max_rounds} rounds of {layout.capacity} rows, in a loop whose condition "
        'waits for the host unless --xla_gpu_enable_command_buffer=+WHILE; overflow="drop" has none'
    )
    return dataclasses.replace(
        routing.select(target, call=call), reason=reason, waits_for_host=True
    )


rounds_p = Primitive(
    "te_rounds",
    results=lambda *_, **__: [jax.ShapeDtypeStruct((), jnp.int32)],
    select=_select,
    run=lambda _, __, sizes, *, layout, call: [-(-sizes.sum(dtype=jnp.int32) // layout.capacity)],
)
