"""Runs the ranks of a job as processes on loopback, and never leaves one behind."""

import ctypes
import functools
import os
import selectors
import signal
import socket
import subprocess
import sys
import time

_PR_SET_PDEATHSIG = 1


def launch(command, ranks, *, patience=50.0, environment=lambda rank: {}):
    """Runs `command + [rank, coordinator address]` for each rank, and relays what they print.

    Raises as soon as a rank fails, or when none has printed for `patience` seconds: a stuck rank
    blocks the others in their next collective for good.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    shared = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = []
    try:
        for rank in range(ranks):
            process = subprocess.Popen(
                [*command, str(rank), address],
                env=shared | environment(rank),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            processes.append(process)
        _watch(processes, patience)
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def die_with_launcher():
    """A rank calls this first, so that it ends even if the launcher is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def join(rank, ranks, coordinator):
    """Starts `jax.distributed` on loopback, with one device for this rank."""
    # The launcher has no use for JAX, which is slow to import.
    import jax
    from jaxlib import _jax

    # JAX gives gloo no host name, and it would listen on whatever the machine's resolves to.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        coordinator,
        ranks,
        rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _watch(processes, patience):
    with selectors.DefaultSelector() as selector:
        for rank, process in enumerate(processes):
            selector.register(process.stdout, selectors.EVENT_READ, rank)
        start = time.monotonic()
        while selector.get_map():
            if not (ready := selector.select(patience)):
                raise TimeoutError(f"no rank has printed for {patience} s")
            for key, _ in ready:
                output = os.read(key.fd, 1 << 16)
                for line in output.decode(errors="replace").strip("\n").splitlines():
                    print(
                        f"[{time.monotonic() - start:4.0f} s, rank {key.data}] {line}", flush=True
                    )
                if not output:
                    selector.unregister(key.fileobj)
                    if status := processes[key.data].wait(patience):
                        raise ChildProcessError(f"rank {key.data} ended with status {status}")
