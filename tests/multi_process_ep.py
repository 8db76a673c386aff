"""Expert parallelism across four real processes on loopback.

By default the ranks are CPUs and talk through gloo. With `--nccl padded` or `--nccl ragged` they
share one GPU and talk through NCCL, which checks results and says nothing of speed.
"""

import argparse
import functools
import importlib.metadata
import sys

from tests.ep import launcher

RANKS = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", choices=["padded", "ragged"], help="run on a GPU, this transport")
    parser.add_argument("--only", metavar="CHECK", help="one function of tests/ep/rank_checks.py")
    parser.add_argument("rank", nargs="?", type=int, help="set by the launcher")
    parser.add_argument("coordinator", nargs="?", help="set by the launcher")
    args = parser.parse_args()
    if args.rank is None:
        environment = functools.partial(rank_environment, args.nccl)
        launcher.launch([sys.executable, *sys.argv], RANKS, environment=environment)
        print("PASSED")
    else:
        launcher.die_with_launcher()
        sys.stdout.reconfigure(line_buffering=True)
        run_rank(args.rank, args.coordinator, args.nccl, args.only)


def rank_environment(transport, rank):
    if transport is None:
        return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    }
    if transport == "ragged":
        environment["TE_JAX_EP_TRANSPORT"] = "ragged"
        if not importlib.metadata.version("jax").startswith("0.10."):  # It aborts on this flag.
            flag = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"
            environment["XLA_FLAGS"] += f" {flag}"
    return environment


def run_rank(rank, coordinator, transport, only):
    # The launcher has no use for JAX, which is slow to import.
    import jax

    from tests.ep import rank_checks

    launcher.join(rank, RANKS, coordinator)
    assert jax.default_backend() == ("gpu" if transport else "cpu")
    assert jax.device_count() == jax.process_count() == RANKS
    for check in [getattr(rank_checks, only)] if only else rank_checks.CHECKS:
        print(check.__name__)
        check("ragged-all-to-all" if transport == "ragged" else "all-to-all")


if __name__ == "__main__":
    main()
