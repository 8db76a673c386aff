"""A separate gate is read where it lies. experts_test.py checks its values."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.layer.cases import EVERY_OPTION, backend_fixture, each, joined, normal, step
from tests.support import lower_for

backend = backend_fixture("cpu", "v2", "v2_portable")
CONFIG = dataclasses.replace(EVERY_OPTION, hidden_size=1024, expert_size=1024, separate_gate=True)


def test_init_moe_gives_the_halves_of_the_joined_layout():
    pair, whole = (
        te.init_moe(jax.random.key(0), dataclasses.replace(EVERY_OPTION, separate_gate=separate))
        for separate in (True, False)
    )
    assert [part.shape for part in (*pair.experts.wi, *pair.shared.bi)] == [(8, 16, 8)] * 2 + [
        (24,)
    ] * 2
    pair = dataclasses.replace(pair, experts=joined(pair.experts), shared=joined(pair.shared))
    jax.tree.map(np.testing.assert_array_equal, pair, whole)


@each("quantized", bfloat16=False, fp8=True)
def test_one_token_copies_no_weights(quantized, backend):
    if quantized and backend != "v2":
        pytest.skip("the emulation of FP8 dequantises the weights in either layout")

    def make():
        params = te.init_moe(jax.random.key(0), CONFIG, jnp.bfloat16)
        wi, wo = jax.tree.map(
            te.quantize if quantized else jnp.asarray, (params.experts.wi, params.experts.wo)
        )
        return dataclasses.replace(
            params, experts=dataclasses.replace(params.experts, wi=wi, wo=wo)
        )

    layer = jax.jit(functools.partial(te.moe, config=CONFIG))
    compiled = layer.lower(normal(1, 1024, dtype="bfloat16"), jax.eval_shape(make)).compile()
    one_expert = 3 * 1024 * 1024 * 2
    # XLA's own products, of the router and the shared expert, may ask cuBLAS for a workspace.
    workspace = max(map(int, re.findall(r"s8\[(\d+)\]", compiled.as_text())), default=0)
    assert compiled.memory_analysis().temp_size_in_bytes - workspace < one_expert / 10


@pytest.mark.usefixtures("cuda_library")
def test_a_training_step_is_fused_and_joins_no_weights():
    params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), CONFIG, jnp.bfloat16))
    inputs, function = (
        (normal(6, 1024, dtype="bfloat16"), params),
        functools.partial(step, config=CONFIG),
    )
    with te.config.compute_capability("9.0"):
        calls = te.explain(function, *inputs, platform="cuda").calls
        text = lower_for("cuda", function, *inputs)
    stages = {call.step: call.kernel for call in calls if call.step.startswith("experts")}
    assert len(stages) == 4 and set(stages.values()) == {"fused"}
    assert "8x1024x2048x" not in text
