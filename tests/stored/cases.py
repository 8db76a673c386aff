"""What is stored in each format's folder, and how it is used. Only public names appear here."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh

import te_jax as te
import te_jax.compat
import te_jax.linen
import te_jax.nnx

TOKENS, E, H, F = 8, 4, 20, 6  # FP8 pads H and F, which are not multiples of 16.
X = np.sin(np.arange(TOKENS * H, dtype=np.float32) ** 2 % 101).reshape(TOKENS, H)
RATE = 0.125

_config = functools.partial(te.MoEConfig, num_experts=E, hidden_size=H, expert_size=F)
_ep = te.compat.cpp_extensions.ep

SETTINGS = {
    "full": _config(
        router=te.RouterConfig(
            top_k=2, score="sigmoid", scale=2.5, num_groups=2, top_groups=1, top_per_group=1
        ),
        use_expert_bias=True,
        use_router_bias=True,
        use_selection_bias=True,
        shared_expert_size=3,
        use_shared_gate=True,
    ),
    # This is also, byte for byte, what format 1's `RouterConfig(top_k=1)` stored.
    "top_1": _config(router=te.RouterConfig(top_k=1, normalize=True), weight_input=True),
    "gated": _config(router=te.RouterConfig(top_k=2), quantization="fp8", shared_expert_size=3),
    "ungated": _config(router=te.RouterConfig(top_k=2, normalize=False), activation="gelu"),
    "default_router": te.RouterConfig(),
    "parallel": te.ExpertParallel(data_axes=("fsdp",), fsdp_axes=("fsdp",), capacity_factor=None),
    "dropping": te.ExpertParallel(axis="x", capacity_factor=1.5, overflow="drop", chunks=2),
    "mesh_resource": te.compat.MeshResource(dp_resource="dp", ep_resource="ep"),
    "ep_layer_config": _ep.EpLayerConfig(top_k=2, dispatch_output_per_expert_alignment=16),
    "ep_config": _ep.EpConfig(4, 0, 2, 2, E, 2, TOKENS, 32, H, drop_on_overflow=True),
    "score_functions": tuple(te.compat.router.ScoreFunction[n] for n in ("SIGMOID", "SOFTMAX")),
    "routing_map_formats": tuple(te.compat.router.RoutingMapFormat),
    "no_quantizers": te.compat.quantize.noop_quantizer_set,
}
_module = functools.partial(te.linen.MoE, SETTINGS["full"], selection_bias_rate=RATE)
SETTINGS["linen"] = _module(dtype=jnp.float32, param_dtype=jnp.float32)
SETTINGS["linen_parallel"] = _module(SETTINGS["parallel"], param_dtype=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Case:
    """A tree that users store.

    Attributes:
      make: Returns the tree.
      run: Maps the tree and the stored `SETTINGS` to outputs.
      containers: The ways in which it is stored.
      on_mesh: Whether it is made and run under a mesh.
    """

    make: Callable
    run: Callable
    containers: tuple[str, ...] = ("pickle",)
    on_mesh: bool = False

    @contextlib.contextmanager
    def devices(self):
        cpus = jax.devices("cpu")
        mesh = Mesh(np.reshape(cpus[:4], (2, 2)), ("fsdp", "ep"))
        with jax.set_mesh(mesh) if self.on_mesh else jax.default_device(cpus[0]):
            yield


def named_leaves(tree):
    """The arrays by their paths, without Flax's boxes, whose keys are Flax's to change."""
    if isinstance(tree, nnx.Module):
        tree = nnx.state(tree)
    boxes = nnx.Variable | nn.Partitioned
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, boxes))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(*jax.tree.leaves(leaf))
        for path, leaf in leaves
    }


def random_like(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: jnp.asarray(rng.normal(0, 0.3, a.shape).astype(a.dtype)), tree)


def params(name, dtype=jnp.float32):
    init = functools.partial(te.init_moe, config=SETTINGS[name], dtype=dtype)
    return random_like(jax.eval_shape(init, jax.random.key(0)))


def fp8_params(name):
    def quantize(experts):
        wi = te.quantize(experts.wi, gated=name == "gated")
        return te.ExpertParams(wi, te.quantize(experts.wo))

    plain = params(name)
    shared = plain.shared and quantize(plain.shared)
    return dataclasses.replace(plain, experts=quantize(plain.experts), shared=shared)


def layer_case(name, make):
    return Case(make, lambda tree, settings: te.moe(X, tree, settings[name]), ("orbax", "pickle"))


def flax_cases(suffix, on_mesh):
    def layer(settings=SETTINGS):
        parallel = settings["parallel"] if on_mesh else None
        return te.nnx.MoE(
            settings["full"], params=params("full"), parallel=parallel, selection_bias_rate=RATE
        )

    def variables():
        return random_like(jax.eval_shape(SETTINGS["linen" + suffix].init, jax.random.key(0), X))

    def run_layer(layer):
        return layer(X, update_bias=True), layer.selection_bias[...]

    def run_state(state, settings):
        fresh = layer(settings)
        nnx.update(fresh, state)
        return run_layer(fresh)

    def run_variables(variables, settings):
        module = settings["linen" + suffix]
        return module.apply(variables, X, update_bias=True, mutable="router_state")

    case = functools.partial(Case, on_mesh=on_mesh)
    cases = {
        "nnx_state": case(lambda: nnx.state(layer()), run_state, ("orbax", "pickle")),
        "nnx_layer": case(layer, lambda layer, settings: run_layer(layer)),
        "nnx_split": case(
            lambda: nnx.split(layer()), lambda pair, settings: run_layer(nnx.merge(*pair))
        ),
        "linen": case(variables, run_variables, ("orbax", "msgpack", "pickle")),
    }
    return {name + suffix: case for name, case in cases.items()}


def routing():
    return te.route(X[:, :E], SETTINGS["ungated"].router)


CASES = {
    "plain": layer_case("full", lambda: params("full")),
    "bfloat16_top_1": layer_case("top_1", lambda: params("top_1", jnp.bfloat16)),
    "fp8_gated": layer_case("gated", lambda: fp8_params("gated")),
    "fp8_ungated": layer_case("ungated", lambda: fp8_params("ungated")),
    **flax_cases("", on_mesh=False),
    **flax_cases("_parallel", on_mesh=True),
    "stats": Case(
        lambda: te.moe(X, params("full"), SETTINGS["full"])[1],
        lambda stats, settings: te.update_selection_bias(jnp.zeros(E), stats.counts, RATE),
    ),
    "routing_and_experts": Case(
        lambda: (routing(), params("full").experts),
        lambda pair, settings: te.experts(X, pair[0].expert_ids, pair[0].weights, pair[1]),
    ),
    "plan": Case(
        lambda: te.permute(X, routing().expert_ids, E)[2],
        lambda plan, settings: te.unpermute(np.concatenate([X, -2 * X]), plan),
    ),
}
