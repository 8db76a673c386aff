"""Our pytrees in `jax.export`'s artifacts and in Flax's bytes."""

import dataclasses

import flax.serialization
import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.stored.cases import CASES, SETTINGS, E, X, params
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("on_cpu")

NAMES = {
    "plain": ["te_jax.MoEParams", "te_jax.ExpertParams"],
    "fp8_gated": ["te_jax.QuantizedWeights"],
    "fp8_ungated": ["te_jax.QuantizedWeights"],
    "stats": ["te_jax.MoEStats"],
    "routing_and_experts": ["te_jax.Routing"],
    "plan": ["te_jax.Plan"],
}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def assert_exports(function, argument, names):
    function = jax.jit(function)
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=te.export_checks())
    data = export(argument).serialize()
    for name in names:
        assert name.encode() + b"\0" in data
    assert_same(jax.jit(jax.export.deserialize(data).call)(argument), function(argument))


@pytest.mark.parametrize("name", NAMES)
def test_exported_functions_take_and_return_our_trees(name):
    case = CASES[name]
    assert_exports(lambda tree: (tree, case.run(tree, SETTINGS)), case.make(), NAMES[name])


@pytest.mark.parametrize("axis_name", ["a", ("a", "b")])
def test_exported_functions_take_and_return_a_handle(axis_name):
    ids = np.arange(2 * len(X), dtype=np.int32).reshape(-1, 2) % E
    per_rank = jax.shard_map(in_specs=P(axis_name), out_specs=P(axis_name))

    @per_rank
    def dispatch(inputs):
        rows, _, handle = te.ep.dispatch(*inputs, np.int64(E), axis_name=axis_name)
        return jax.tree.map(lambda leaf: leaf[None], (rows, handle))

    @per_rank
    def combine(inputs):
        return te.ep.combine(*jax.tree.map(lambda leaf: leaf[0], inputs))

    with jax.set_mesh(Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"))):
        names = ["te_jax.ep.Handle", "te_jax.ep.Itinerary"]
        assert_exports(lambda pair: (pair, combine(pair)), jax.jit(dispatch)((X, ids)), names)


def through_bytes(tree, target):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(tree))


@pytest.mark.parametrize("name", [*NAMES, "bfloat16_top_1"])
def test_flax_bytes_round_trip(name):
    case = CASES[name]
    tree = case.make()
    restored = through_bytes(tree, jax.eval_shape(lambda: tree))
    assert_same(restored, tree)
    assert_same(case.run(restored, SETTINGS), case.run(tree, SETTINGS))


def test_flax_bytes_hold_a_train_state():
    tree = params("full")
    trained = jax.tree.map_with_path(lambda path, _: path[0].name != "selection_bias", tree)
    optimizer = optax.masked(optax.adam(0.1), trained)
    state = TrainState(0, None, tree, optimizer, optimizer.init(tree))
    updates, moments = jax.jit(optimizer.update)(tree, state.opt_state)
    stepped = state.replace(step=1, params=updates, opt_state=moments)
    assert_same(through_bytes(stepped, state), stepped)


def test_flax_bytes_must_have_the_targets_structure():
    full = params("full")
    bare = dataclasses.replace(full, shared=None)
    wi = full.experts.wi
    gated, ungated = te.quantize(wi, gated=True), te.quantize(wi)
    for stored, target, message in [
        (full, bare, "shared is a tree of arrays in the stored state, but absent in"),
        (bare, full, "shared is absent in the stored state, but a tree of arrays in"),
        (te.ExpertParams(gated, wi), te.ExpertParams(wi, wi), "wi is a tree .* but an array in"),
        (wi, gated, "it is an array in the stored state"),
        (gated, ungated, "gated is True in the stored state, but False in"),
        (gated, te.quantize(wi[:, 1:], gated=True), "_k is 20 in the stored state, but 19 in"),
        (full.experts, full, "MoEParams at ./layer: bi is present"),
    ]:
        with pytest.raises(ValueError, match=message):
            through_bytes({"layer": stored}, {"layer": target})


ROUND_TRIP = """
tree = te_jax.ExpertParams(1, 2)
data = flax.serialization.to_bytes(tree)
assert flax.serialization.from_bytes(te_jax.ExpertParams(0, 0), data) == tree
assert type(flax.serialization.__loader__) is type(flax.__loader__)
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import flax, te_jax",
        "import sys, te_jax; assert 'flax' not in sys.modules; import flax",
    ],
)
def test_either_package_may_be_imported_first(imports):
    result = run_python(imports + ROUND_TRIP, env={"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr


def test_a_broken_flax_breaks_only_its_own_import(tmp_path):
    (tmp_path / "flax.py").write_text("raise RuntimeError('a broken flax')")
    code = "import sys; sys.path.insert(0, sys.argv[1]); import te_jax; print('fine'); import flax"
    result = run_python(code, str(tmp_path), env={"JAX_PLATFORMS": "cpu"})
    assert result.stdout == "fine\n"
    assert result.stderr.endswith("RuntimeError: a broken flax\n")
