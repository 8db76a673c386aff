"""What the profiler sees of expert parallelism on a real GPU: its streams and its CUDA graphs."""

import jax
import pytest

import te_jax as te
from tests.ep import layers
from tests.support import assert_close, cuda_graph

pytestmark = pytest.mark.gpu

EP_KERNELS = ("EpCountKernel", "EpSegmentsKernel", "EpPlaceKernel", "EpPackKernel")
GEMM_KERNELS = ("ProductKernel", "WeightGradKernel", "GroupedGemmKernel")
CAPTURED = ("FUSION", "CUBLAS", "CUBLASLT", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "WHILE")


def streams_of(launches, names):
    return {launch.stream for launch in launches if any(name in launch.kernel for name in names)}


@pytest.mark.parametrize("annotate", [True, False])
def test_exchange_and_gemms_share_a_stream_only_with_the_option_off(annotate):
    model = layers.Model(dtype="bfloat16", tokens=(96,))
    inputs = model.inputs()
    expected = model.step()(*inputs)
    mesh = layers.make_mesh(devices=jax.devices(), ep=1)
    with jax.set_mesh(mesh), te.config.stream_annotation(annotate):
        step = model.step(te.ExpertParallel(chunks=2)).lower(*inputs).compile()
        results, launches = cuda_graph.launches(step, *inputs)
    assert_close(results, jax.device_get(expected), "bfloat16")

    assert all(streams_of(launches, [name]) for name in EP_KERNELS), launches
    exchange, gemms = streams_of(launches, EP_KERNELS), streams_of(launches, GEMM_KERNELS)
    print(f"annotate={annotate}: exchange on {exchange}, GEMMs on {gemms}")
    assert gemms
    assert exchange.isdisjoint(gemms) == annotate
    # Unpacking is the kernel that also sums the experts' rows.
    assert exchange <= streams_of(launches, ["SumRowsKernel"])


def test_rounds_do_not_wait_for_the_host_if_xla_may_capture_loops():
    model = layers.Model(dtype="bfloat16", tokens=(96,))
    inputs = model.inputs()
    expected = jax.device_get(model.step()(*inputs))
    options = {
        # Unlike the flag, the option cannot add to the default list.
        "xla_gpu_enable_command_buffer": ",".join(CAPTURED),
        "xla_gpu_graph_min_graph_size": 1,
        "xla_enable_command_buffers_during_profiling": True,
    }
    with jax.set_mesh(layers.make_mesh(devices=jax.devices(), ep=1)):
        step = model.step(te.ExpertParallel(capacity_factor=0.4)).lower(*inputs).compile(options)
        jax.block_until_ready(step(*inputs))
        results, launches = cuda_graph.launches(step, *inputs)
    assert_close(results, expected, "bfloat16")
    assert not [launch.kernel for launch in launches if not launch.in_graph]
