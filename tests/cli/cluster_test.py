"""`python -m te_jax cluster`."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
from absl.testing import flagsaver

from te_jax._src.cli.cluster import command, job, report
from te_jax._src.cli.cluster.outcome import Outcome, Trial
from te_jax._src.core import versions

FALLBACK_FLAG = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback=true"


def on_cpu(_, devices=1):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def run(*flags, faults="", processes=2, started=None, environment=on_cpu, patience=400):
    """Returns each process's exit status and all that they printed, which pytest shows too."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    shared = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COORD")}
    shared |= {"PYTHONPATH": os.pathsep.join(sys.path), "FAULTS": faults}
    script = Path(__file__).with_name("cluster_process.py")
    argv = [sys.executable, "-P", script, "cluster", "--cluster-detection-method=deactivate"]
    if processes > 1:
        shared["JAX_COORDINATOR_BIND_ADDRESS"] = address
        argv += [f"--coordinator-address={address}", f"--num-processes={processes}"]

    children, deadline = [], time.monotonic() + patience
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            for i in range(started or processes):
                own = [f"--process-id={i}"] if processes > 1 else []
                env = shared | environment(i)
                child = subprocess.Popen([*argv, *own, *flags], env=env, stdout=log, stderr=log)
                children.append(child)
            statuses = [child.wait(deadline - time.monotonic()) for child in children]
        finally:
            for child in children:
                child.kill()
                child.wait()
            log.seek(0)
            print(output := log.read())
    return statuses, output


def assert_says(output, *patterns):
    for pattern in patterns:
        assert re.search(pattern, output), f"{pattern!r} is not in:\n{output}"


def works(transport):
    return (
        rf"The {transport} transport\n"
        r"  the training step +OK.*\n  the evaluation +OK.*\n  the timed exchanges +OK.*\n"
        r"  the second training step +OK.*\n  dispatch +\S+ GB/s.*\n  combine +\S+ GB/s.*\n\n"
    )


def test_a_cluster_passes_though_a_transport_that_auto_does_not_take_aborts():
    statuses, output = run(faults="allow_ragged ragged_aborts")
    assert statuses == [0, 0]
    assert_says(
        output,
        rf"host +{re.escape(socket.gethostname())} \(processes 0, 1\)",
        r"devices +cpu x1 \(processes 0, 1\)",
        r"driver +\w+",
        r"mesh +data=1, ep=2",
        r"auto takes +the padded transport, because the platform is cpu",
        works("padded"),
        r"unfinished +the training step on one device crashed \(Aborted\) \(process 1\)",
        r"PASSED\n  The padded transport, which auto takes, works",
        r"matters only if you set TE_JAX_EP_TRANSPORT=ragged",
    )


def test_a_wrong_value_on_one_rank_fails_every_process():
    statuses, output = run(faults="wrong_value")
    assert statuses == [1, 1]
    assert_says(
        output,
        r"the training step +WRONG in .*\(process(es 0,)? 1\)",
        r"the evaluation +WRONG in y",
        r"the timed exchanges +WRONG",
        r"not tried +XLA has no ragged_all_to_all on cpu",
        r"FAILED\n.*\n  The padded transport gave wrong values",
    )


def test_a_stalled_rank_is_named_with_its_step():
    statuses, output = run("--timeout=15", faults="padded_stalls")
    assert statuses == [1, 1]
    assert_says(output, r"FAILED\n.*\n.*in process 1, the training step on one device hung for 15")


def test_a_process_that_never_connects_is_a_message():
    statuses, output = run("--timeout=1", started=1)
    assert statuses == [1]
    assert_says(output, r"FAILED\n  Connecting to 127.0.0.1:\d+ hung for 1 s")


def test_one_process_with_a_data_axis_fails_if_the_option_names_a_transport_that_raises():
    statuses, output = run(
        "--expert-parallel=2",
        "--te_jax_ep_transport=ragged",
        faults="allow_ragged",
        processes=1,
        environment=lambda i: on_cpu(i, devices=4),
    )
    assert statuses == [1]
    assert_says(
        output,
        r"mesh +data=2, ep=2",
        works("padded"),
        r"unfinished +the training step raised .*ragged",
        r"FAILED\n  The ragged transport, which the option ep_transport takes, does not work",
        r"Set TE_JAX_EP_TRANSPORT=padded",
    )


@pytest.mark.gpu
def test_four_nccl_ranks_that_share_the_gpu():
    def environment(rank):
        fallback = "" if versions.RAGGED_FALLS_BACK_UNASKED else f" {FALLBACK_FLAG}"
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        return {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_NET": "Socket",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "XLA_FLAGS": f"--xla_gpu_autotune_level=0{fallback}",
        }

    flags = "--local-device-ids=0", "--timeout=90"
    statuses, output = run(*flags, processes=4, environment=environment)
    assert statuses == [0] * 4, output
    assert_says(
        output,
        r"driver +for CUDA",
        r"mesh +data=1, ep=4",
        r"auto takes +.*the padded transport, because the job has 4 processes",
        works("padded"),
        works("ragged"),
        r"PASSED",
    )


def trial(transport, *, auto="ragged", error=0.0, seconds=1.0, ending=None, ranks=8):
    choices = {"platform": "gpu", "mesh": {"ep": ranks}, "option": "auto", "auto": auto}
    outcome = Outcome(
        steps=["the evaluation"],
        choices=choices,
        errors={"the training step": ("y", error)},
        speeds={"dispatch": (1e9, seconds)},
        ending=ending,
    )
    return Trial(transport, (outcome,))


@pytest.mark.parametrize(
    ("padded", "ragged", "passes", "advice"),
    [
        ({}, {"ending": "hung for 9 s"}, False, "Set TE_JAX_EP_TRANSPORT=padded"),
        ({"ending": "hung for 9 s"}, {}, True, "only if you set TE_JAX_EP_TRANSPORT=padded"),
        ({"error": float("inf")}, {}, False, "padded transport gave wrong values"),
        ({"error": 1.0, "ending": "hung"}, {}, False, "padded transport gave wrong values"),
        ({"auto": "padded"}, {"ending": "fallback to NCCL is not allowed"}, True, FALLBACK_FLAG),
        ({"auto": "padded"}, {"seconds": 0.5}, True, "ragged: its exchanges were 2.0 times"),
        ({"ranks": 1}, {}, True, "NO EXCHANGE WAS TESTED"),
    ],
)
def test_verdict(padded, ragged, passes, advice):
    passed, lines = report.verdict([trial("padded", **padded), trial("ragged", **ragged)])
    assert passed == passes
    assert advice in "\n".join(lines)


def parse(*flags, **variables):
    """Parses flags in an environment that has only the given variables."""
    with mock.patch.dict(os.environ, variables, clear=True), flagsaver.flagsaver():
        return command.parse_flags(["te_jax", "cluster", *flags])


SLURM = {"SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "2"}
VARIABLES = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_LOCAL_DEVICE_IDS": "2,3"}


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, None),
        ([], {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, None),
        ([], SLURM | {"SLURM_NTASKS": "1"}, None),
        (["--cluster-detection-method=deactivate"], SLURM, None),
        ([], SLURM, (None, None, None, None, "slurm")),
        ([], SLURM | {"OMPI_COMM_WORLD_SIZE": "2"}, (None, None, None, None, "ompi")),
        (["--cluster-detection-method=k8s"], {}, (None, None, None, None, "k8s")),
        (
            ["--num-processes=2", "--process-id=0"],
            VARIABLES,
            ("127.0.0.1:1", 2, 0, [2, 3], "deactivate"),
        ),
    ],
)
def test_jax_detects_only_the_cluster_that_something_names(flags, variables, expected):
    with (
        mock.patch.object(jax.distributed, "initialize") as initialize,
        mock.patch.object(jax.config, "update"),
    ):
        job.Job.join(parse(*flags, **variables))
    calls = [(*c.args, c.kwargs["cluster_detection_method"]) for c in initialize.call_args_list]
    assert calls == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("now", "unrecognized arguments: now"),
        ("--timeout=0", "must be at least 1"),
        ("--num-processes=2", "give all of --coordinator-address"),
        ("--coordinator-address=127.0.0.1 --num-processes=2 --process-id=0", "must be HOST:PORT"),
        ("--coordinator-address=127.0.0.1:1 --num-processes=2 --process-id=2", "from 0 to 1"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        parse(*flags.split())
    assert message in capsys.readouterr().err
