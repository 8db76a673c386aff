"""What the installed JAX can do."""

__all__ = ["is_collective_stream_supported"]


def is_collective_stream_supported() -> bool:
    """Whether work can be put on XLA's collective stream: on every JAX that te_jax imports on."""
    return True
