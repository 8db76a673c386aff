"""Small operations on arrays that several folders need."""

import jax
import jax.numpy as jnp


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, with zeros where the index is out of range."""
    if array.shape[0] == 0:
        return jnp.zeros_like(array, shape=index.shape + array.shape[1:])
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def count_ids(ids: jax.Array, num_experts: int) -> jax.Array:
    """[E]: how often each expert's id occurs in `ids`. Other values are left out."""
    counts = jnp.zeros_like(ids, shape=num_experts)
    return counts.at[ids.ravel()].add(1, mode="drop", wrap_negative_indices=False)


def blank_unused(array: jax.Array, used: jax.Array, axis: int = 0) -> jax.Array:
    """`array` with zeros wherever `used`, which runs along `axis`, is False."""
    others = [other for other in range(array.ndim) if other != axis]
    return jnp.where(jnp.expand_dims(used, others), array, jnp.zeros((), array.dtype))


def blank_if_debugging(array: jax.Array, used: jax.Array, axis: int = 0) -> jax.Array:
    """Keeps rows that no kernel writes from alarming `jax_debug_nans` and `jax_debug_infs`."""
    is_debugging = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    return blank_unused(array, used, axis) if is_debugging else array


def sum_in_order(terms: jax.Array) -> jax.Array:
    """The sum over the first axis, by halves. XLA would choose its order by the other axes."""
    while len(terms) > 1:
        half = len(terms) // 2
        terms = jnp.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return terms[0]
