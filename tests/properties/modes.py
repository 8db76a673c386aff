"""JAX's strict and debug modes, under each of which every public function must work."""

import contextlib
import gc

import jax

MODES = {
    "rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "dtype_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "x64": lambda: jax.enable_x64(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "checking_leaks": jax.checking_leaks,
    "enable_checks": lambda: jax.enable_checks(True),
    "key_reuse": lambda: jax.debug_key_reuse(True),
}


@contextlib.contextmanager
def entered(names):
    with contextlib.ExitStack() as stack:
        # The check for leaks collects garbage after every trace. Old objects need no look.
        gc.freeze()
        stack.callback(gc.unfreeze)
        for name in names:
            stack.enter_context(MODES[name]())
        yield
