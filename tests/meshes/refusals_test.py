"""Meshes that cannot work are refused while tracing, and `explain` names those that waste work."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.ep.layers import Model, make_mesh
from tests.meshes.cases import CONFIG, MESHES, MODEL, either_axis_type, placed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_axes": "ep"}, "tensor_axes must differ from axis"),
        ({"axis": ("a", "b"), "data_axes": "b"}, "data_axes must differ from axis"),
        ({"tensor_axes": "tp", "fsdp_axes": "tp"}, "tensor_axes must differ from fsdp_axes"),
        ({"axis": ("a", "a")}, "must differ from each other"),
        ({"token_spec": P("ep"), "replicated_tokens": True}, "token_spec splits the tokens"),
    ],
)
def test_conflicting_roles_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        te.ExpertParallel(**options)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_experts": 5}, {}, "num_experts must be a multiple of the 2 ranks"),
        ({"hidden_size": 30}, {"fsdp_axes": "tp"}, "hidden_size must be a multiple of the 4"),
        ({"expert_size": 6}, {"tensor_axes": "tp"}, "^expert_size must be a multiple of the 4"),
        ({"shared_expert_size": 6}, {"tensor_axes": "tp"}, "shared_expert_size must be a multiple"),
        ({"separate_gate": False}, {"tensor_axes": "tp"}, "separate_gate=True"),
        ({"activation": lambda z: z[:, :16]}, {"tensor_axes": "tp"}, "may need the whole row"),
        ({"quantization": "fp8"}, {"tensor_axes": "tp"}, "must be a multiple of 512"),
        ({}, {"tensor_axes": "model"}, "names the axis 'model', but the mesh has only"),
        ({}, {"token_spec": P("ep", None, "tp")}, "only x's leading axes"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(changes, options, message):
    model = Model(dataclasses.replace(CONFIG, **changes), dtype="bfloat16")
    inputs = model.types()
    with jax.set_mesh(make_mesh(ep=2, tp=4)), pytest.raises(ValueError, match=message):
        model.step(te.ExpertParallel(**options)).trace(*inputs)


def test_an_axis_of_an_enclosing_vmap_is_refused():
    x, (params,), *_ = MODEL.types()
    layer = functools.partial(te.moe, config=CONFIG, parallel=te.ExpertParallel())
    with jax.set_mesh(make_mesh(ep=2)), pytest.raises(ValueError, match="an enclosing vmap"):
        jax.eval_shape(jax.vmap(layer, (0, None), spmd_axis_name="ep"), x, params)


def explained(mesh, placed_for, parallel, model=MODEL):
    with jax.set_mesh(mesh):
        inputs = placed(model.inputs(), mesh, placed_for) if placed_for else model.inputs()
        return str(te.explain(model.step(parallel), *inputs))


@either_axis_type
def test_explain_finds_no_waste_on_a_mesh_that_is_named_in_full(axis_type):
    sizes, parallel = MESHES["sequence"]
    report = explained(make_mesh(axis_type, **sizes), parallel, parallel)
    assert "sort" in report and "gathers" not in report and "repeats" not in report


def test_explain_names_the_axes_that_gather_weights_or_repeat_work():
    sizes, tensor = MESHES["tensor"]
    report = explained(make_mesh(AxisType.Explicit, **sizes), tensor, te.ExpertParallel())
    assert "gathers the experts' weights over ['tp']" in report
    assert "repeats the same work on every device of ['tp']" in report
    assert "that the Auto axes ['ep', 'tp'] split" in explained(make_mesh(**sizes), tensor, None)
    report = explained(make_mesh(**sizes), None, tensor, Model(CONFIG, tokens=(3,)))
    assert "repeats the router and gathers y over ['ep']" in report


def test_explain_says_what_to_write_for_auto_axes_inside_a_shard_map():
    product = jax.shard_map(te.grouped_gemm, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    operands = jnp.ones((8, 4)), jnp.ones((4, 4, 4)), jnp.int32([2, 2, 2, 2])
    with jax.set_mesh(make_mesh(ep=2, tp=2)):
        (call,) = te.explain(product, *jax.device_get(operands)).calls
    assert "Auto axes ['tp'] split: make them Explicit" in call.reason
