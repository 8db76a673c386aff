"""Sharded operands give right results, with only the communication that the maths needs."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.gemm.cases import Case, assert_exact, value_and_grads

pytestmark = pytest.mark.usefixtures("on_cpu")

CASE = Case(32, 24, 40, (9, 0, 14, 6), "float32", bias=True)
SIZES = np.int32(CASE.sizes)
OPERANDS = CASE.operands()
EXPECTED = CASE.answers(*OPERANDS)


def make_mesh(x_type, y_type=None):
    types = (AxisType[x_type], AxisType[y_type or x_type])
    return jax.make_mesh((4, 2), ("x", "y"), types, devices=jax.devices("cpu"))


def place(mesh, arrays, specs):
    return jax.device_put(list(arrays), [NamedSharding(mesh, spec) for spec in specs])


def specs_for(m=None, k=None, n=None, g=None):
    """Of x, w, b and dy."""
    return P(m, k), P(g, k, n), P(g, n), P(m, n)


def collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    return collections.Counter(re.findall(pattern, compiled.as_text()))


def compile_and_run(mesh, specs, operands=OPERANDS, sizes=SIZES, **options):
    """The result has dy's sharding and each gradient its operand's, as in a training step."""
    x, w, b, dy = (NamedSharding(mesh, spec) for spec in specs)
    function = jax.jit(
        functools.partial(value_and_grads, **options),
        out_shardings={"y": dy, "dx": x, "dw": w, "db": b},
    )
    args = (*place(mesh, operands, specs), sizes)
    compiled = function.lower(*args).compile()
    return compiled, compiled(*args)


SPLITS = {
    "k": specs_for(k="x"),
    "n": specs_for(n=("x", "y")),
    "groups": specs_for(g="x"),
    "rows": specs_for(m="x"),
    "k_and_n": specs_for(k="x", n="y"),
    "groups_and_rows": specs_for(g="y", m="x"),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_nothing_is_gathered(axis_type, split):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        compiled, results = compile_and_run(mesh, SPLITS[split])
    assert_exact(results, EXPECTED)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_n_needs_no_communication_and_no_mesh_context(axis_type):
    mesh = make_mesh(axis_type)
    x, w, b, _ = place(mesh, OPERANDS, specs_for(n="x"))
    function = functools.partial(te.grouped_gemm, group_sizes=SIZES)
    compiled = jax.jit(function).lower(x, w, bias=b).compile()
    assert not collectives(compiled)
    for y in (compiled(x, w, bias=b), function(x, w, bias=b)):
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "x")), 2)
        assert_exact(y, EXPECTED["y"])


def test_in_shardings_alone():
    mesh = make_mesh("Auto")
    shardings = [NamedSharding(mesh, spec) for spec in (*specs_for(g="x", k="y"), P())]
    compiled = jax.jit(value_and_grads, in_shardings=shardings).lower(*OPERANDS, SIZES).compile()
    assert "f32[1,12,40]" in compiled.as_text()
    assert set(collectives(compiled)) == {"all-reduce"}
    assert_exact(compiled(*OPERANDS, SIZES), EXPECTED)


def test_a_context_mesh_and_constraints_alone():
    @jax.jit
    def function(x, w, b):
        w = jax.lax.with_sharding_constraint(w, P("x"))
        return te.grouped_gemm(x, w, SIZES, bias=b)

    with jax.set_mesh(make_mesh("Auto")):
        compiled = function.lower(*OPERANDS[:3]).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    assert_exact(compiled(*OPERANDS[:3]), EXPECTED["y"])


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_no_rows(axis_type):
    case = Case(0, 24, 40, CASE.sizes, "float32", bias=True)
    operands, mesh = case.operands(), make_mesh(axis_type)
    with jax.set_mesh(mesh):
        results = jax.jit(value_and_grads)(*place(mesh, operands, specs_for(n="x")), SIZES)
    assert_exact(results, case.answers(*operands))


def test_reduced_weights_have_unreduced_gradients():
    mesh, reduced = make_mesh("Explicit"), P(reduced={"x"})
    with jax.set_mesh(mesh):
        args = place(mesh, OPERANDS, (P("x"), reduced, reduced, P("x")))
        results = jax.jit(value_and_grads)(*args, SIZES)
        assert jax.typeof(results["dw"]).sharding.spec.unreduced == {"x"}
        assert_exact(jax.reshard(results, P()), EXPECTED)


@pytest.mark.parametrize(
    ("specs", "gathered"),
    [
        pytest.param((P("x"), P("x"), P("x"), P("x")), {"32,24", "32,40"}, id="expert_parallel"),
        pytest.param((P("x"), P(None, "x"), P(), P("x")), {"4,24,40"}, id="fsdp"),
    ],
)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_rows_and_weights_on_one_axis(axis_type, specs, gathered):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        compiled, results = compile_and_run(mesh, specs)
    assert_exact(results, EXPECTED)
    assert set(re.findall(r"f32\[([\d,]+)\]\S* all-gather", compiled.as_text())) == gathered


@pytest.mark.parametrize("types", [("Explicit", "Auto"), ("Auto", "Explicit")])
def test_mixed_meshes(types):
    mesh = make_mesh(*types)
    with jax.set_mesh(mesh):
        compiled, results = compile_and_run(mesh, specs_for(g="x", n="y"))
    assert_exact(results, EXPECTED)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_hostile_sizes_an_offset_and_transposed_weights(backend):
    sizes = (3, -5, 9, 0, 2**31 - 1, 2**31 - 1)
    case = Case(32, 24, 40, sizes, "float32", bias=True, transpose_rhs=True, offset=1, groups=4)
    operands, mesh = case.operands(), make_mesh("Explicit")
    with jax.set_mesh(mesh), te.config.grouped_gemm_backend(backend):
        _, results = compile_and_run(
            mesh, specs_for(g="y", m="x"), operands, np.int32(sizes), offset=1, transpose_rhs=True
        )
    assert_exact(results, case.answers(*operands))


def test_shards_are_summed_before_they_are_rounded():
    case = Case(16, 2048, 8, (9, 7), bias=True)
    operands, mesh = case.operands(), make_mesh("Explicit")
    with jax.set_mesh(mesh):
        _, results = compile_and_run(mesh, specs_for(k="x"), operands, np.int32(case.sizes))
    assert_exact(results, case.answers(*operands))


def test_out_sharding():
    mesh = make_mesh("Explicit")
    x, w, b, dy = place(mesh, OPERANDS, (*specs_for(k="x")[:3], P("x", "y")))
    with jax.set_mesh(mesh):
        function = jax.jit(functools.partial(value_and_grads, out_sharding=P("x", "y")))
        results = function(x, w, b, dy, SIZES)
    assert_exact(results, EXPECTED)
    for name, like in {"y": dy, "dx": x, "dw": w, "db": b}.items():
        assert jax.typeof(results[name]).sharding == jax.typeof(like).sharding


def test_vmap_over_a_sharded_batch():
    mesh = make_mesh("Explicit")
    x, w, b, _ = OPERANDS
    batch = [np.stack([x] * 4), np.stack([SIZES] * 4), w, b]
    args = place(mesh, batch, [P("x"), P("x"), P(), P()])

    def function(x, sizes, w, b):
        return jax.vmap(lambda x, sizes: te.grouped_gemm(x, w, sizes, bias=b))(x, sizes)

    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*args).compile()
    assert not collectives(compiled)
    assert_exact(compiled(*args), np.stack([EXPECTED["y"]] * 4))


def expert_parallel(mesh, **options):
    """Each device along x holds one group's weights; the rows are replicated."""

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P(), **options)
    def function(x, w, b):
        y = te.grouped_gemm(x, w, SIZES, group_offset=jax.lax.axis_index("x"), bias=b)
        return jax.lax.psum(y, "x")

    def with_grads(x, w, b, dy):
        y, pullback = jax.vjp(function, x, w, b)
        return dict(zip(EXPECTED, (y, *pullback(dy)), strict=True))

    return jax.jit(with_grads)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_shard_map_sums_a_replicated_operands_gradient(backend):
    mesh = make_mesh("Explicit")
    with jax.set_mesh(mesh), te.config.grouped_gemm_backend(backend):
        assert_exact(expert_parallel(mesh)(*place(mesh, OPERANDS, specs_for(g="x"))), EXPECTED)


def test_shard_map_over_some_explicit_axes():
    mesh = make_mesh("Explicit")
    args = place(mesh, OPERANDS, specs_for(g="x", n="y"))
    with jax.set_mesh(mesh):
        compiled = expert_parallel(mesh, axis_names={"x"}).lower(*args).compile()
    assert_exact(compiled(*args), EXPECTED)
    if jax.__version_info__ >= (0, 11):  # Before, shard_map itself gathers over the other axes.
        assert set(collectives(compiled)) == {"all-reduce"}


def test_shard_map_over_some_auto_axes_warns_that_it_gathers():
    mesh = make_mesh("Auto")
    args = place(mesh, OPERANDS, specs_for(g="x", n="y"))
    with jax.set_mesh(mesh), pytest.warns(RuntimeWarning, match=r"gathers .* Auto axes \('y',\)"):
        assert_exact(expert_parallel(mesh, axis_names={"x"})(*args), EXPECTED)


def test_shard_map_knows_that_the_result_varies():
    mesh = make_mesh("Auto")
    function = jax.shard_map(te.grouped_gemm, mesh=mesh, in_specs=(P(), P("x"), P()), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(function, *OPERANDS[:2], SIZES[:1])


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_export_for_an_abstract_mesh(kind):
    mesh, specs = make_mesh("Explicit"), specs_for(g="x")
    function = jax.jit(functools.partial(value_and_grads, sizes=SIZES))
    if kind == "shard_map":
        function = expert_parallel(mesh.abstract_mesh)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh.abstract_mesh, spec))
        for x, spec in zip(OPERANDS, specs, strict=True)
    ]
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=te.export_checks())
    exported = export(*types)
    with jax.set_mesh(mesh):
        assert_exact(jax.jit(exported.call)(*place(mesh, OPERANDS, specs)), EXPECTED)


def test_export_refuses_auto_axes():
    x, w, *_ = place(make_mesh("Auto"), OPERANDS, specs_for(n="x"))
    export = jax.export.export(jax.jit(te.grouped_gemm), disabled_checks=te.export_checks())
    with pytest.raises(ValueError, match=r"sharding_test.py.*Auto.*Explicit"):
        export(x, w, SIZES)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_metadata_survives_partitioning(axis_type):
    def function(x, w):
        with set_xla_metadata(purpose="experts"):
            return te.grouped_gemm(x, w, SIZES)

    args = place(make_mesh(axis_type), OPERANDS, specs_for(k="x"))[:2]
    text = jax.jit(function).lower(*args).compile().as_text()
    (call,) = re.findall(r'.*custom_call_target="te_.*', text)
    assert 'purpose="experts"' in call


def test_explain_answers_for_one_shard(cuda_library):
    mesh = make_mesh("Explicit")
    x, w = place(mesh, [a.astype(jnp.bfloat16) for a in OPERANDS[:2]], specs_for(n="x")[:2])
    (call,) = te.explain(te.grouped_gemm, x, w, SIZES, platform="cuda").calls
    assert call.reason == "portable kernel: wgmma needs N to be a multiple of 8, not 10"


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_check_values(axis_type):
    mesh = make_mesh(axis_type)
    args = place(mesh, OPERANDS, specs_for(n="x"))
    function = jax.jit(value_and_grads)
    with jax.set_mesh(mesh), te.config.check_values(True):
        with pytest.raises((ValueError, RuntimeError), match=r"group_sizes\[0\] is negative"):
            jax.block_until_ready(function(*args, -SIZES))
        assert_exact(function(*args, SIZES), EXPECTED)


def test_check_values_raises_on_every_device_when_one_has_bad_sizes():
    mesh = make_mesh("Explicit")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P(), axis_names={"x"})
    def function(sizes):
        return jax.lax.psum(te.grouped_gemm(np.ones((8, 8)), np.ones((1, 8, 8)), sizes), "x")

    bad, good = place(mesh, np.int32([[1, 2, 9, 3], [1, 2, 8, 3]]), [P("x")] * 2)
    with te.config.check_values(True):
        with pytest.raises((ValueError, RuntimeError), match="add up to 9"):
            function(bad).block_until_ready()
        assert np.asarray(function.lower(good).compile()(good)).sum() == 14 * 8 * 8
