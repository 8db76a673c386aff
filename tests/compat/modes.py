"""JAX's strict and debug modes, in the combinations that the tests run."""

import contextlib
import gc

import jax

_STRICT = [(jax.numpy_rank_promotion, "raise"), (jax.numpy_dtype_promotion, "strict")]

MODES = {
    "strict": [*_STRICT, (jax.checking_leaks,), (jax.enable_checks, True)],
    "strict x64": [*_STRICT, (jax.enable_x64, True)],
    "debug_nans": [(jax.debug_nans, True)],
    "disable_jit": [(jax.disable_jit, True), (jax.debug_nans, True)],
}


@contextlib.contextmanager
def in_mode(name):
    with contextlib.ExitStack() as stack:
        gc.freeze()  # The check for leaks collects garbage after every trace.
        stack.callback(gc.unfreeze)
        for context, *arguments in MODES[name]:
            stack.enter_context(context(*arguments))
        yield
