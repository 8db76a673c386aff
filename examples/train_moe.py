"""Trains a small byte-level Mixture-of-Experts language model on real text.

The model is an ordinary transformer whose feed-forward blocks are `te.moe`. On a CPU it is small
and float32. On a GPU it is larger and bfloat16, and every grouped GEMM must run on V2.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import os
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, PartitionSpec
from matplotlib.figure import Figure
from tqdm import tqdm

import te_jax as te

VOCABULARY = 256
HEAD_SIZE = 32
BALANCE_LOSS_WEIGHT = 0.01
Z_LOSS_WEIGHT = 0.001
SAMPLE_SIZE = 180
SAMPLE_TEMPERATURE = 0.5
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# On a GPU, tuning XLA's own kernels for the dense products takes longer than the training.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model and how to train it."""

    moe: te.MoEConfig
    layers: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    dtype: str
    freeze_experts: bool = False
    parallel: te.ExpertParallel | None = None


CPU_RECIPE = Recipe(
    te.MoEConfig(num_experts=8, hidden_size=128, expert_size=128, router=te.RouterConfig(top_k=2)),
    layers=2,
    context=64,
    batch=16,
    steps=600,
    learning_rate=5e-3,
    dtype="float32",
)
GPU_RECIPE = Recipe(
    te.MoEConfig(num_experts=32, hidden_size=512, expert_size=512, router=te.RouterConfig(top_k=4)),
    layers=4,
    context=128,
    batch=64,
    steps=300,
    learning_rate=2e-3,
    dtype="bfloat16",
)


# The model


class Layer(NamedTuple):
    qkv: jax.Array  # [H,3H]
    attention_out: jax.Array  # [H,H]
    moe: te.MoEParams


class Model(NamedTuple):
    embedding: jax.Array  # [V,H]
    layers: Layer  # stacked along a leading axis
    head: jax.Array  # [H,V]


@functools.partial(jax.jit, static_argnames="recipe")
def init_model(key: jax.Array, recipe: Recipe) -> Model:
    hidden = recipe.moe.hidden_size
    dense = jax.nn.initializers.lecun_normal()

    def init_layer(key: jax.Array) -> Layer:
        qkv_key, moe_key = jax.random.split(key)
        return Layer(
            qkv=dense(qkv_key, (hidden, 3 * hidden)),
            attention_out=jnp.zeros((hidden, hidden)),
            moe=te.init_moe(moe_key, recipe.moe),
        )

    embedding_key, layers_key = jax.random.split(key)
    return Model(
        embedding=jax.random.normal(embedding_key, (VOCABULARY, hidden)),
        layers=jax.vmap(init_layer)(jax.random.split(layers_key, recipe.layers)),
        head=jnp.zeros((hidden, VOCABULARY)),
    )


def rms_norm(x: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + 1e-6).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to x [B,S,heads,D]."""
    frequencies = np.geomspace(1, 1e-3, HEAD_SIZE // 2)
    angles = np.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.asarray(np.cos(angles), x.dtype), jnp.asarray(np.sin(angles), x.dtype)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(x: jax.Array, layer: Layer) -> jax.Array:
    """Causal self-attention over x [B,S,H]."""
    heads = (x @ layer.qkv.astype(x.dtype)).reshape(*x.shape[:2], -1, HEAD_SIZE)
    q, k, v = jnp.split(heads, 3, axis=2)
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    return mixed.reshape(x.shape) @ layer.attention_out.astype(x.dtype)


def forward(model: Model, tokens: jax.Array, recipe: Recipe) -> tuple[jax.Array, te.MoEStats]:
    """Maps bytes [B,S] to the next byte's logits [B,S,V] and every layer's statistics."""

    def block(x: jax.Array, layer: Layer) -> tuple[jax.Array, te.MoEStats]:
        x += attention(rms_norm(x), layer)
        y, stats = te.moe(rms_norm(x), layer.moe, recipe.moe, parallel=recipe.parallel)
        return x + y, stats

    x, stats = jax.lax.scan(block, model.embedding[tokens].astype(recipe.dtype), model.layers)
    return (rms_norm(x) @ model.head.astype(x.dtype)).astype(jnp.float32), stats


# Training


class History(NamedTuple):
    loss: np.ndarray  # [steps], nats a byte
    counts: np.ndarray  # [steps,layers,E], the tokens that each expert took


def with_experts(model: Model, change: Callable[[te.ExpertParams], te.ExpertParams]) -> Model:
    """Applies `change` to the experts' weights and leaves the rest of the model alone."""

    def is_experts(node: object) -> bool:
        return isinstance(node, te.ExpertParams)

    return jax.tree.map(lambda n: change(n) if is_experts(n) else n, model, is_leaf=is_experts)


def loss_fn(model: Model, windows: jax.Array, recipe: Recipe) -> tuple[jax.Array, History]:
    if recipe.freeze_experts:
        model = with_experts(model, jax.lax.stop_gradient)
    logits, stats = forward(model, windows[:, :-1], recipe)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
    router_loss = BALANCE_LOSS_WEIGHT * stats.balance_loss + Z_LOSS_WEIGHT * stats.z_loss
    return loss + router_loss.mean(), History(loss, stats.counts)


def train(model: Model, text: np.ndarray, recipe: Recipe, seed: int) -> tuple[Model, History]:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, recipe.learning_rate, warmup_steps=recipe.steps // 20, decay_steps=recipe.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))
    state = optimizer.init(model)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (model, state))

    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(*shardings, None))
    def step(
        model: Model, state: optax.OptState, windows: jax.Array
    ) -> tuple[Model, optax.OptState, History]:
        grads, record = jax.grad(loss_fn, has_aux=True)(model, windows, recipe)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(model, updates), state, record

    all_windows = np.lib.stride_tricks.sliding_window_view(text, recipe.context + 1)
    rng = np.random.default_rng(seed)

    def next_batch() -> np.ndarray:
        return all_windows[rng.integers(len(all_windows), size=recipe.batch)].astype(np.int32)

    batch = next_batch()
    print_backends(step, model, state, batch)
    compiled_step = step.lower(model, state, batch).compile(COMPILER_OPTIONS)

    records = []
    start = time.perf_counter()
    with tqdm(range(recipe.steps), "Training", unit="step") as progress:
        for index in progress:
            model, state, record = compiled_step(model, state, next_batch())
            records.append(record)
            if index % 10 == 0:  # Reading the loss waits for the device.
                progress.set_postfix_str(f"loss {record.loss:.3f}", refresh=False)
        jax.block_until_ready(model)
    tokens = recipe.steps * recipe.batch * recipe.context
    say("Speed", f"{tokens / (time.perf_counter() - start):,.0f} tokens a second")
    return model, History(*map(np.stack, zip(*jax.device_get(records), strict=True)))


@functools.partial(jax.jit, static_argnames="recipe", compiler_options=COMPILER_OPTIONS)
def continue_text(model: Model, prompts: jax.Array, key: jax.Array, recipe: Recipe) -> jax.Array:
    """Samples the bytes [B,SAMPLE_SIZE] that might follow prompts [B,S]."""

    def next_byte(windows: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, _ = forward(model, windows, recipe)
        byte = jax.random.categorical(key, logits[:, -1] / SAMPLE_TEMPERATURE)
        return jnp.column_stack([windows[:, 1:], byte]), byte

    return jax.lax.scan(next_byte, prompts, jax.random.split(key, SAMPLE_SIZE))[1].T


# Reporting


def say(topic: str, text: str) -> None:
    indents = {"initial_indent": f"{topic:9}", "subsequent_indent": " " * 9}
    print(
        textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **indents),
        flush=True,
    )


def print_model(model: Model, recipe: Recipe) -> None:
    moe = recipe.moe
    experts = f"{moe.num_experts} {'frozen experts' if recipe.freeze_experts else 'experts'}"
    size = f"{sum(leaf.size for leaf in jax.tree.leaves(model)) / 1e6:.1f}M parameters"
    dtype = f"{recipe.dtype}, experts in {moe.quantization}" if moe.quantization else recipe.dtype
    say("Model", f"{recipe.layers} layers of {experts}, top {moe.router.top_k}; {size}; {dtype}")


def print_backends(function: Callable[..., object], *arguments: object) -> None:
    """Sums up `te.explain`, whose own table has a row and a reason for every call."""
    steps = collections.defaultdict(set)
    for call in te.explain(function, *arguments).calls:
        steps[f"{call.backend} ({call.kernel})" if call.kernel else call.backend].add(call.step)
    for backend, names in steps.items():
        say("Backend", f"{backend}: {', '.join(sorted(names))}")


def print_loss(loss: np.ndarray) -> None:
    stretches = np.array_split(loss, min(5, len(loss)))
    means = " > ".join(f"{stretch.mean():.3f}" for stretch in stretches)
    say("Loss", f"{loss[0]:.3f} nats a byte at first, then {means}")


def print_sample(sample: np.ndarray) -> None:
    words = bytes(sample.tolist()).decode(errors="replace")
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    say("Sample", " ".join(printable.split()))


def check_picture(path: Path) -> None:
    """Exits unless the picture can go to `path`, and would replace nothing but another PNG."""
    try:
        with path.open("r+b") as file:
            if file.read(len(PNG_SIGNATURE)) not in (PNG_SIGNATURE, b""):
                sys.exit(f"train_moe: will not replace {path}, which is not a PNG picture")
    except FileNotFoundError:
        if not os.access(path.resolve().parent, os.W_OK):
            sys.exit(f"train_moe: cannot write {path}: its folder is missing or read-only")
    except OSError as error:
        sys.exit(f"train_moe: cannot write {path}: {error.strerror or error}")


def save_picture(history: History, path: Path) -> None:
    _, layers, experts = history.counts.shape
    figure = Figure(figsize=(11, 4.5), dpi=120, layout="constrained")
    left, right = figure.subfigures(1, 2)

    axes = left.subplots()
    axes.plot(history.loss, linewidth=1)
    axes.set(title="Training loss", xlabel="step", ylabel="nats a byte", ylim=0)
    axes.grid(alpha=0.3)

    load = history.counts / history.counts.mean(axis=-1, keepdims=True)
    rows = right.subplots(layers, sharex=True)
    for layer, axes in enumerate(rows):
        image = axes.imshow(
            load[:, layer].T, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", interpolation="nearest"
        )
        axes.set(ylabel=f"layer {layer}\nexpert", yticks=[0, experts - 1])
    rows[0].set(title="Experts' load")
    rows[-1].set(xlabel="step")
    right.colorbar(image, ax=rows, extend="max", label="tokens taken / an even share")
    check_picture(path)  # Again, since the run took a while.
    figure.savefig(path, format="png")


# The command line


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="train_moe", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="what to learn (default: Python's documentation)")
    add("--picture", type=Path, metavar="PNG", default="train_moe.png", help="default: %(default)s")
    add("--steps", type=int, help=f"default: {CPU_RECIPE.steps}, or {GPU_RECIPE.steps} on a GPU")
    add("--seed", type=int, default=0, help="of the weights and the batches (default: 0)")
    add("--freeze-experts", action="store_true", help="leave the experts random, for comparison")
    add("--quantization", choices=["fp8"], help="run the experts' products in block-scaled FP8")
    add("--expert-parallel", type=int, metavar="N", help="spread the experts over N devices")
    arguments = parser.parse_args()
    for name, least in ("steps", 1), ("seed", 0), ("expert_parallel", 1):
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    return arguments


def read_text(path: Path | None, context: int) -> np.ndarray:
    try:
        if path is None:
            text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
        elif path.is_file() and path.stat().st_size:
            text = np.memmap(path, mode="r")  # It may be larger than memory.
        else:  # A pipe cannot be mapped.
            text = np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        sys.exit(f"train_moe: cannot read {path}: {error.strerror}")
    if len(text) <= context:
        sys.exit(f"train_moe: {path} is too short: {len(text)} bytes, and {context + 1} are needed")
    return text


def expert_mesh(ranks: int, recipe: Recipe) -> jax.sharding.Mesh:
    if ranks > jax.device_count():
        sys.exit(f"train_moe: {ranks} devices were asked for, and JAX sees {jax.device_count()}")
    if recipe.moe.num_experts % ranks:
        sys.exit(f"train_moe: {recipe.moe.num_experts} experts do not divide among {ranks} devices")
    return jax.make_mesh((ranks,), ("ep",), axis_types=(AxisType.Auto,))


def main() -> None:
    arguments = parse_arguments()
    # `bazel run` starts in its own folder, but relative paths are the user's.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    check_picture(arguments.picture)
    with contextlib.suppress(OSError):  # One of the two does not exist.
        if arguments.text and arguments.picture.samefile(arguments.text):
            sys.exit(f"train_moe: will not replace {arguments.picture}, which is the text to learn")

    ranks = arguments.expert_parallel
    if ranks:  # Without GPUs, the CPU stands in for that many devices.
        jax.config.update("jax_num_cpu_devices", ranks)
    on_gpu = jax.default_backend() == "gpu"
    if on_gpu:
        te.config.update("enforce_v2_grouped_gemm", True)
    recipe = GPU_RECIPE if on_gpu else CPU_RECIPE
    recipe = dataclasses.replace(
        recipe,
        moe=dataclasses.replace(recipe.moe, quantization=arguments.quantization),
        steps=arguments.steps or recipe.steps,
        freeze_experts=arguments.freeze_experts,
        parallel=te.ExpertParallel(axis="ep") if ranks else None,
    )
    text = read_text(arguments.text, recipe.context)

    with jax.set_mesh(expert_mesh(ranks, recipe)) if ranks else contextlib.nullcontext():
        model_key, sample_key = jax.random.split(jax.random.key(arguments.seed))
        model = init_model(model_key, recipe)
        if ranks:
            by_expert = PartitionSpec(None, "ep")  # [layers,E,...]
            model = with_experts(model, lambda experts: jax.device_put(experts, by_expert))

        say("Text", f"{arguments.text or 'the Python documentation'}, {len(text):,} bytes")
        print_model(model, recipe)
        say("Device", f"{ranks or 1} x {jax.devices()[0].device_kind}")
        model, history = train(model, text, recipe, arguments.seed)
        print_loss(history.loss)

        # One prompt for each device, since a batch must divide among them.
        prompts = np.tile(text[: recipe.context].astype(np.int32), (ranks or 1, 1))
        print_sample(np.asarray(continue_text(model, prompts, sample_key, recipe))[0])

    save_picture(history, arguments.picture)
    say("Picture", f"{arguments.picture.resolve()}")


if __name__ == "__main__":
    main()
