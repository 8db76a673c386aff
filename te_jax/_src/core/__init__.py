# An unsupported JAX is refused before anything else can trip over it.
from te_jax._src.core import versions as versions
