"""Which transport and stream an exchange gets, and what `explain` says of them."""

import dataclasses
import types

import jax
import pytest
from jax.sharding import AxisType

import te_jax as te
from te_jax._src.core import driver, versions
from te_jax._src.ep import transports as ep_select
from tests.ep.layers import CONFIG, Model, make_mesh

pytestmark = pytest.mark.usefixtures("cuda_library")

MODEL = Model(dataclasses.replace(CONFIG, num_experts=64), tokens=(64, 32), dtype="bfloat16")


def explain(step, ranks=4, platform="cuda", **options):
    """The rows of the steps whose names begin with `step`."""
    mesh = jax.sharding.AbstractMesh((ranks,), ("ep",), (AxisType.Auto,))
    inputs = MODEL.inputs()
    with jax.sharding.use_abstract_mesh(mesh):
        report = te.explain(MODEL.step(te.ExpertParallel(**options)), *inputs, platform=platform)
    return [call for call in report.calls if call.step.startswith(step)]


def test_every_exchange_is_listed_on_the_collective_stream():
    calls = explain("ep_")
    assert [(call.step, call.is_backward) for call in calls] == [
        ("ep_plan", False),
        ("ep_send", False),
        ("ep_collect", False),
        ("ep_send", True),
        ("ep_collect", True),
    ]
    summary = {(call.op, call.backend, call.stream, call.graph_safe) for call in calls}
    assert summary == {("moe", "v2", "collective", True)}
    assert all(call.source.startswith("layers.py:") for call in calls)


def lower_on_cpu():
    with jax.set_mesh(make_mesh(ep=4)):
        return Model().step(te.ExpertParallel()).lower(*Model().inputs()).as_text()


def test_nothing_is_annotated_with_the_option_off():
    assert "_xla_stream_annotation" in lower_on_cpu()
    with te.config.stream_annotation(False):
        assert "_xla_stream_annotation" not in lower_on_cpu()
        assert {call.stream for call in explain("ep_")} == {"compute"}


H100 = "NVIDIA H100 80GB HBM3"
FALLBACK = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"


@pytest.fixture
def job(monkeypatch):
    """Gives the job GPUs of one NVLink domain, shared out among its processes."""

    def job(kind, count, processes, peers=True):
        gpus = [
            types.SimpleNamespace(device_kind=kind, slice_index=0, process_index=i % processes)
            for i in range(count if kind else 0)
        ]
        monkeypatch.setattr(ep_select, "_all_gpus", lambda: gpus)
        monkeypatch.setattr(jax, "process_count", lambda: processes)
        monkeypatch.setattr(driver, "all_gpus_are_peers", lambda: peers)

    return job


@pytest.mark.parametrize(
    ("kind", "ranks", "processes", "peers", "transport", "why"),
    [
        (None, 8, 1, True, "ragged", "a mesh of 8 fits in a host of 8 GPUs with one process"),
        (None, 16, 1, True, "padded", "a mesh of 16 is larger than a host"),
        (None, 8, 2, True, "padded", "the job has 2 processes"),
        (H100, 8, 1, True, "ragged", "one process has all the GPUs, with peer access"),
        (H100, 8, 1, False, "padded", "lack peer access"),
        (H100, 8, 8, True, "padded", "the job has 8 processes"),
        (H100, 16, 2, True, "padded", "the job has 2 processes"),
        (H100, 1, 1, True, "padded", "there is one rank"),
        ("NVIDIA A100-SXM4-40GB", 8, 1, True, "ragged", "with peer access"),
        ("NVIDIA A100-SXM4-40GB", 16, 1, True, "padded", "more than 8 ranks"),
        ("NVIDIA GB200", 8, 2, True, "padded", "the job has 2 processes"),
        ("NVIDIA H100 PCIe", 4, 1, True, "padded", "may lack NVLink"),
        ("NVIDIA H200 NVL", 4, 1, True, "padded", "may lack NVLink"),
        ("NVIDIA L4", 4, 1, True, "padded", "may lack NVLink"),
    ],
)
def test_auto_is_ragged_only_where_xla_is_sure_to_run_it(
    job, kind, ranks, processes, peers, transport, why
):
    job(kind, ranks, processes, peers)
    forward, backward = explain("ep_send", ranks)
    for call in forward, backward:
        assert call.kernel == transport
        assert transport in call.reason
        assert why in call.reason


@pytest.mark.parametrize(
    ("processes", "peers", "version", "flags", "graph_safe", "ending"),
    [
        (1, True, (0, 10, 2), "", True, "says so"),
        (8, True, (0, 10, 2), "", False, "waits for the host"),
        (1, False, (0, 10, 2), "", False, "waits for the host"),
        (8, True, (0, 11, 2), "", True, f"fails without {FALLBACK}"),
        (8, True, (0, 11, 2), f"{FALLBACK}=false", True, f"fails without {FALLBACK}"),
        (8, True, (0, 11, 2), f"{FALLBACK}=true", False, "waits for the host"),
    ],
)
def test_forced_ragged_says_what_each_jax_does_beyond_one_process(
    job, monkeypatch, processes, peers, version, flags, graph_safe, ending
):
    job(H100, 8, processes, peers)
    monkeypatch.setattr(versions, "RAGGED_FALLS_BACK_UNASKED", version < (0, 11))
    monkeypatch.setenv("XLA_FLAGS", flags)
    with te.config.ep_transport("ragged"), te.config.stream_annotation(False):
        call = explain("ep_send", 8)[0]
    assert (call.kernel, call.graph_safe) == ("ragged", graph_safe)
    assert call.reason.endswith(ending)


def test_the_option_forces_a_transport_and_the_cpu_refuses_ragged():
    assert explain("ep_send", platform="cpu")[0].kernel == "padded"
    with te.config.ep_transport("padded"):
        assert explain("ep_send")[0].kernel == "padded"
    with te.config.ep_transport("ragged"):
        assert explain("ep_send", 64)[0].kernel == "ragged"
        with pytest.raises(RuntimeError, match=r"ep_transport is ragged.* no ragged_all_to_all"):
            lower_on_cpu()


def test_loops_that_wait_for_the_host_are_reported():
    forward, backward = explain("rounds", 16)
    assert "up to 8 rounds of 512 rows" in forward.reason
    assert "waits for the host" in forward.reason
    assert backward.is_backward
    assert not forward.graph_safe
    with te.config.ep_transport("padded"):
        passes = explain("ep_send", 8)[0]
    assert "passes of 128 rows a rank waits for the host" in passes.reason
    assert not passes.graph_safe


@pytest.mark.parametrize(
    "options", [{"ranks": 8}, {"ranks": 8, "capacity_factor": 0.1, "overflow": "drop"}]
)
def test_the_whole_layer_is_graph_safe_with_few_rounds_or_none(options):
    assert {call.graph_safe for call in explain("", **options)} == {True}
