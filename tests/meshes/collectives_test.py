"""What XLA's GPU compiler moves on each kind of mesh, for H100s that are not there."""

import collections
import dataclasses
import math

import jax
import pytest

import te_jax as te
from benchmarks import timing, virtual_h100
from te_jax._src.core import native
from tests.ep import hlo, layers
from tests.meshes.cases import MESHES

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs //third_party/pypi:gpu_compiler")

E, H, F, K, TOKENS = 8, 512, 768, 2, 16 * 80
CONFIG = dataclasses.replace(layers.CONFIG, hidden_size=H, expert_size=F, separate_gate=True)
MODEL = layers.Model(CONFIG, tokens=(16, 80), dtype="bfloat16")

# The elements of the large results, in both passes, by collective and dtype.
# A rank with T tokens exchanges four buffers of ranks * T rows.
EXPECTED = {
    "tensor": {
        ("all-to-all", "bf16"): 4 * TOKENS * H,
        ("all-reduce", "f32"): 2 * TOKENS // 2 * H,
    },
    "context": {
        ("all-to-all", "bf16"): 4 * TOKENS // 2 * H,
        ("all-reduce", "f32"): 3 * E // 2 * H * F,
    },
    "two expert axes": {("all-to-all", "bf16"): 4 * TOKENS * H},
    "replicated": {("all-reduce", "f32"): 2 * TOKENS * H},
    "sequence": {
        ("all-to-all", "bf16"): 4 * TOKENS // 2 * H,
        ("all-gather", "bf16"): 2 * TOKENS // 4 * H + 3 * E // 2 * H * F // 2,
        ("reduce-scatter", "f32"): 2 * TOKENS // 8 * H + 3 * E // 2 * H * F // 4,
    },
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_mesh_moves_just_what_it_must_and_stays_on_v2(name):
    sizes, parallel = MESHES[name]
    parallel = dataclasses.replace(parallel, capacity_factor=None)
    mesh = layers.make_mesh(devices=virtual_h100.devices(8), **sizes)
    shardings = layers.shardings(MODEL.types(), mesh, parallel)
    inputs = jax.tree.map(lambda t, s: t.update(sharding=s), MODEL.types(), shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), te.config.ep_transport("padded"):
        lowered = MODEL.step(parallel).lower(*inputs)
        calls = te.explain(MODEL.step(parallel), *inputs, platform="cuda").calls
    assert {call.backend for call in calls} == {"v2"}
    module = hlo.Module(lowered.compile(timing.CUBLAS_ONLY).as_text())
    assert native.target("te_experts_up") in {op.target for op, _ in module.walk()}

    moved = collections.Counter()
    for op, callers in module.walk():
        if op.collective == "all-to-all":
            assert any(link.is_annotated for link in (op, *callers))
        # An asynchronous one's type has its operands first, and then its results.
        skipped = len(op.arrays) // 2 * op.opcode.endswith("-start")
        for dtype, shape in op.arrays[skipped:] if op.collective else ():
            if math.prod(shape) > 4 * TOKENS * K:  # Beyond the slots and the router's gradient.
                moved[op.collective, dtype] += math.prod(shape)
    # XLA joins some small sums onto a large one.
    assert moved == pytest.approx(EXPECTED[name], rel=0.01)
