"""Answers a prompt with IBM's Granite MoE, its expert layers running on te_jax.

The first run downloads 2.7 GB from the Hugging Face Hub. Decoding is greedy.
"""

import argparse
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub.errors import LocalEntryNotFoundError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from tqdm import trange

import te_jax as te
from te_jax.hf import load_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "In two sentences, what is a mixture-of-experts model?"
# Attention's scores are held whole, so memory grows with the square of the length.
MAX_LENGTH = 2048
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@dataclasses.dataclass(frozen=True)
class Config:
    """What the model needs of config.json, under the names it has there."""

    moe: te.MoEConfig
    num_attention_heads: int
    num_key_value_heads: int
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


class Layer(NamedTuple):
    dense: dict[str, jax.Array]  # attention's and the norms' weights, by their checkpoint names
    moe: te.MoEParams


class Granite(NamedTuple):
    config: Config
    embedding: jax.Array  # [V,H], also the output head
    layers: list[Layer]
    norm: jax.Array  # [H]


class Step(NamedTuple):
    token: int
    logits: jax.Array  # [V], from which the token was chosen
    counts: np.ndarray  # [layers,E], the tokens that each expert took


# Loading


def download(*, weights: bool = True, revision: str | None = None) -> Path:
    """Gives a folder that holds the files of one commit, and is named after it."""
    patterns = ["*.json", "*.safetensors"] if weights else ["*.json"]
    try:
        folder = huggingface_hub.snapshot_download(
            MODEL, revision=revision, allow_patterns=patterns
        )
    except Exception as error:  # Each of the Hub's HTTP clients has errors of its own.
        # This one says "check your connection", whatever went wrong.
        cause = (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error
        sys.exit(f"generate: cannot download {MODEL}: {type(cause).__name__}: {str(cause).strip()}")
    return Path(folder)


def load_model(folder: Path, dtype: str, quantization: str | None = None) -> Granite:
    settings = json.loads((folder / "config.json").read_bytes())

    def read(name: str) -> jax.Array:
        # Opened for each tensor, so that the file's pages do not stay resident.
        with safetensors.safe_open(folder / "model.safetensors", framework="numpy") as file:
            return jnp.array(file.get_tensor(f"model.{name}.weight"), dtype)

    names = [
        "input_layernorm",
        "post_attention_layernorm",
        *(f"self_attn.{x}_proj" for x in "qkvo"),
    ]
    layers = []
    for index in trange(settings["num_hidden_layers"], desc="Loading", unit="layer", leave=False):
        moe_config, moe = load_moe(folder, layer=index, dtype=dtype)
        if quantization:  # Once, here, and not at every token.
            wi, wo = te.quantize(moe.experts.wi, gated=True), te.quantize(moe.experts.wo)
            moe = dataclasses.replace(moe, experts=te.ExpertParams(wi, wo))
        layers.append(Layer({name: read(f"layers.{index}.{name}") for name in names}, moe))
    settings["moe"] = dataclasses.replace(moe_config, quantization=quantization)
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    return Granite(config, read("embed_tokens"), layers, read("norm"))


def load_tokenizer(folder: Path, *, control_tokens: bool = True) -> Any:
    """Without `control_tokens`, it spells a marker such as <|end_of_role|> like any other text."""
    description = json.loads((folder / "tokenizer.json").read_bytes())
    if not control_tokens:
        description["added_tokens"] = []
    tokenizer = Tokenizer.from_str(json.dumps(description))
    # tokenizers 1.0 added this step, but transformers keeps many environments on 0.x.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode_chat(folder: Path, tokenizer: Any, prompt: str) -> list[int]:
    """Wraps the prompt in the model's own chat template, which alone may give control tokens."""
    source = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
        source
    )
    placeholder = "\0"
    before, after = template.render(
        messages=[{"role": "user", "content": placeholder}],
        add_generation_prompt=True,
        strftime_now=time.strftime,
    ).split(placeholder)
    return [
        *tokenizer.encode(before, add_special_tokens=False).ids,
        *load_tokenizer(folder, control_tokens=False).encode(prompt, add_special_tokens=False).ids,
        *tokenizer.encode(after, add_special_tokens=False).ids,
    ]


# The model


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight)


def rms_norm(x: jax.Array, scale: jax.Array, config: Config) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + config.rms_norm_eps)
    return scale * wide.astype(x.dtype)


def rotate(x: jax.Array, positions: jax.Array, config: Config) -> jax.Array:
    """Applies rotary position embeddings to x [T,heads,D]."""
    size = x.shape[-1]
    angles = positions[:, None, None] * config.rope_theta ** (-jnp.arange(0, size, 2) / size)
    halves = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jax.lax.complex(*halves) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], axis=-1).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def run_layer(
    layer: Layer, x: jax.Array, start: int, cache: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs x [T,H], the tokens from `start` on. `cache` is keys and values [2,S,heads,D]."""
    positions = start + jnp.arange(len(x))
    normed = rms_norm(x, layer.dense["input_layernorm"], config)
    q, k, v = (
        linear(normed, layer.dense[f"self_attn.{name}_proj"]).reshape(len(x), -1, cache.shape[-1])
        for name in "qkv"
    )
    cache = cache.at[:, positions].set(jnp.stack([rotate(k, positions, config), v]))
    mixed = jax.nn.dot_product_attention(
        rotate(q, positions, config),
        *cache,
        mask=jnp.arange(cache.shape[1]) <= positions[None, :, None],
        scale=config.attention_multiplier,
    )
    x += config.residual_multiplier * linear(
        mixed.reshape(x.shape), layer.dense["self_attn.o_proj"]
    )

    normed = rms_norm(x, layer.dense["post_attention_layernorm"], config)
    y, stats = te.moe(normed, layer.moe, config.moe)
    return x + config.residual_multiplier * y, cache, stats.counts


@functools.partial(jax.jit, static_argnames="config")
def to_logits(x: jax.Array, norm: jax.Array, embedding: jax.Array, config: Config) -> jax.Array:
    return linear(rms_norm(x, norm, config), embedding) / config.logits_scaling


def empty_caches(model: Granite, length: int) -> list[jax.Array]:
    config = model.config
    head_size = config.moe.hidden_size // config.num_attention_heads
    shape = (2, length, config.num_key_value_heads, head_size)
    return [jnp.zeros(shape, model.embedding.dtype) for _ in model.layers]


def run_layers(
    model: Granite, tokens: list[int], start: int, caches: list[jax.Array]
) -> tuple[jax.Array, np.ndarray]:
    """Gives the last layer's output [T,H] and the experts' counts, and updates `caches`."""
    x = model.embedding[np.array(tokens)] * model.config.embedding_multiplier
    counts = []
    for index, layer in enumerate(model.layers):
        x, caches[index], layer_counts = run_layer(layer, x, start, caches[index], model.config)
        counts.append(layer_counts)
    return x, np.stack(counts)


def generate(model: Granite, tokens: list[int], max_tokens: int) -> Iterator[Step]:
    """Yields the likeliest next token until the answer ends or has `max_tokens`."""
    caches = empty_caches(model, len(tokens) + max_tokens)
    start = 0
    for _ in range(max_tokens):
        x, counts = run_layers(model, tokens, start, caches)
        logits = to_logits(x[-1], model.norm, model.embedding, model.config)
        token = int(logits.argmax())
        yield Step(token, logits, counts)
        if token == model.config.eos_token_id:
            return
        start, tokens = start + len(tokens), [token]


# The command line


def check_picture(path: Path) -> None:
    """Exits unless the picture can go to `path`, and would replace nothing but another PNG."""
    try:
        with path.open("r+b") as file:
            if file.read(len(PNG_SIGNATURE)) not in (PNG_SIGNATURE, b""):
                sys.exit(f"generate: will not replace {path}, which is not a PNG picture")
    except FileNotFoundError:
        if not os.access(path.resolve().parent, os.W_OK):
            sys.exit(f"generate: cannot write {path}: its folder is missing or read-only")
    except OSError as error:
        sys.exit(f"generate: cannot write {path}: {error.strerror or error}")


def save_picture(counts: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    load = counts / counts.mean(axis=-1, keepdims=True)
    image = axes.imshow(load, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
    axes.set(title="Experts' load over the prompt and the answer", xlabel="expert", ylabel="layer")
    figure.colorbar(image, extend="max", label="tokens taken / an even share")
    check_picture(path)  # Again, since the run took a while.
    figure.savefig(path, format="png")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="generate", description=__doc__)
    add = parser.add_argument
    add("--prompt", default=PROMPT, help="default: %(default)r")
    add("--max-tokens", type=int, default=128, metavar="N", help="of the answer (default: 128)")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, else float32")
    add("--quantization", choices=["fp8"], help="keep the experts in block-scaled FP8")
    add("--picture", type=Path, metavar="PNG", help="draw every layer's expert load there")
    arguments = parser.parse_args()
    if not 1 <= arguments.max_tokens < MAX_LENGTH:
        parser.error(f"--max-tokens must be from 1 to {MAX_LENGTH - 1}, not {arguments.max_tokens}")
    try:
        arguments.prompt.encode()
    except UnicodeEncodeError:
        parser.error(f"--prompt is not valid {sys.getfilesystemencoding()} text")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # `bazel run` starts in its own folder, but relative paths are the user's.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    picture = arguments.picture
    if picture:
        check_picture(picture)

    # The weights wait until the prompt is known to fit, and then come from the same commit.
    folder = download(weights=False)
    tokenizer = load_tokenizer(folder)
    tokens = encode_chat(folder, tokenizer, arguments.prompt)
    if len(tokens) + arguments.max_tokens > MAX_LENGTH:
        sys.exit(
            f"generate: the prompt's {len(tokens)} tokens and the answer's {arguments.max_tokens} "
            f"exceed this example's limit of {MAX_LENGTH}"
        )
    dtype = arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")
    model = load_model(download(revision=folder.name), dtype, arguments.quantization)

    answer, counts, shown = [], [], 0
    start = time.perf_counter()
    for step in generate(model, tokens, arguments.max_tokens):
        answer.append(step.token)
        counts.append(step.counts)
        # A character that spans tokens is held back until it is whole.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    seconds = time.perf_counter() - start
    print(f"\n{len(counts)} tokens in {seconds:.1f} s, compilation included", file=sys.stderr)
    if picture:
        save_picture(np.sum(counts, axis=0), picture)
        print(f"Picture: {picture.resolve()}", file=sys.stderr)


if __name__ == "__main__":
    main()
