"""Where and when XLA's real GPU compiler runs expert parallelism, on 8 H100s that are not there."""

import dataclasses
import functools

import jax
import pytest

import te_jax as te
from benchmarks import timing, virtual_h100
from te_jax._src.core import native
from te_jax._src.core.versions import compute_on
from tests.ep import hlo, layers

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs //third_party/pypi:gpu_compiler")

MODEL = layers.Model(
    dataclasses.replace(layers.CONFIG, num_experts=16, hidden_size=1024, expert_size=1024),
    tokens=(8192,),
    dtype="bfloat16",
)
EVERYTHING = te.ExpertParallel(data_axes=("data",), fsdp_axes=("data",), chunks=2)
KERNELS = {native.target(f"te_ep_{name}_v2") for name in ("count", "plan", "pack", "unpack")}


@functools.cache
def compile_step(parallel, transport, annotate=True, model=MODEL):
    """The HLO of a forward and backward step on a mesh of 2x4."""
    mesh = layers.make_mesh(devices=virtual_h100.devices(8), data=2, ep=4)
    inputs = model.types()
    shardings = layers.shardings(inputs, mesh, parallel)
    inputs = jax.tree.map(lambda t, sharding: t.update(sharding=sharding), inputs, shardings)
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        te.config.ep_transport(transport),
        te.config.stream_annotation(annotate),
    ):
        lowered = model.step(parallel, layers.remat).lower(*inputs)
    options = timing.CUBLAS_ONLY | {"xla_gpu_enable_latency_hiding_scheduler": True}
    return hlo.Module(lowered.compile(options).as_text())


def assert_on_the_collective_stream(module):
    calls = [(op, callers) for op, callers in module.walk() if op.target.startswith("te_ep_")]
    assert {op.target for op, _ in calls} == KERNELS
    for op, callers in calls:
        wrappers = [caller for caller in callers if caller.opcode.endswith("-start")]
        assert any(wrapper.is_annotated for wrapper in wrappers), f"{op.target} is not wrapped"


def is_exchange(op):
    return op.collective in ("all-to-all", "ragged-all-to-all")


def is_gemm(op):
    return op.target.startswith(("te_grouped_", "te_experts_"))


@pytest.mark.parametrize(
    ("parallel", "transport"),
    [
        (EVERYTHING, "ragged"),
        (EVERYTHING, "padded"),
        (te.ExpertParallel(capacity_factor=1.0), "padded"),
    ],
    ids=["ragged", "padded", "padded_in_passes"],
)
def test_kernels_and_exchanges_are_annotated_and_gemms_are_not(parallel, transport):
    module = compile_step(parallel, transport)
    assert_on_the_collective_stream(module)
    for wanted, annotated in (is_exchange, True), (is_gemm, False):
        chains = [(op, *callers) for op, callers in module.walk() if wanted(op)]
        assert {any(op.is_annotated for op in chain) for chain in chains} == {annotated}


@pytest.mark.parametrize("transport", ["ragged", "padded"])
def test_the_compiler_does_not_widen_fp8_tokens(transport):
    model = dataclasses.replace(MODEL, config=dataclasses.replace(MODEL.config, quantization="fp8"))
    module = compile_step(te.ExpertParallel(), transport, model=model)
    assert_on_the_collective_stream(module)
    moved = [op.arrays[-1] for op, _ in module.walk() if is_exchange(op)]
    tokens = sorted(dtype for dtype, shape in moved if shape[-1] == MODEL.config.hidden_size)
    # Tokens go out twice under remat; results and both gradients travel in 16 bits.
    assert tokens == ["bf16"] * 3 + ["f8e4m3fn"] * 2


def test_the_check_fails_with_the_option_off():
    module = compile_step(te.ExpertParallel(), "ragged", annotate=False)
    assert not any(op.is_annotated for op, _ in module.walk())
    with pytest.raises(AssertionError, match="is not wrapped"):
        assert_on_the_collective_stream(module)


@pytest.mark.parametrize("transport", ["ragged", "padded"])
def test_a_gemm_runs_while_another_chunk_travels(transport):
    module = compile_step(EVERYTHING, transport)
    in_flight, overlapped = set(), []
    for op in module.entry:
        inside = [instruction for instruction, _ in module.walk([op])]
        if op.opcode.endswith("-start") and any(map(is_exchange, inside)):
            in_flight.add(op.name)
        elif op.opcode.endswith("-done"):
            in_flight.difference_update(op.references)
        elif in_flight and op.opcode != "while" and any(map(is_gemm, inside)):
            overlapped.append(op.name)
    assert overlapped


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="XLA rejects even jnp.where inside compute_on"
)
def test_inside_the_callers_own_compute_on():
    tokens = jax.NamedSharding(layers.make_mesh(devices=virtual_h100.devices(8), ep=8), jax.P("ep"))

    @jax.shard_map(mesh=tokens.mesh, in_specs=tokens.spec, out_specs=tokens.spec)
    def there_and_back(x, ids):
        def thunk():
            return te.ep.combine(*te.ep.dispatch(x, ids, 16, axis_name="ep")[::2])

        return compute_on("gpu_stream:collective", thunk)

    step = jax.jit(jax.grad(lambda x, ids: (there_and_back(x, ids) ** 2).sum()))
    inputs = (jax.ShapeDtypeStruct((64, 8), t, sharding=tokens) for t in ("float32", "int32"))
    assert_on_the_collective_stream(hlo.Module(step.lower(*inputs).compile().as_text()))
