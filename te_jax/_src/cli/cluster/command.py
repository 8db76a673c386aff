"""Checks expert parallelism on a cluster. Start it as you would start training."""

import argparse
import os
import sys

import jax
from absl.flags import argparse_flags

from te_jax._src.cli.cluster import report, trial
from te_jax._src.cli.cluster.job import Job, detect_launcher
from te_jax._src.cli.cluster.outcome import Trial

_TRANSPORTS = ("padded", "ragged")


def parse_flags(argv: list[str]) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
        return int(text)

    def integers(text: str) -> list[int]:
        return [int(part) for part in text.split(",")]

    parser = argparse_flags.ArgumentParser(prog="python -m te_jax cluster", description=__doc__)
    parser.add_argument(
        "--coordinator-address",
        metavar="HOST:PORT",
        default=os.environ.get("JAX_COORDINATOR_ADDRESS") or None,
        help="where process 0 listens (default: JAX_COORDINATOR_ADDRESS)",
    )
    parser.add_argument("--num-processes", metavar="N", type=positive, help="in the whole job")
    parser.add_argument("--process-id", metavar="I", type=int, help="this one's, from 0")
    parser.add_argument(
        "--local-device-ids",
        metavar="I,J,...",
        type=integers,
        default=os.environ.get("JAX_LOCAL_DEVICE_IDS") or None,
        help="the GPUs that this process takes (default: JAX_LOCAL_DEVICE_IDS)",
    )
    parser.add_argument(
        "--cluster-detection-method",
        choices=("slurm", "ompi", "mpi4py", "k8s", "deactivate"),
        default=detect_launcher(),
        help="where JAX finds what the flags leave out (default: slurm or ompi, if one of them "
        "started several processes)",
    )
    parser.add_argument(
        "--expert-parallel",
        metavar="RANKS",
        type=positive,
        help="the size of the expert axis (default: all devices)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=300,
        help="after which a step counts as hung (default: %(default)s)",
    )
    args = parser.parse_args(argv[2:])

    address, count, index = given = args.coordinator_address, args.num_processes, args.process_id
    if args.cluster_detection_method == "deactivate" and 0 < given.count(None) < len(given):
        parser.error(
            "with no cluster to detect, give all of --coordinator-address (or "
            "JAX_COORDINATOR_ADDRESS), --num-processes and --process-id, or none"
        )
    if address is not None and not (":" in address and address.rpartition(":")[2].isdecimal()):
        parser.error(f"the coordinator's address must be HOST:PORT; got {address!r}")
    if None not in (count, index) and not 0 <= index < count:
        parser.error(f"--process-id must be from 0 to {count - 1}; got {index}")
    return args


def main(args: argparse.Namespace) -> None:
    job = Job.join(args)
    trials: list[Trial] = []
    for transport in _TRANSPORTS:
        choices = report.choices(trials)
        if refusal := choices.get("refusals", {}).get(transport):
            trials.append(Trial(transport, refusal=refusal))
        else:
            trials.append(trial.run(job, transport, args.expert_parallel))

    passed, advice = report.verdict(trials)
    if job.process_id == 0:
        print(*report.describe(trials), sep="\n")
        print("PASSED" if passed else "FAILED", *advice, sep="\n  ", flush=True)
    # This waits for process 0 to print: a launcher ends all processes when one of them fails.
    jax.distributed.shutdown()
    sys.exit(0 if passed else 1)
