# An unsupported JAX is refused before anything else can trip over it.
from te_jax._src.base import versions as versions
