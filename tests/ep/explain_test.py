"""Which transport and stream an exchange gets, and what `explain` says of them."""

import dataclasses
import types

import jax
import pytest
from jax.sharding import AxisType

import te_jax as te
from te_jax._src.backends import ep_select
from te_jax._src.base import versions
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


def test_nothing_is_annotated_with_the_option_off_or_without_the_feature(monkeypatch):
    assert "_xla_stream_annotation" in lower_on_cpu()
    with te.config.stream_annotation(False):
        assert "_xla_stream_annotation" not in lower_on_cpu()
        assert {call.stream for call in explain("ep_")} == {"compute"}
    monkeypatch.setattr(versions, "_COMPUTE_ON", "a_name_that_jax_lacks")
    assert "_xla_stream_annotation" not in lower_on_cpu()


H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("kind", "domains", "ranks", "transport", "why"),
    [
        (None, 0, 8, "ragged", "a mesh of 8 fits in a host"),
        (None, 0, 16, "padded", "a mesh of 16 is larger than a host"),
        (H100, 1, 8, "ragged", "share one NVLink domain"),
        (H100, 2, 16, "padded", "spans 2 NVLink domains"),
        (H100, 1, 1, "padded", "there is one rank"),
        ("NVIDIA A100-SXM4-80GB", 1, 8, "ragged", "share one NVLink domain"),
        ("NVIDIA GB200", 1, 32, "ragged", "share one NVLink domain"),
        ("NVIDIA GB200", 1, 64, "padded", "fails above 32 ranks"),
        ("NVIDIA H100 PCIe", 1, 4, "padded", "may lack NVLink"),
        ("NVIDIA H200 NVL", 1, 4, "padded", "may lack NVLink"),
        ("NVIDIA L4", 1, 4, "padded", "may lack NVLink"),
    ],
)
def test_auto_is_ragged_only_where_xla_can_run_it(
    monkeypatch, kind, domains, ranks, transport, why
):
    gpus = [
        types.SimpleNamespace(device_kind=kind, slice_index=rank % domains)
        for rank in range(ranks if kind else 0)
    ]
    monkeypatch.setattr(ep_select, "_all_gpus", lambda: gpus)
    for call in explain("ep_send", ranks):
        assert call.kernel == transport
        assert transport in call.reason
        assert why in call.reason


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
