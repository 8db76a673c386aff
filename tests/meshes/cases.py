"""A layer with every kind of parameter, and the meshes to spread it over."""

import dataclasses
import functools

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.ep import layers

CONFIG = dataclasses.replace(
    layers.CONFIG,
    separate_gate=True,
    use_expert_bias=True,
    shared_expert_size=24,
    use_shared_gate=True,
    balance_per_sequence=True,
)
MODEL = layers.Model(CONFIG)

either_axis_type = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)

Parallel = te.ExpertParallel
MESHES = {
    "tensor": ({"ep": 2, "tp": 2}, Parallel(tensor_axes="tp")),
    "sequence": (
        {"data": 2, "ep": 2, "tp": 2},
        Parallel(data_axes=("data", "tp"), tensor_axes="tp", fsdp_axes="data"),
    ),
    "context": ({"ep": 2, "context": 2}, Parallel(token_spec=P("ep", "context"))),
    "two expert axes": ({"a": 2, "b": 2}, Parallel(axis=("b", "a"))),
    "no expert axis": (
        {"data": 2, "tp": 4},
        Parallel(axis=None, data_axes="data", fsdp_axes="data", tensor_axes="tp"),
    ),
    "replicated": ({"ep": 4, "tp": 2}, Parallel(replicated_tokens=True, tensor_axes="tp")),
}


@functools.cache
def on_one_device(model):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(model.step()(*model.inputs()))


def placed(inputs, mesh, parallel):
    return jax.device_put(inputs, layers.shardings(inputs, mesh, parallel))
