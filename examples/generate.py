"""Answers a prompt with IBM's Granite MoE, its expert layers running on te_jax.

The first run downloads 2.7 GB from the Hugging Face Hub. Decoding is greedy.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from examples import checkpoint, granite
from examples.granite import Config, Granite, Layer

PROMPT = "In two sentences, what is a mixture-of-experts model?"
# Attention's scores are held whole, so memory grows with the square of the length.
MAX_LENGTH = 2048
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class Step(NamedTuple):
    token: int
    logits: jax.Array  # [V], from which the token was chosen
    counts: np.ndarray  # [layers,E], the tokens that each expert took


# Decoding


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def run_layer(
    layer: Layer, x: jax.Array, start: int, cache: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs x [T,H], the tokens from `start` on. `cache` is keys and values [2,S,heads,D]."""
    positions = start + jnp.arange(len(x))
    q, k, v = granite.before_attention(layer, x, granite.rotation_at(positions, config), config)
    cache = cache.at[:, positions].set(jnp.stack([k, v]))
    is_seen = jnp.arange(cache.shape[1]) <= positions[None, :, None]
    attended = jax.nn.dot_product_attention(
        q, *cache, mask=is_seen, scale=config.attention_multiplier
    )
    x, stats = granite.after_attention(layer, x, attended, config)
    return x, cache, stats.counts


def generate(model: Granite, tokens: list[int], max_tokens: int) -> Iterator[Step]:
    """Yields the likeliest next token until the answer ends or has `max_tokens`."""
    config = model.config
    shape = (2, len(tokens) + max_tokens, config.num_key_value_heads, config.head_size)
    caches = [jnp.zeros(shape, model.embedding.dtype) for _ in model.layers]
    start = 0
    for _ in range(max_tokens):
        x, counts = granite.embed(model, np.array(tokens)), []
        for index, layer in enumerate(model.layers):
            x, caches[index], layer_counts = run_layer(layer, x, start, caches[index], config)
            counts.append(layer_counts)
        logits = granite.to_logits(x[-1], model.norm, model.embedding, config)
        token = int(logits.argmax())
        yield Step(token, logits, np.stack(counts))
        if token == config.eos_token_id:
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
    folder = checkpoint.download(weights=False)
    tokenizer = checkpoint.load_tokenizer(folder)
    tokens = checkpoint.encode_chat(folder, tokenizer, arguments.prompt)
    if len(tokens) + arguments.max_tokens > MAX_LENGTH:
        sys.exit(
            f"generate: the prompt's {len(tokens)} tokens and the answer's {arguments.max_tokens} "
            f"exceed this example's limit of {MAX_LENGTH}"
        )
    dtype = arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")
    model = checkpoint.load_model(
        checkpoint.download(revision=folder.name), dtype, arguments.quantization
    )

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
