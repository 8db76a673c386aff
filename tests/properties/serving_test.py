"""Layers drawn at random, as a server runs them: with no gradient, and perhaps in 4 bits."""

import dataclasses

import jax
import numpy as np
import pytest

import te_jax as te
from tests.properties import layer_test as layers
from tests.serving.cases import expanded
from tests.support import assert_close


def forward(layer, _, *primals):
    return dict(zip(("y", "stats"), layer(*primals), strict=True))


def check(seed, platform):
    case, devices = layers.draw(seed, on_gpu=platform == "cuda"), jax.devices(platform)
    case = layers.with_further_axes(case, seed) if seed % 4 == 3 else case
    if seed % 3 == 1 and case.entry != "parts":
        case = layers.with_further_options(case, seed)
    rng = np.random.default_rng([seed, 3])
    format = None if case.config.quantization else rng.choice([None, "mxfp4", "int4"])
    drops = case.parallel and case.parallel.overflow == "drop"
    is_invariant = rng.random() < 0.4 and case.backend != "reference" and not drops
    # Only 16-bit tokens reach the kernels that serving has of its own.
    dtype = "bfloat16" if case.dtype == "float32" and platform == "cuda" else case.dtype
    changes = {"dtype": dtype, "param_dtype": "float32", "has_lora": seed % 5 == 3}
    if format:
        changes |= {
            "config": dataclasses.replace(case.config, expert_size=64),
            "own_activation": False,
        }
    case = dataclasses.replace(case, **changes)
    print(case, format, is_invariant)

    x, (params, lora), *rest = layers.inputs(case, seed)
    if format:
        params = jax.device_get(te.quantize_experts(params, case.config, format=str(format)))
    with te.config.batch_invariant(bool(is_invariant)):
        actual = layers.run(case, devices, x, (params, lora), *rest, transform=forward)
    plain = jax.device_get(expanded(params, case.dtype))
    wanted = layers.expected(case, min(len(devices), 2), x, (plain, lora), *rest)
    tolerance = layers.TOLERANCES[case.config.quantization or case.dtype]
    assert_close(actual["y"], wanted["y"], tolerance=tolerance)
    assert_close(actual["stats"], wanted["stats"], "float32")


@pytest.mark.parametrize("seed", range(200, 212))
def test_random_layers_on_cpus(seed):
    check(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(300, 324))
def test_random_layers_on_a_gpu(seed):
    check(seed, "cuda")
