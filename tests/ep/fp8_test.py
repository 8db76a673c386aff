"""Under `quantization="fp8"`, tokens travel as FP8 with their scales."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import te_jax as te
from tests.ep.layers import CONFIG, Model, make_mesh
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.usefixtures("on_cpu")

# A row is two blocks, and is padded.
MODEL = Model(dataclasses.replace(CONFIG, hidden_size=136, quantization="fp8"))


def test_values_and_gradients_with_rounds_chunks_and_fsdp():
    y, stats, (dx, (dparams,)) = jax.device_get(MODEL.step()(*MODEL.inputs()))
    parallel = te.ExpertParallel(
        data_axes=("data",), fsdp_axes=("data",), capacity_factor=0.7, chunks=2
    )
    with jax.set_mesh(make_mesh(data=2, ep=2)):
        results = jax.device_get(MODEL.step(parallel)(*MODEL.inputs()))

    # Only wi's gradient can tell: it comes from the rounded tokens, the only ones that arrive.
    dwi = results[2][1][0].experts.wi
    assert 1e-3 < relative_error(dwi, dparams.experts.wi) < 0.04
    dparams = dataclasses.replace(dparams, experts=dataclasses.replace(dparams.experts, wi=dwi))
    assert_close(results, (y, stats, (dx, [dparams])), "float32")


def test_what_is_on_the_wire():
    with jax.set_mesh(make_mesh(ep=4)):
        text = MODEL.step(te.ExpertParallel()).lower(*MODEL.inputs()).as_text()
    moved = re.findall(r"all_to_all.* -> tensor<48x(\w+)>", text)
    tokens, scales, slots = "144xf8E4M3FN", "2xf32", "4xf32"
    assert sorted(moved) == sorted([tokens, scales, slots, "136xf32", "136xf32", "136xf32", slots])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_weights_quantised_beforehand(axis_type):
    x, (params,), mask, _ = MODEL.inputs()
    experts = te.ExpertParams(
        te.quantize(params.experts.wi, gated=True), te.quantize(params.experts.wo)
    )
    params = jax.device_get(dataclasses.replace(params, experts=experts))

    def layer(parallel, x, params):
        y, pull_back = jax.vjp(
            lambda x: te.moe(x, params, MODEL.config, mask=mask, parallel=parallel)[0], x
        )
        return y, pull_back(np.ones(x.shape, x.dtype))

    run = jax.jit(layer, static_argnums=0)
    expected = jax.device_get(run(None, x, params))
    with jax.set_mesh(make_mesh(axis_type, data=2, ep=4)):
        parallel = te.ExpertParallel(fsdp_axes=("data",), capacity_factor=1.0)
        assert_close(run(parallel, x, params), expected)
