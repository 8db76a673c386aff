"""The experts are split under Flax's logical axis rules."""

import dataclasses

import jax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import te_jax as te
from tests.flax_layers.layers import PLAIN, X, assert_close, random_params

pytestmark = pytest.mark.usefixtures("on_cpu")

CONFIG = dataclasses.replace(PLAIN, separate_gate=True)
PARALLEL = te.ExpertParallel(data_axes=("fsdp",), fsdp_axes=("fsdp",))
NAMES = {"experts": "exp", "hidden": "embed", "width": "mlp"}
RULES = (("batch", ("fsdp", "ep")), ("exp", "ep"), ("embed", "fsdp"), ("mlp", None))
SHARD = (2, 4, 4)  # Of wi_gate, wi_up and wo alike.
KEY = jax.random.key(0)

kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
namings = pytest.mark.parametrize("names", [NAMES, None], ids=["logical", "default"])


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("fsdp", "ep"), (kind, kind), devices=jax.devices("cpu")[:4])


def assert_split(experts, *stack):
    for array in jax.tree.leaves(experts):
        assert array.sharding.shard_shape(array.shape) == (*stack, *SHARD)


@kinds
@namings
def test_linen_under_scan(kind, names):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = te.linen.MoE(CONFIG, PARALLEL, logical_axes=names, name="moe")
            return layer(x)

    metadata = {nn.PARTITION_NAME: "layers"}
    model = nn.scan(
        Block, {"params": 0}, split_rngs={"params": True}, length=3, metadata_params=metadata
    )()
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        specs = nn.get_partition_spec(jax.eval_shape(model.init, KEY, X))
        assert specs["params"]["moe"]["wi_up"][:3] == ("layers", "exp", "embed")
        shardings = nn.logical_to_mesh_sharding(specs, mesh)
        variables = jax.jit(model.init, out_shardings=shardings)(KEY, X)
        assert jax.eval_shape(model.apply, variables, X)[0].shape == X.shape
    assert_split(te.linen.MoE.params_from({"params": variables["params"]["moe"]}).experts, 3)


@kinds
@namings
def test_nnx_under_vmap_and_scan(kind, names):
    metadata = {nnx.PARTITION_NAME: None}

    @nnx.vmap(transform_metadata=metadata)
    def make(key):
        init = nn.initializers.normal()
        options = {"parallel": PARALLEL, "logical_axes": names, "kernel_init": init}
        return te.nnx.MoE(CONFIG, rngs=nnx.Rngs(key), **options)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0), transform_metadata=metadata)
    def forward(x, layer):
        return layer(x)

    mesh = make_mesh(kind)
    with jax.set_mesh(mesh), nnx.logical_axis_rules(RULES):
        layers = nnx.jit(make)(jax.random.split(KEY, 3))
        assert_split(layers.to_params().experts, 3)
        shardings = nnx.to_pure_dict(nnx.get_named_sharding(nnx.state(layers), mesh))
        assert shardings["wi_gate"].spec == jax.P(None, "ep", "fsdp", None)
        assert nnx.eval_shape(forward, X, layers)[0].shape == X.shape


@kinds
@pytest.mark.parametrize(("parallel", "rules"), [(PARALLEL, RULES), (PARALLEL, ()), (None, RULES)])
def test_given_params_are_split_and_give_the_same_values(kind, parallel, rules):
    params = random_params(CONFIG)
    expected = jax.jit(te.moe, static_argnums=2)(X, params, CONFIG)
    module = te.linen.MoE(CONFIG, parallel, logical_axes=NAMES)
    with jax.set_mesh(make_mesh(kind)), nn.logical_axis_rules(rules):
        variables = module.variables_from(params)
        layer = te.nnx.MoE(CONFIG, params=params, parallel=parallel, logical_axes=NAMES)
        assert_split([module.params_from(variables).experts, layer.to_params().experts])
        assert_close(jax.jit(module.apply)(variables, X), expected)


@pytest.mark.parametrize("rules", [(("embed", "fsdp"),), (("exp", None),), (("exp", "fsdp"),)])
def test_rules_that_would_replicate_the_experts_are_refused(rules):
    with jax.set_mesh(make_mesh()), nn.logical_axis_rules(rules):
        with pytest.raises(ValueError, match=r"Put the rule \('exp', 'ep'\)"):
            te.nnx.MoE(PLAIN, params=random_params(PLAIN), parallel=PARALLEL, logical_axes=NAMES)
        with pytest.raises(ValueError, match=r"Put the rule \('exp', 'ep'\)"):
            jax.eval_shape(te.linen.MoE(PLAIN, PARALLEL, logical_axes=NAMES).init, KEY, X)
        with pytest.raises(ValueError, match=r"Add the rule \('ep', 'ep'\)"):
            jax.eval_shape(te.linen.MoE(PLAIN, PARALLEL).init, KEY, X)


def test_mesh_axes_that_later_rules_would_drop_are_refused():
    module = te.linen.MoE(PLAIN, PARALLEL)
    with jax.set_mesh(make_mesh()):
        variables = jax.eval_shape(module.init, KEY, X)
        with nn.logical_axis_rules(RULES), pytest.raises(ValueError, match=r"\('ep', 'ep'\)"):
            jax.eval_shape(lambda: module.apply(jax.tree.map(jax.numpy.zeros_like, variables), X))
        with nn.logical_axis_rules((*RULES, ("ep", "ep"), ("fsdp", "fsdp"))):
            assert jax.eval_shape(lambda: module.init(KEY, X)) == variables


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"expert": "exp"}, r"unknown keys \['expert'\]; it takes \['experts', "),
        (("exp", "embed", "mlp"), "must be a dict"),
        ({"experts": ("a", "b")}, "one name"),
        ({"experts": "a", "width": "a"}, "a different name"),
        ({"hidden": "embed"}, 'must name "experts"'),
    ],
)
def test_bad_logical_axes_are_named(names, message):
    for layer in te.linen.MoE, te.nnx.MoE:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(PLAIN, parallel=PARALLEL, logical_axes=names)


def test_a_module_with_logical_axes_is_hashable():
    assert len({te.linen.MoE(PLAIN, logical_axes=dict(NAMES)) for _ in range(2)}) == 1
