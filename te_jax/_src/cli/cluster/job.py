"""The processes that the user started, and how they talk to each other."""

import argparse
import contextlib
import dataclasses
import json
import os
import socket
import sys
import threading
from typing import Any, NoReturn

import jax

from te_jax._src.core import versions


def detect_launcher() -> str:
    """Names one of JAX's detection methods. Left to itself JAX tries all, and some ask servers."""
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return "ompi"
    if "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return "slurm"
    return "deactivate"


@dataclasses.dataclass(frozen=True)
class Job:
    """This process's place in the job. A process on its own has no `coordinator`."""

    timeout: int
    visible_gpus: str
    coordinator: str | None = None
    num_processes: int = 1
    process_id: int = 0

    @classmethod
    def join(cls, args: argparse.Namespace) -> "Job":
        """Connects to the other processes, if there are any, and initialises no device."""
        if args.coordinator_address is None and args.cluster_detection_method == "deactivate":
            ids = ",".join(map(str, args.local_device_ids or ()))
            return cls(args.timeout, ids or _visible_gpus())

        hung = (
            f"Connecting to {args.coordinator_address or 'the coordinator'} hung for "
            f"{args.timeout} s. Check that every process was started, each with its own id, and "
            "can reach that port on the host of process 0."
        )
        watchdog = threading.Timer(args.timeout, _give_up, [hung])
        watchdog.start()
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        try:
            jax.distributed.initialize(
                args.coordinator_address,
                args.num_processes,
                args.process_id,
                args.local_device_ids,
                cluster_detection_method=args.cluster_detection_method,
                initialization_timeout=2 * args.timeout,  # When this runs out, XLA aborts.
            )
        except Exception as error:
            _give_up(f"Connecting failed: {error}")
        finally:
            watchdog.cancel()
        state = versions.distributed_state()
        place = state.coordinator_address, state.num_processes, state.process_id
        return cls(args.timeout, _visible_gpus(), *place)

    def for_workers(self, name: str) -> "Job":
        """The same job on a new port, so that no worker meets what an earlier one left behind."""
        if self.coordinator is None:
            return self
        port = self.gather(f"{name}/port", _free_port() if self.process_id == 0 else None)[0]
        return dataclasses.replace(self, coordinator=f"{_host(self.coordinator)}:{port}")

    def connect_worker(self) -> None:
        jax.config.update("jax_cuda_visible_devices", self.visible_gpus)
        if self.coordinator is not None:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate",
                initialization_timeout=2 * self.timeout,
                coordinator_bind_address=f"{_bind_host()}:{self.coordinator.rpartition(':')[2]}",
            )

    def announce_failure(self, name: str) -> None:
        if self.coordinator is not None:
            versions.distributed_state().client.key_value_set(
                f"{name}/failed/{self.process_id}", "yes"
            )

    def has_failure(self, name: str) -> bool:
        return bool(
            self.coordinator
            and versions.distributed_state().client.key_value_dir_get(f"{name}/failed")
        )

    def gather(self, name: str, value: Any) -> list[Any]:
        """Every process's `value`, which JSON must be able to hold."""
        if self.coordinator is None:
            return [value]
        client = versions.distributed_state().client
        client.key_value_set(f"{name}/{self.process_id}", json.dumps(value))
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # What is missing says more.
            # Another process may yet spend a timeout on this step, and one on the next.
            client.wait_at_barrier(name, 3 * self.timeout * 1000)
        found = {int(key.rpartition("/")[2]): text for key, text in client.key_value_dir_get(name)}
        if missing := [str(i) for i in range(self.num_processes) if i not in found]:
            _give_up(f"Waiting for {name} hung. Look at the host of process {', '.join(missing)}.")
        return [json.loads(found[i]) for i in range(self.num_processes)]


def _visible_gpus() -> str:
    return jax.config.values["jax_cuda_visible_devices"]


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def _bind_host() -> str:
    """Workers listen on the interfaces on which JAX's coordinator does."""
    return _host(os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", "[::]:0"))


def _free_port() -> int:
    host = _bind_host().removeprefix("[::]").strip("[]")  # "" is every interface, without IPv6.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def _give_up(message: str) -> NoReturn:
    print(f"FAILED\n  {message}", file=sys.stderr, flush=True)
    os._exit(1)  # An orderly exit would wait for the other processes.
