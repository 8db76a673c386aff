"""What the profiler sees of expert parallelism on a real GPU: its streams and its CUDA graphs."""

import dataclasses
import functools

import jax
import pytest

import te_jax as te
from tests.ep import layers
from tests.support import assert_close, cuda_graph

pytestmark = pytest.mark.gpu

# With six slots a token every capacity here exceeds the tokens, so there is no loop of passes.
CONFIG = dataclasses.replace(layers.CONFIG, router=te.RouterConfig(top_k=6))
MODEL = layers.Model(CONFIG, dtype="bfloat16", tokens=(96,))
EP_KERNELS = ("EpCountKernel", "EpSegmentsKernel", "EpPlaceKernel", "EpPackKernel")
GEMM_KERNELS = ("ProductKernel", "WeightGradKernel", "GroupedGemmKernel")
CAPTURED = ("FUSION", "CUBLAS", "CUBLASLT", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "WHILE")


@functools.cache
def on_one_device():
    return jax.device_get(MODEL.step()(*MODEL.inputs()))


def streams_of(launches, names):
    return {launch.stream for launch in launches if any(name in launch.kernel for name in names)}


@pytest.mark.parametrize("annotate", [True, False])
def test_exchange_and_gemms_share_a_stream_only_with_the_option_off(annotate):
    inputs = MODEL.inputs()
    mesh = layers.make_mesh(devices=jax.devices(), ep=1)
    with jax.set_mesh(mesh), te.config.stream_annotation(annotate):
        step = MODEL.step(te.ExpertParallel(chunks=2)).lower(*inputs).compile()
        results, launches = cuda_graph.launches(step, *inputs)
    assert_close(results, on_one_device(), "bfloat16")

    assert all(streams_of(launches, [name]) for name in EP_KERNELS), launches
    exchange, gemms = streams_of(launches, EP_KERNELS), streams_of(launches, GEMM_KERNELS)
    print(f"annotate={annotate}: exchange on {exchange}, GEMMs on {gemms}")
    assert gemms
    assert exchange.isdisjoint(gemms) == annotate
    # Unpacking is the kernel that also sums the experts' rows.
    assert exchange <= streams_of(launches, ["SumRowsKernel"])


@pytest.mark.parametrize(
    ("capacity_factor", "options", "waits"),
    [
        (0.3, {}, False),
        (0.2, {}, True),
        # Unlike the flag, the option cannot add WHILE to the default list.
        (0.2, {"xla_gpu_enable_command_buffer": ",".join(CAPTURED)}, False),
    ],
    ids=["four_rounds", "five_rounds", "five_rounds_with_loops_captured"],
)
def test_only_a_loop_of_rounds_outside_a_graph_waits_for_the_host(capacity_factor, options, waits):
    inputs = MODEL.inputs()
    options = {"xla_enable_command_buffers_during_profiling": True, **options}
    with jax.set_mesh(layers.make_mesh(devices=jax.devices(), ep=1)):
        parallel = te.ExpertParallel(capacity_factor=capacity_factor)
        step = MODEL.step(parallel).lower(*inputs).compile(options)
        jax.block_until_ready(step(*inputs))
        results, launches = cuda_graph.launches(step, *inputs)
    assert_close(results, on_one_device(), "bfloat16")
    # The profiler names each stream after what it did.
    streams = {launch.stream for launch in launches}
    assert any("MemcpyD2H" in stream for stream in streams) == waits, streams
