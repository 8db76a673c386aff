"""What the installed JAX can do."""

import jax

from te_jax.compat import _missing

__all__ = ["is_collective_stream_supported", "is_xla_ffi_collectives_supported"]

__getattr__ = _missing.getattr_of(__name__)


def is_collective_stream_supported() -> bool:
    """Whether work can be put on XLA's collective stream: on every JAX that te_jax imports on."""
    return True


def is_xla_ffi_collectives_supported() -> bool:
    """Whether an FFI handler could borrow XLA's communicator. te_jax has no need to."""
    return jax.__version_info__ >= (0, 11, 2)
