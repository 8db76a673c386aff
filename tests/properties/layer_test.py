"""`moe`'s values and gradients against a plain oracle, for layers drawn at random.

A new option of the layer joins `draw`, and `plain_layer` if it changes the maths.
"""

import contextlib
import dataclasses
import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.properties import modes, plain_layer
from tests.support import assert_close

BATCH, LENGTH, HIDDEN, WIDTH, EXPERTS = 8, 12, 32, 16, 8
ALPHA = 6
# A gradient passes through about ten roundings, and some are small differences of their terms.
TOLERANCES = {"bfloat16": 0.02, "float16": 0.003, "tf32": 0.005, "float32": 2e-5, "fp8": 0.12}


@dataclasses.dataclass
class Draw:
    config: te.MoEConfig
    own_activation: bool
    dtype: str
    param_dtype: str
    masked: bool
    entry: str  # "moe", "replay" for moe with given ids, or "parts" for route and experts
    axis_types: tuple | None  # Of the mesh's axes "data" and "ep", if there is one.
    ranks: int
    parallel: te.ExpertParallel | None
    backend: str
    wrap: str
    modes: list
    has_lora: bool = False
    is_prepared: bool = False
    has_totals: bool = False


def draw(seed, on_gpu):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def maybe(chance=0.5):
        return bool(rng.random() < chance)

    router = te.RouterConfig(
        top_k=pick(2, 3, 4),
        score=pick(*plain_layer.SCORES),
        normalize=maybe(),
        scale=pick(1, 2.5),
        **pick({}, {"num_groups": 4, "top_groups": 2}),
    )
    entry = pick("moe", "moe", "replay", "parts")
    shared, own_activation = entry != "parts" and maybe(), maybe(0.25)
    activation = pick(*plain_layer.GATED, *plain_layer.UNGATED)
    config = te.MoEConfig(
        num_experts=EXPERTS,
        hidden_size=HIDDEN,
        expert_size=WIDTH,
        router=router,
        activation=activation,
        weight_input=maybe(0.25),
        quantization="fp8" if maybe(0.2) else None,
        use_expert_bias=maybe(),
        use_router_bias=maybe(),
        use_selection_bias=maybe(),
        shared_expert_size=WIDTH * shared,
        use_shared_gate=shared and maybe(),
        separate_gate=activation in plain_layer.GATED and maybe(),
        balance_per_sequence=entry != "parts" and maybe(),
    )
    axis_types = tuple(pick(AxisType.Auto, AxisType.Explicit) for _ in "de") if maybe(0.7) else None
    parallel = te.ExpertParallel(
        data_axes=pick((), ("data",)),
        fsdp_axes=pick((), ("data",)),
        capacity_factor=pick(None, 2.0, 0.9, 0.1),
        overflow="drop" if entry != "parts" and maybe(0.3) else "rounds",
        chunks=pick(1, 1, 2, 3),
    )
    dtype = pick("bfloat16", "float16", "float32")
    return Draw(
        config=config,
        own_activation=own_activation,
        dtype=dtype,
        param_dtype=pick(dtype, "float32"),
        masked=maybe(),
        entry=entry,
        axis_types=axis_types,
        ranks=1 if on_gpu else pick(2, 4),
        parallel=parallel if axis_types and maybe(0.75) else None,
        backend=pick("v2", "v2", "v2_portable") if on_gpu else pick("cpu", "cpu", "reference"),
        wrap=pick("none", "jit", "remat", "scan", "vmap"),
        modes=[name for name in modes.MODES if maybe(0.3)],
    )


def with_further_axes(case, seed):
    """Gives the axes "data" and "ep" the roles that `draw` leaves out."""
    rng, config = np.random.default_rng([seed, 1]), case.config
    is_gated = config.activation in plain_layer.GATED
    choices = [
        {"replicated_tokens": True},
        {"axis": None, "data_axes": ("data", "ep")},
        {"axis": ("data", "ep"), "data_axes": (), "fsdp_axes": ()},
        {"token_spec": P("data", "ep")},
    ]
    if not (case.own_activation or config.quantization):
        choices += [{"tensor_axes": "data", "fsdp_axes": ()}] * 2
        config = dataclasses.replace(config, separate_gate=is_gated)
    parallel = dataclasses.replace(
        case.parallel or te.ExpertParallel(), overflow="rounds", **rng.choice(choices)
    )
    axis_types = case.axis_types or (AxisType.Auto, AxisType.Auto)
    return dataclasses.replace(case, config=config, parallel=parallel, axis_types=axis_types)


def with_further_options(case, seed):
    """Adds what a few families of models need."""
    rng, config = np.random.default_rng([seed, 2]), case.config
    changes = {"use_expert_scale": True, "needs_router_input": bool(rng.integers(2))}
    if config.shared_expert_size:
        is_gated = case.own_activation or config.activation in plain_layer.GATED
        changes["shared_expert_scale"] = 0.5
        if is_gated == (config.activation in plain_layer.GATED):
            changes["shared_activation"] = "geglu" if is_gated else "gelu"
    return dataclasses.replace(case, config=dataclasses.replace(config, **changes))


def seen_by_router(case, x):
    return -x if case.config.needs_router_input else x


def normalized(gain, z):
    """An activation that has a parameter, and is singular at 0."""
    z = z / jnp.linalg.norm(z, axis=1, keepdims=True) ** 0.5
    return gain.astype(z.dtype)[None] * (z[:, :WIDTH] + z[:, WIDTH:])


def with_activation(case, gain):
    if not case.own_activation:
        return case.config
    return dataclasses.replace(case.config, activation=jax.tree_util.Partial(normalized, gain))


def inputs(case, seed):
    """x, the parameters and LoRA, the activation's gain, the mask, replayed ids, y's cotangent."""
    rng = np.random.default_rng(seed)
    gain = np.float32(rng.uniform(1, 2, WIDTH))
    shapes = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), with_activation(case, gain)))
    lora = functools.partial(te.init_lora, config=with_activation(case, gain), rank=4, alpha=ALPHA)
    shapes = shapes, jax.eval_shape(lora, jax.random.key(0)) if case.has_lora else None
    # The layer casts its parameters to x's dtype, which holds these exactly.
    params = jax.tree.map(
        lambda s: rng.normal(0, 0.15, s.shape).astype(case.dtype).astype(case.param_dtype), shapes
    )
    x, dy = rng.normal(size=(2, BATCH, LENGTH, HIDDEN)).astype(case.dtype)
    mask = rng.random((BATCH, LENGTH)) < (0.8 if case.masked else 1)
    if "debug_nans" not in case.modes:
        x[~mask] = np.nan
    ids = np.argsort(rng.random((BATCH, LENGTH, EXPERTS)))[..., : case.config.router.top_k]
    return x, params, gain, mask, ids.astype(np.uint8), dy


def wrapped(name, layer):
    def scanned(x, *rest):
        stacked = jax.tree.map(lambda leaf: leaf[None], rest)
        y, stats = jax.lax.scan(lambda x, rest: layer(x, *rest), x, stacked)
        return y, jax.tree.map(lambda leaf: leaf[0], stats)

    def mapped(x, *rest):
        results = jax.vmap(lambda x: layer(x, *rest))(x[None])
        return jax.tree.map(lambda leaf: leaf[0], results)

    wrappers = {"remat": jax.checkpoint(layer), "jit": jax.jit(layer)}
    return (wrappers | {"scan": scanned, "vmap": mapped, "none": layer})[name]


def with_gradients(layer, dy, *primals):
    def outputs(*primals):
        y, stats = layer(*primals)
        return (y, stats.balance_loss, stats.z_loss), stats

    (y, loss, _), pull_back, stats = jax.vjp(outputs, *primals, has_aux=True)
    dx, dparams, dgain = pull_back((dy, jnp.ones_like(loss), jnp.ones_like(loss)))
    return {"y": y, "stats": stats, "dx": dx, "dparams": dparams, "dgain": dgain}


def with_sums(layer_of, dy, *primals):
    """`with_gradients`, from two microbatches that each give half."""

    def loss(primals, totals, share):
        y, stats = layer_of(totals[1][0])(*primals)
        terms = jnp.sum(y * dy, dtype=jnp.float32), stats.balance_loss, stats.z_loss
        return share * sum(terms), {"y": y, "stats": stats}

    (_, results), sums = te.accumulate_gradients(
        loss, primals, np.float32([0.5, 0.5]), has_aux=True
    )
    dx, dparams, dgain = jax.tree.map(lambda total, like: total.astype(like.dtype), sums, primals)
    return jax.tree.map(lambda leaf: leaf[0], results) | {
        "dx": dx,
        "dparams": dparams,
        "dgain": dgain,
    }


def in_parts(x, params, config, mask, totals, **options):
    x = x if mask is None else jnp.where(mask[..., None], x, 0)
    wide = jax.tree.map(lambda array: array.astype(jnp.float32), (x, params))
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        logits = plain_layer.logits_of(*wide)
    routing = te.route(logits, config.router, selection_bias=params.selection_bias, mask=mask)
    options |= {
        name: getattr(config, name) for name in ("activation", "weight_input", "quantization")
    }
    y = te.experts(
        x,
        routing.expert_ids,
        routing.weights,
        params.experts,
        totals=totals and totals.experts,
        **options,
    )
    return y, te.MoEStats(routing.balance_loss, routing.z_loss, routing.counts, jnp.int32(0))


def run(case, devices, x, params, gain, mask, ids, dy, transform=with_gradients):
    def layer(totals, x, params, gain):
        config, given = with_activation(case, gain), mask if case.masked else None
        params, lora = params
        ready = te.prepare(params, config, x.dtype) if case.is_prepared else None
        options = {"parallel": case.parallel, "lora": lora, "prepared": ready, "totals": totals}
        if case.entry == "parts":
            return in_parts(x, params, config, given, **options)
        replayed = ids if case.entry == "replay" else None
        seen = seen_by_router(case, x) if config.needs_router_input else None
        return te.moe(
            x, params, config, mask=given, expert_ids=replayed, router_input=seen, **options
        )

    def layer_of(totals):
        return wrapped(case.wrap, functools.partial(layer, totals))

    def step(dy, *primals):
        if case.has_totals:
            return with_sums(layer_of, dy, *primals)
        return transform(layer_of(None), dy, *primals)

    with contextlib.ExitStack() as stack:
        if case.axis_types:
            grid = np.reshape(devices[: 2 * case.ranks], (-1, case.ranks))
            mesh = jax.sharding.Mesh(grid, ("data", "ep"), axis_types=case.axis_types)
            stack.enter_context(jax.set_mesh(mesh))
            x, dy = jax.device_put((x, dy), P(("data", "ep")))
        else:
            stack.enter_context(jax.default_device(devices[0]))
        stack.enter_context(te.config.grouped_gemm_backend(case.backend))
        stack.enter_context(modes.entered(case.modes))
        # With the jit inside, what the backward pass saves is a result, which the debug modes read.
        return jax.device_get((step if case.wrap == "jit" else jax.jit(step))(dy, x, params, gain))


def kept_slots(case, groups, ids, mask):
    """[T, k]: whether a slot is among the first of its rank's, in its chunk and data group."""
    parallel, kept = case.parallel, np.ones(ids.shape, bool)
    if not parallel or parallel.overflow != "drop" or not parallel.capacity_factor:
        return kept
    owners = np.where(mask[:, None], ids // (EXPERTS // case.ranks), -1)
    is_split = parallel.data_axes or case.axis_types[0] == AxisType.Explicit
    for group in np.arange(len(ids)).reshape(groups if is_split else 1, case.ranks, -1):
        for chunk in np.array_split(group, parallel.chunks, axis=1):
            slots = chunk.shape[1] * ids.shape[1]
            capacity = math.ceil(Fraction(str(parallel.capacity_factor)) * slots)
            owns = owners[chunk.ravel()].reshape(-1, 1) == np.arange(case.ranks)
            late = (owns & (owns.cumsum(0) > capacity)).any(1)
            kept[chunk.ravel()] = ~late.reshape(-1, ids.shape[1])
    return kept


def expected(case, groups, x, params, gain, mask, ids, dy):
    x, params, gain, dy = jax.tree.map(np.float64, (x, params, gain, dy))
    x, dy, mask = np.nan_to_num(x).reshape(-1, HIDDEN), dy.reshape(-1, HIDDEN), mask.ravel()
    ids = np.int32(ids.reshape(len(x), -1))
    if case.entry != "replay":
        ids = plain_layer.choose(seen_by_router(case, x), params[0], case.config)
    chosen, sequences = (
        (ids[..., None] == np.arange(EXPERTS)).any(1),
        np.flatnonzero(mask) // LENGTH,
    )
    kept = np.zeros_like(chosen)
    np.put_along_axis(kept, ids, kept_slots(case, groups, ids, mask), 1)

    def layer(x, params, gain):
        seen, config = seen_by_router(case, x), with_activation(case, gain)
        return plain_layer.moe(
            x, seen, plain_layer.merged(*params), config, chosen[mask], kept[mask], sequences
        )

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(with_gradients, static_argnums=0)
        results = jax.device_get(step(layer, dy[mask], x[mask], params, gain))
    for name in "y", "dx":
        real, results[name] = results[name], np.zeros((BATCH, LENGTH, HIDDEN))
        results[name].reshape(-1, HIDDEN)[mask] = real
    return results


def check(seed, platform):
    case, devices = draw(seed, on_gpu=platform == "cuda"), jax.devices(platform)
    case = with_further_axes(case, seed) if seed % 4 == 3 else case
    if seed % 3 == 1 and case.entry != "parts":
        case = with_further_options(case, seed)
    case = dataclasses.replace(
        case, has_lora=seed % 5 == 3, is_prepared=seed % 7 < 3, has_totals=seed % 9 < 3
    )
    print(case)
    arrays = inputs(case, seed)
    actual = run(case, devices, *arrays)
    assert actual["y"].dtype == actual["dx"].dtype == case.dtype
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual["dparams"])} == {case.param_dtype}
    precision = "tf32" if (case.dtype, platform) == ("float32", "cuda") else case.dtype
    wanted = expected(case, min(len(devices), 2), *arrays)
    assert_close(actual, wanted, tolerance=TOLERANCES[case.config.quantization or precision])
    assert_close(actual["stats"], wanted["stats"], "float32")


@pytest.mark.parametrize("seed", range(40))
def test_random_layers_on_cpus(seed):
    check(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 124))
def test_random_layers_on_a_gpu(seed):
    check(seed, "cuda")
