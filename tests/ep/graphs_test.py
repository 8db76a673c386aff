"""What `explain` says of CUDA graphs, copies and streams, against XLA's program for 8 H100s."""

import dataclasses
import functools
import pathlib
import re
import tempfile
from typing import NamedTuple

import jax
import pytest

import te_jax as te
from benchmarks import timing, virtual_h100
from te_jax._src.core import native
from tests.ep import hlo, layers

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs //third_party/pypi:gpu_compiler")

CONFIG = dataclasses.replace(layers.CONFIG, num_experts=16, hidden_size=256, expert_size=64)
WI_ON_A_RANK = [2, 256, 128]


class Step(NamedTuple):
    calls: tuple
    module: hlo.Module
    thunks: str  # A line for each. Those in a CUDA graph or on another stream are indented.

    def explained(self, step):
        return [call for call in self.calls if call.step == step]


@functools.cache
def compile_step(tokens=1000):
    """A forward and backward step in up to four rounds, at XLA's default flags."""
    model, parallel = layers.Model(CONFIG, tokens=(tokens,), dtype="bfloat16"), te.ExpertParallel()
    mesh = layers.make_mesh(devices=virtual_h100.devices(8), ep=8)
    shardings = layers.shardings(model.types(), mesh, parallel)
    inputs = jax.tree.map(lambda t, s: t.update(sharding=s), model.types(), shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        calls = te.explain(model.step(parallel), *inputs, platform="cuda").calls
        lowered = model.step(parallel).lower(*inputs)
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(timing.CUBLAS_ONLY | {"xla_dump_to": folder})
        (dump,) = pathlib.Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return Step(calls, hlo.Module(compiled.as_text()), dump.read_text())


@pytest.mark.parametrize("tokens", [1000, 1024], ids=["unaligned_rounds", "aligned_rounds"])
def test_rounds_and_their_kernels_are_captured_as_on_a_real_host(tokens):
    step = compile_step(tokens)
    assert {call.graph_safe for call in step.explained("rounds")} == {True}
    indents = re.findall(r"^( *)\d+: kConditional", step.thunks, re.M)
    assert len(indents) == 6
    assert all(indents)


def test_explain_says_whether_skipped_rounds_copy_the_weight_gradients():
    step = compile_step()
    copies = [
        op
        for op, callers in step.module.walk()
        if op.opcode == "copy" and op.arrays[0][1] == WI_ON_A_RANK
        if any(caller.opcode == "conditional" for caller in callers)
    ]
    _, backward = step.explained("rounds")
    assert ("skipped round copies the weight gradients" in backward.reason) == bool(copies)


def test_explain_says_that_an_exchange_with_nothing_to_overlap_is_synchronous():
    step = compile_step()
    exchanges = [op for op in step.module.entry if op.collective == "ragged-all-to-all"]
    assert any('"is_sync":true' in op.rest for op in exchanges)
    for call in step.explained("ep_send") + step.explained("ep_collect"):
        assert "synchronous on the compute stream" in call.reason


@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.remat], ids=["saved", "named"])
def test_xla_only_fills_the_preactivations_that_a_scan_stacks_and_in_32_bits(wrap):
    def loss(x, stacked):
        layer = wrap(lambda x, params: (te.moe(x, params, CONFIG)[0], None))
        return jax.lax.scan(layer, x, stacked)[0].sum()

    keys = jax.random.split(jax.random.key(0), 3)
    stacked = jax.eval_shape(jax.vmap(lambda key: te.init_moe(key, CONFIG, "bfloat16")), keys)
    sharding = jax.sharding.SingleDeviceSharding(virtual_h100.devices(8)[0])
    types = jax.ShapeDtypeStruct((500, 256), "bfloat16"), stacked
    types = jax.tree.map(lambda t: t.update(sharding=sharding), types)
    with te.config.compute_capability("9.0"):
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*types).compile(timing.CUBLAS_ONLY)
    written = [
        op.arrays[0]
        for op, _ in hlo.Module(compiled.as_text()).walk()
        if op.opcode == "copy" or (op.opcode == "fusion" and "kind=kCustom" not in op.rest)
        if 1000 in op.arrays[0][1] and op.largest >= 1000 * 64
    ]
    assert written == [("u32", [3, 1000, 64])]


def test_the_gpu_compiler_refuses_a_target_of_another_revision():
    mesh = layers.make_mesh(devices=virtual_h100.devices(8), ep=1)
    x = jax.ShapeDtypeStruct((4,), "float32")
    call = jax.jit(jax.ffi.ffi_call(native.target("te_experts_up", 0), x))
    lowered = call.lower(x.update(sharding=jax.NamedSharding(mesh, jax.P())))
    with pytest.raises(jax.errors.JaxRuntimeError, match="export again"):
        lowered.compile()


def test_on_auto_axes_the_kernel_is_chosen_on_the_compilers_shard():
    mesh = jax.sharding.Mesh(virtual_h100.devices(8), ("model",))

    def compiled(n):
        shapes = ((32, 64), jax.P()), ((4, 64, n), jax.P(None, None, "model")), ((4,), jax.P())
        operands = (
            jax.ShapeDtypeStruct(
                shape,
                "int32" if len(shape) == 1 else "bfloat16",
                sharding=jax.NamedSharding(mesh, spec),
            )
            for shape, spec in shapes
        )
        return jax.jit(te.grouped_gemm).lower(*operands).compile().as_text()

    assert "portable = true" in compiled(n=32) and "portable = false" in compiled(n=64)
