"""What `jax.export` needs to know about te_jax."""

import jax

from te_jax._src.base import native


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts te_jax's custom calls.

    The process that runs the exported function must import the same version of te_jax.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in native.TARGETS]
