"""Which kernels the layer runs on a GPU, found with no GPU."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest

import te_jax as te
from tests.layer.cases import EVERY_OPTION, PLAIN, each, normal, random_params, step
from tests.support import lower_for

pytestmark = pytest.mark.usefixtures("cuda_library", "an_h100")

Config = functools.partial(dataclasses.replace, PLAIN)


@pytest.fixture
def an_h100():
    with te.config.compute_capability("9.0"):
        yield


def inputs(config, dtype="bfloat16", tokens=6):
    return normal(tokens, config.hidden_size, dtype=dtype), random_params(config, dtype)


def explain(config, dtype="bfloat16"):
    function = functools.partial(step, config=config)
    return te.explain(function, *inputs(config, dtype), platform="cuda").calls


def up_results(function):
    """The types of the pre-activations that each fused up product writes."""
    text = lower_for("cuda", function, *inputs(PLAIN, tokens=60))  # More than a few
    return re.findall(r"@te_experts_up_r\d+\(.*-> \(tensor<\w+>, tensor<(\w+)>", text)


def test_a_step_is_ten_calls_and_copies_no_token():
    text = lower_for("cuda", functools.partial(step, config=PLAIN), *inputs(PLAIN))
    assert sorted(re.findall(r"custom_call @te_(\w+?)(?:_v2)?_r\d+\(", text)) == [
        "experts_down_grad",
        "experts_up",
        "experts_weight_grad",
        "experts_weight_grad",
        "grouped_gemm",
        "grouped_gemm",
        "route",
        "sort_slots",
        "sum_slots",
        "sum_slots",
    ]


@each(
    "config",
    every_option=EVERY_OPTION,
    weighted_input=Config(weight_input=True),
    ungated=Config(activation="squared_relu"),
)
def test_every_stage_is_fused_and_graph_safe(config):
    with te.config.enforce_v2_grouped_gemm(True):
        calls = explain(config)
    assert all(call.op == "moe" and call.graph_safe and not call.refused for call in calls)
    assert {call.kernel for call in calls if call.step.startswith("experts")} == {"fused"}


@each(
    "config, dtype, capability, why",
    float32=(PLAIN, "float32", "9.0", "16-bit operands"),
    odd_hidden_size=(Config(hidden_size=12), "bfloat16", "9.0", "multiple of 8, not 12"),
    odd_half_width=(Config(expert_size=4), "bfloat16", "9.0", "multiple of 8, not 4"),
    ampere=(PLAIN, "bfloat16", "8.0", "compute capability 9.0, not 8.0"),
)
def test_explain_says_why_the_experts_are_not_fused(config, dtype, capability, why):
    with te.config.compute_capability(capability):
        calls = explain(config, dtype)
    (up,) = (call for call in calls if call.step == "experts_up")
    assert up.reason.startswith("not fused") and why in up.reason
    assert all(call.backend == "v2" for call in calls)


def test_a_callers_activation_runs_between_plain_grouped_gemms():
    steps = [call.step for call in explain(Config(activation=jnp.tanh)) if not call.is_backward]
    assert steps[2:] == ["gather_rows", "grouped_gemm", "grouped_gemm", "sum_slots"]


def test_enforcement_covers_both_passes():
    with te.config.enforce_v2_grouped_gemm(True), jax.default_matmul_precision("highest"):
        refused = {call.step for call in explain(PLAIN, "float32") if call.refused}
        with pytest.raises(RuntimeError, match=r"moe at .*cases\.py:\d+.*enforce_v2.*TF32"):
            lower_for("cuda", functools.partial(step, config=PLAIN), *inputs(PLAIN, "float32"))
    assert refused == {"experts_up", "experts_down_grad", "experts_weight_grad", "grouped_gemm"}


def test_preactivations_are_written_only_for_a_backward_pass():
    def total(x, params):
        return te.moe(x, params, PLAIN)[0].sum()

    assert up_results(total) == ["0xbf16"]
    assert up_results(jax.grad(total)) == ["120x16xbf16"]
    assert up_results(jax.value_and_grad(jax.checkpoint(total))) == ["0xbf16", "120x16xbf16"]
