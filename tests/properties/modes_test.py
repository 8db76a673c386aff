"""Every public function gives the same results in all of JAX's strict and debug modes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.layer.cases import EVERY_OPTION, backend_fixture, each, normal, random_params
from tests.properties import modes
from tests.support import assert_close

backend = backend_fixture("cpu", "v2")

CONFIG = dataclasses.replace(EVERY_OPTION, expert_size=16)
X, PARAMS = normal(8, 16, dtype="bfloat16"), random_params(CONFIG)
MASK, SIZES = np.arange(8) % 3 != 1, np.array([1, 0, 2, 0, 0, 3, 0, 1])
IDS = np.where(MASK[:, None], np.arange(24).reshape(8, 3) % 8, -1)


def mesh_of(axis_type):
    """Two ranks, unless the default device is the one GPU."""
    device = jax.config.jax_default_device
    return jax.sharding.Mesh(jax.devices(device.platform)[:2], ("ep",), axis_types=(axis_type,))


def product(x, params, **options):
    wi = params.experts.wi.astype(x.dtype)
    return te.grouped_gemm(
        x, wi[2:6], SIZES, group_offset=2, bias=params.experts.bi[2:6], **options
    )


def quantized_product(x, params):
    weights = te.quantize(jax.lax.stop_gradient(params.experts.wi), gated=True)
    weights = te.QuantizedWeights.from_blocks(*weights.to_blocks(), gated=True)
    return te.grouped_gemm(x, weights, SIZES), weights.dequantize()


def route_and_permute(x, params):
    routing = te.route(x[:, :8], CONFIG.router, selection_bias=params.selection_bias, mask=MASK)
    rows, _, plan = te.permute(x, routing.expert_ids, 8)
    bias = te.update_selection_bias(params.selection_bias, routing.counts, np.float64(0.1))
    return te.unpermute(rows, plan, routing.weights), routing.balance_loss, routing.z_loss, bias


def experts(x, params):
    return te.experts(x, IDS, x[:, :3], params.experts, activation=lambda h: h[:, ::2])


def layer(x, params, parallel=None, **changes):
    config = dataclasses.replace(CONFIG, **changes)
    y, stats = te.moe(x, params, config, mask=MASK, parallel=parallel)
    return y, stats.balance_loss, stats.z_loss


def dispatch_and_combine(x, params):
    @functools.partial(jax.shard_map, in_specs=P("ep"), out_specs=P("ep"))
    def there_and_back(x, ids):
        rows, _, handle = te.ep.dispatch(x, ids, 8, axis_name="ep", capacity=5)
        return te.ep.combine(rows, handle, x[:, :3])

    return there_and_back(x, IDS)


ROUNDS = te.ExpertParallel(capacity_factor=0.2)


@each(
    "function, axis_type",
    grouped_gemm=(product, None),
    fp8_gemm=(functools.partial(product, quantization="fp8"), None),
    quantize=(quantized_product, None),
    route_and_permute=(route_and_permute, None),
    experts=(experts, None),
    fp8_layer=(functools.partial(layer, quantization="fp8", weight_input=True), None),
    data_parallel=(layer, AxisType.Auto),
    expert_parallel=(functools.partial(layer, parallel=ROUNDS), AxisType.Explicit),
    dispatch=(dispatch_and_combine, AxisType.Auto),
)
def test_values_and_gradients(function, axis_type, backend):
    def step():
        # The jit is inside, so that the debug modes also read what the backward pass saves.
        outputs, pull_back = jax.vjp(jax.jit(lambda *primals: function(*primals)), X, PARAMS)
        return jax.device_get((outputs, pull_back(outputs)))

    with jax.set_mesh(mesh_of(axis_type) if axis_type else None):
        with modes.entered(modes.MODES):
            actual = step()
        assert_close(actual, step())


def test_with_no_jit_at_all(on_cpu):
    def step():
        return jax.grad(lambda *primals: layer(*primals)[0].sum(dtype=jnp.float32), (0, 1))(
            X, PARAMS
        )

    expected = jax.jit(step)()
    with modes.entered(modes.MODES), jax.disable_jit():
        assert_close(step(), expected, "bfloat16")


@pytest.mark.usefixtures("on_cpu")
def test_init_moe():
    expected = te.init_moe(jax.random.key(0), CONFIG, jnp.bfloat16)
    with modes.entered(modes.MODES):
        assert_close(te.init_moe(jax.random.key(0), CONFIG, jnp.bfloat16), expected)
