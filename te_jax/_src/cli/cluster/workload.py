"""What a worker runs on the cluster's devices."""

import functools
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import te_jax as te
from te_jax._src.cli.cluster.job import Job
from te_jax._src.cli.cluster.outcome import Outcome
from te_jax._src.core import driver, native, versions
from te_jax._src.core.call import Call
from te_jax._src.ep import primitives
from te_jax._src.ep.delivery import make_layout

_TOKENS = P(("data", "ep"))
_HIDDEN_SIZE = 128
_TRAINING_TOKENS, _EVALUATION_TOKENS = 64, 256  # On each device.
_TIMED_CALLS = 5


def steps(job: Job, transport: str, ranks: int | None, outcome: Outcome) -> Iterator[str]:
    """Yields the name of each step before it begins, and fills in `outcome`."""
    yield "connecting"
    job.connect_worker()
    yield "finding the devices"
    outcome.found = _installation()
    mesh = _make_mesh(ranks or jax.device_count())

    config = te.MoEConfig(
        num_experts=4 * mesh.shape["ep"],
        hidden_size=_HIDDEN_SIZE,
        expert_size=64,
        router=te.RouterConfig(top_k=2),
        use_selection_bias=True,
    )
    parallel = te.ExpertParallel(axis="ep", data_axes=("data",))
    train = jax.jit(functools.partial(_train, config), static_argnums=0)
    evaluate = jax.jit(functools.partial(_evaluate, config), static_argnums=0)

    rng = np.random.default_rng(0)
    params = _make_params(rng, config)
    # The second step has other tokens, so that what the first left in a buffer is wrong for it.
    first, held_out, second = (
        _eighths(rng, mesh.size * tokens, _HIDDEN_SIZE).astype(jnp.bfloat16)
        for tokens in (_TRAINING_TOKENS, _EVALUATION_TOKENS, _TRAINING_TOKENS)
    )
    placed = jax.tree.map(lambda a: _place(a, mesh, P("ep") if a.ndim == 3 else P()), params)
    with jax.set_mesh(mesh):
        outcome.choices = _choices(mesh, functools.partial(evaluate, parallel), params, held_out)

    def compare(name: str, function: Any, x: np.ndarray) -> Iterator[str]:
        yield f"{name} on one device"
        expected = jax.device_get(function(None, params, x))
        yield name
        with jax.set_mesh(mesh):
            actual = function(parallel, placed, _place(x, mesh, _TOKENS))
        outcome.errors[name] = _worst(actual, expected)

    with te.config.ep_transport(transport):
        yield from compare("the training step", train, first)
        yield from compare("the evaluation", evaluate, held_out)
        if mesh.shape["ep"] > 1:
            yield from _time_exchanges(mesh, outcome)
        yield from compare("the second training step", train, second)


def _installation() -> dict[str, str]:
    kinds = Counter(device.device_kind for device in jax.local_devices())
    cuda = driver.cuda_version()
    return {
        "host": socket.gethostname(),
        "devices": ", ".join(f"{kind} x{count}" for kind, count in kinds.items()),
        "driver": native.why_driver_is_too_old()
        or (f"for CUDA {versions.dotted(cuda)}" if cuda else "none"),
        "versions": f"te_jax {te.__version__}, jax {jax.__version__}",
    }


def _make_mesh(ranks: int) -> Mesh:
    if jax.device_count() % ranks:
        raise ValueError(
            f"--expert-parallel must divide the {jax.device_count()} devices; got {ranks}."
        )
    return Mesh(np.reshape(np.array(jax.devices()), (-1, ranks)), ("data", "ep"))


def _choices(mesh: Mesh, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    def exchange(transport: str) -> Any:
        with te.config.ep_transport(transport):
            return next(c for c in te.explain(function, *args).calls if c.step == "ep_send")

    auto, ragged = exchange("auto"), exchange("ragged")
    return {
        "platform": jax.default_backend(),
        "mesh": dict(mesh.shape),
        "option": te.config.ep_transport.value,
        "auto": auto.kernel,
        "reason": auto.reason,
        "refusals": {"ragged": ragged.reason.rpartition(", but ")[2]} if ragged.refused else {},
    }


def _evaluate(config: te.MoEConfig, parallel: Any, params: te.MoEParams, x: jax.Array) -> Any:
    return {"y": te.moe(x, params, config, parallel=parallel)[0]}


def _train(config: te.MoEConfig, parallel: Any, params: te.MoEParams, x: jax.Array) -> Any:
    result, pull_back = jax.vjp(functools.partial(_evaluate, config, parallel), params, x)
    d_params, d_x = pull_back({"y": result["y"] - x})  # The loss is a squared error.
    gradients = {
        "x": d_x,
        "router": d_params.router,
        "wi": d_params.experts.wi,
        "wo": d_params.experts.wo,
    }
    return result | {f"the gradient of {name}": value for name, value in gradients.items()}


def _eighths(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Products of these sum exactly in any order, so every device chooses the same experts."""
    return rng.integers(-8, 9, shape, np.int8).astype(np.float32) / 8


def _make_params(rng: np.random.Generator, config: te.MoEConfig) -> te.MoEParams:
    types = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
    params = jax.tree.map(lambda leaf: _eighths(rng, *leaf.shape) / 8, types)
    # Every token takes expert 0, so the traffic is uneven and a large mesh needs further rounds.
    params.selection_bias[:] = np.arange(config.num_experts) == 0
    return params


def _place(array: np.ndarray, mesh: Mesh, spec: P) -> jax.Array:
    """Like `jax.device_put`, with no communication between processes."""
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-20)
    return float(error) if np.isfinite(error) else np.inf


def _worst(actual: dict[str, jax.Array], expected: dict[str, Any]) -> tuple[str, float]:
    """Each device's part is judged alone, so that many right ones cannot hide a wrong one."""
    errors = [
        (name, _relative_error(shard.data, expected[name][shard.index]))
        for name, array in actual.items()
        for shard in array.addressable_shards
    ]
    return max(errors, key=lambda pair: pair[1])


def _time_exchanges(mesh: Mesh, outcome: Outcome) -> Iterator[str]:
    """Sends evenly routed tokens out and back: on GPUs, as many as a real layer would."""
    yield "planning the exchanges"
    tokens = width = 256 if jax.default_backend() == "cpu" else 4096
    ranks, top_k = mesh.shape["ep"], 8
    num_experts, call = top_k * ranks, Call.here("dispatch")

    def on_each_device(function: Callable[..., Any]) -> Any:
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=_TOKENS, out_specs=_TOKENS))

    def layout() -> Any:
        ids: Any = jax.ShapeDtypeStruct((tokens, top_k), np.int32)
        return make_layout(ids, num_experts, "ep", 2 * tokens * top_k, drops=True)

    def random(draw: Callable[[np.random.Generator], np.ndarray], columns: int) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            return draw(np.random.default_rng(index[0].start))

        sharding = jax.NamedSharding(mesh, _TOKENS)
        return jax.make_array_from_callback((mesh.size * tokens, columns), sharding, part)

    def choose_experts(rng: np.random.Generator) -> np.ndarray:
        return rng.random((tokens, num_experts)).argsort()[:, :top_k].astype(np.int32)

    x = random(lambda rng: _eighths(rng, tokens, width).astype(jnp.bfloat16), width)
    plan = on_each_device(lambda ids: primitives.plan(ids, layout(), call)[0])
    itinerary = plan(random(choose_experts, top_k))
    sizes = np.asarray(itinerary.sizes.addressable_data(0))
    bytes_sent = float(sizes.sum() - sizes.trace()) / ranks * width * x.dtype.itemsize

    def timed(name: str, move: Callable[..., Any], rows: jax.Array) -> jax.Array:
        exchange = on_each_device(lambda *args: move(*args, layout=layout(), call=call)[0])
        seconds = []
        for _ in range(1 + _TIMED_CALLS):  # The first call compiles.
            start = time.perf_counter()
            result = exchange(itinerary, rows).block_until_ready()
            seconds.append(time.perf_counter() - start)
        outcome.speeds[name] = bytes_sent, float(np.median(seconds[1:]))
        return result

    yield "timing dispatch"
    rows = timed("dispatch", primitives.send, x)
    yield "timing combine"
    y = timed("combine", primitives.collect, rows)

    # A token comes back once from each rank to which it went.
    errors = []
    for shards in zip(*(a.addressable_shards for a in (y, x, itinerary.rows)), strict=True):
        returned, sent, routes = (np.asarray(shard.data) for shard in shards)
        copies = (routes >= 0).sum(1, keepdims=True, dtype=np.float32)
        errors.append(_relative_error(returned, sent.astype(np.float32) * copies))
    outcome.errors["the timed exchanges"] = "the returned tokens", max(errors)
