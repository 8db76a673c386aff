"""`python -m te_jax` on loopback, with the faults that the variable FAULTS names.

multiprocessing imports this file again in each worker, so the faults reach the workers too.
"""

import ctypes
import dataclasses
import functools
import os
import resource
import runpy
import signal
import threading

import jax
import jax.numpy as jnp
from jaxlib import _jax

from te_jax._src.cli.cluster import workload
from te_jax._src.core.options import Options
from te_jax._src.ep import transports
from te_jax._src.ep.exchange import Exchange

_PR_SET_PDEATHSIG = 1


def wrong_value():
    """Rank 1 receives the first of its tokens with the wrong sign."""
    all_to_all = Exchange._all_to_all

    def corrupt(self, x):
        x = all_to_all(self, x)
        is_hit = (jax.lax.axis_index("ep") == 1) & (x.dtype == jnp.bfloat16)
        return jnp.where(is_hit & (jnp.arange(len(x)) == 0)[:, None], -x, x)

    Exchange._all_to_all = corrupt


def allow_ragged():
    """The ragged transport gets as far as XLA, which has none for the CPU."""
    select = transports.select_exchange
    transports.select_exchange = lambda *args: dataclasses.replace(select(*args), refusal=None)


def in_process_1(transport, action):
    """Takes the place of the first computation."""
    train = workload._train

    def faulty(*args):
        if jax.process_index() == 1 and Options.current().ep_transport == transport:
            action()
        return train(*args)

    workload._train = faulty


FAULTS = {
    "wrong_value": wrong_value,
    "allow_ragged": allow_ragged,
    "padded_stalls": lambda: in_process_1("padded", threading.Event().wait),
    "ragged_aborts": lambda: in_process_1("ragged", os.abort),
}

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# JAX gives gloo no host name, and it would listen on whatever the machine's resolves to.
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
for fault in os.environ["FAULTS"].split():
    FAULTS[fault]()

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # End if the test is killed.
    runpy.run_module("te_jax", run_name="__main__")
