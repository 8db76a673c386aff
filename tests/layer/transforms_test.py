"""The layer under JAX's transformations and on meshes."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.layer.cases import (
    EVERY_OPTION,
    PLAIN,
    backend_fixture,
    each,
    jitted_step,
    loss_of,
    normal,
    random_params,
    step,
)
from tests.support import assert_close

backend = backend_fixture("cpu", "v2")
each_axis_type = each("axis_type", auto=AxisType.Auto, explicit=AxisType.Explicit)


@pytest.fixture
def dtype(backend):
    """On a GPU, a dtype that takes the fused path."""
    return "float16" if backend == "v2" else "float32"


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def make_mesh(*axis_types):
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    return jax.sharding.Mesh(devices, ("data", "model"), axis_types=(axis_types * 2)[:2])


def loss(x, params):
    return loss_of(*te.moe(x, params, PLAIN))


def test_eager_calls_equal_jitted_ones(on_cpu):
    x, params = normal(6, 16), random_params(PLAIN)
    assert_close(step(x, params, PLAIN), jitted_step(x, params, PLAIN), "float32")


@each("params_axis", shared_params=None, own_params=0)
def test_vmap(params_axis, dtype):
    xs = normal(3, 6, 16, dtype=dtype)
    params = [random_params(PLAIN, dtype, 0 if params_axis is None else i) for i in range(3)]
    batched = jax.jit(jax.vmap(functools.partial(step, config=PLAIN), (1, params_axis)))
    actual = batched(xs.swapaxes(0, 1), params[0] if params_axis is None else stack(params))
    expected = stack(jitted_step(x, p, PLAIN) for x, p in zip(xs, params, strict=True))
    assert_close(actual, expected, dtype)


def test_vmap_over_a_numpy_array_that_the_function_closes_over(on_cpu):
    xs, params = normal(3, 6, 16), random_params(PLAIN)
    actual = jax.jit(lambda params: jax.vmap(lambda x: te.moe(x, params, PLAIN)[0])(xs))(params)
    assert_close(actual, te.moe(xs, params, PLAIN)[0])


def test_scan_over_rematerialised_layers(dtype):
    x, layers = normal(6, 16, dtype=dtype), [random_params(PLAIN, dtype, seed) for seed in (0, 1)]

    def block(x, params):
        y, stats = te.moe(x, params, PLAIN)
        return x + y, stats.balance_loss

    def scanned(x, layers):
        y, losses = jax.lax.scan(jax.checkpoint(block), x, layers)
        return y.astype(jnp.float32).sum() + losses.sum()

    def unrolled(x, layers):
        x, first = block(x, layers[0])
        x, second = block(x, layers[1])
        return x.astype(jnp.float32).sum() + first + second

    dx, dlayers = jax.jit(jax.grad(unrolled, (0, 1)))(x, layers)
    assert_close(jax.jit(jax.grad(scanned, (0, 1)))(x, stack(layers)), (dx, stack(dlayers)))


def saved_shapes(function, *args):
    """The types of what the backward pass keeps, other than the arguments."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(function, *args)[1])(*args).jaxpr
    kept = {id(v): v.aval for v in jaxpr.outvars if not any(v is given for given in jaxpr.invars)}
    return sorted(aval.str_short(short_dtypes=True) for aval in kept.values())


WIDE = dataclasses.replace(PLAIN, hidden_size=40)
WIDE_INPUTS = normal(10, 40, dtype="bfloat16"), random_params(WIDE, "bfloat16")
ROUTING = ["f32[10,2]", "i32[10,2]", "i32[10,2]", "i32[20]", "i32[4]"]
PREACTIVATION = ["u32[20,8]"]  # Of bf16[20,16]


def wide_layer(x, params):
    return te.moe(x, params, WIDE)[0]


def test_only_the_routing_and_the_preactivations_are_saved():
    assert saved_shapes(wide_layer, *WIDE_INPUTS) == ROUTING + PREACTIVATION


@each(
    "names, saved, repeated",
    nothing=((), [], ["route", "sort_slots", "experts_up"]),
    routing=(["te_jax_routing"], ROUTING, ["experts_up"]),
    both=(["te_jax_routing", "te_jax_preactivation"], PREACTIVATION + ROUTING, []),
)
def test_remat_by_name(names, saved, repeated):
    layer = jax.checkpoint(wide_layer, policy=jax.checkpoint_policies.save_only_these_names(*names))
    assert set(saved_shapes(layer, *WIDE_INPUTS)) == set(saved)
    gradient = jax.value_and_grad(lambda *args: layer(*args).sum(), (0, 1))
    forward = [
        call.step for call in te.explain(gradient, *WIDE_INPUTS).calls if not call.is_backward
    ]
    assert forward == ["route", "sort_slots", "experts_up", "grouped_gemm", "sum_slots", *repeated]


def test_export(dtype):
    x, params = normal(6, 16, dtype=dtype), random_params(PLAIN, dtype)
    gradient = jax.jit(lambda x: jax.grad(loss)(x, params))
    shapes = jax.export.symbolic_args_specs([x], ["tokens, _" if dtype == "float32" else "..."])
    exported = jax.export.export(gradient, disabled_checks=te.export_checks())(*shapes)
    assert_close(exported.call(x), gradient(x))


def gathers(compiled):
    return re.findall(r"= (\S+?)(?:\{.*?\})? all-gather", compiled.as_text())


@pytest.mark.usefixtures("on_cpu")
class TestOnMeshes:
    x, mask = normal(4, 6, 16), np.arange(24).reshape(4, 6) % 5 != 0
    params = random_params(EVERY_OPTION)

    @each(
        "axis_types, spec",
        auto=([AxisType.Auto], P(("data", "model"))),
        explicit=([AxisType.Explicit], P("data", "model")),
        mixed=([AxisType.Explicit, AxisType.Auto], P(("data", "model"))),
    )
    def test_each_device_keeps_its_tokens(self, axis_types, spec):
        expected = jitted_step(self.x, self.params, EVERY_OPTION, self.mask)
        with jax.set_mesh(make_mesh(*axis_types)):
            x, mask = jax.device_put((self.x, self.mask), spec)
            compiled = jitted_step.lower(x, self.params, EVERY_OPTION, mask).compile()
            actual = compiled(x, self.params, mask)
        assert gathers(compiled) == []
        assert actual["y"].sharding.is_equivalent_to(x.sharding, 3)
        assert_close(actual, expected, "float32")

    @each_axis_type
    def test_sharded_parameters_and_no_mesh_in_context(self, axis_type):
        mesh, x, params = make_mesh(axis_type), normal(6, 16), random_params(PLAIN)
        specs = te.MoEParams(P("data"), te.ExpertParams(P("model", "data"), P(None, "model")))
        sharded = jax.tree.map(
            lambda array, spec: jax.device_put(array, NamedSharding(mesh, spec)),
            (x, params),
            (P("data", "model"), specs),
        )
        assert_close(jitted_step(*sharded, PLAIN), jitted_step(x, params, PLAIN), "float32")

    @each_axis_type
    def test_the_separate_operations(self, axis_type):
        def by_hand(x, logits, params):
            routing = te.route(logits, PLAIN.router)
            rows, _, plan = te.permute(x, routing.expert_ids, 4)
            y = te.unpermute(jnp.sin(rows), plan, routing.weights)
            z = te.experts(x, routing.expert_ids, routing.weights, params)
            return jnp.sum(y * y) + jnp.sum(z * z) + routing.balance_loss + routing.z_loss

        gradient = jax.jit(jax.value_and_grad(by_hand, (0, 1, 2)))
        x, logits, params = normal(8, 16), normal(8, 4), random_params(PLAIN).experts
        expected = gradient(x, logits, params)
        with jax.set_mesh(make_mesh(axis_type)):
            sharded = jax.device_put((x, logits), (P("data", "model"), P("data")))
            assert_close(gradient(*sharded, params), expected)

    @pytest.mark.parametrize("backend", ["cpu", "reference"])
    def test_shard_map_with_replicated_parameters(self, backend):
        x, params = normal(4, 6, 16), random_params(PLAIN)

        @functools.partial(jax.shard_map, in_specs=(P(("data", "model")), P()), out_specs=P())
        def sharded_loss(x, params):
            return jax.lax.psum(loss(x, params), ("data", "model"))

        parts = stack(jitted_step(part, params, PLAIN) for part in x)
        with jax.set_mesh(make_mesh(AxisType.Auto)), te.config.grouped_gemm_backend(backend):
            actual = jax.jit(jax.grad(sharded_loss, (0, 1)))(x, params)
        assert_close(actual, (parts["dx"], jax.tree.map(lambda d: d.sum(0), parts["dparams"])))

    @each_axis_type
    @pytest.mark.parametrize("manual, free", [("data", "model"), ("model", "data")])
    def test_shard_map_over_some_axes(self, axis_type, manual, free):
        x, params = normal(2, 6, 16), random_params(PLAIN)

        @functools.partial(jax.shard_map, out_specs=P(), axis_names={manual})
        def sharded_loss(x, params):
            return jax.lax.psum(loss(x, params), manual)

        parts = stack(jitted_step(part, params, PLAIN) for part in x)
        types = [AxisType.Explicit, axis_type]
        with jax.set_mesh(make_mesh(*(types if manual == "data" else types[::-1]))):
            sharded = jax.device_put(x, P(manual, free))
            actual = jax.jit(jax.grad(sharded_loss, (0, 1)))(sharded, params)
        assert_close(actual, (parts["dx"], jax.tree.map(lambda d: d.sum(0), parts["dparams"])))

    @each("parallel", data=None, experts=te.ExpertParallel(axis="model"))
    @each("activation", built_in="swiglu", callers=lambda h: h[:, ::2])
    def test_an_eager_call_is_compiled_once(self, parallel, activation, caplog):
        config = dataclasses.replace(EVERY_OPTION, activation=activation)
        with jax.set_mesh(make_mesh(AxisType.Auto)), jax.log_compiles():
            compilations = []
            for _ in range(3):
                caplog.clear()
                te.moe(self.x, self.params, config, mask=self.mask, parallel=parallel)
                compilations.append(caplog.text.count("Compiling"))
        assert compilations[0] > 0 and compilations[2] == 0

    def test_an_eager_call_sees_that_an_activation_has_changed(self):
        gain = [1.0]
        config = dataclasses.replace(PLAIN, activation=lambda h: gain[0] * h[:, ::2])
        results = []
        with jax.set_mesh(make_mesh(AxisType.Auto)):
            for gain[0] in 1.0, 2.0:
                results.append(te.moe(self.x, random_params(PLAIN), config)[0])
        assert_close(results[1], 2 * results[0])

    @each_axis_type
    def test_no_tokens(self, axis_type):
        with jax.set_mesh(make_mesh(axis_type)):
            results = jitted_step(normal(0, 16), random_params(PLAIN), PLAIN)
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.device_get(results)))
