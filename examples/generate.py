"""Answers a prompt with IBM's Granite MoE, its expert layers running on te_jax.

The first run downloads 2.7 GB from the Hugging Face Hub. Decoding is greedy.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from examples import checkpoint, command_line, granite
from examples.granite import Config, Granite, Layer

PROMPT = "In two sentences, what is a mixture-of-experts model?"
RANDOM_PROMPT_TOKENS = 64
# Attention's scores are held whole, so memory grows with the square of the length.
MAX_LENGTH = 2048
COMPILING_STEPS = 2  # One program takes the prompt, and another a single token.


class Step(NamedTuple):
    token: int
    logits: jax.Array  # [V], from which the token was chosen
    counts: jax.Array  # [layers,E], the tokens that each expert took


# Decoding


@functools.partial(jax.jit, static_argnames="config")  # So that it is traced once for all layers.
def run_layer(
    layer: Layer, x: jax.Array, positions: jax.Array, cache: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs x [T,H]. `cache` is keys and values [2,S,heads,D]."""
    q, k, v = granite.before_attention(layer, x, granite.rotation_at(positions, config), config)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), positions[0], axis=1)
    is_seen = jnp.arange(cache.shape[1]) <= positions[None, :, None]
    attended = jax.nn.dot_product_attention(
        q, *cache, mask=is_seen, scale=config.attention_multiplier
    )
    x, stats = granite.after_attention(layer, x, attended, config)
    return x, cache, stats.counts


@functools.partial(jax.jit, donate_argnames="caches")
def run_model(
    model: Granite, tokens: jax.Array, start: int, caches: list[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array, list[jax.Array]]:
    """Runs `tokens`, from position `start`. Gives the next token [1], its logits and the counts."""
    x, positions = granite.embed(model, tokens), start + jnp.arange(len(tokens))
    new_caches, counts = [], []
    for layer, cache in zip(model.layers, caches, strict=True):
        x, cache, layer_counts = run_layer(layer, x, positions, cache, model.config)
        new_caches.append(cache)
        counts.append(layer_counts)
    logits = granite.to_logits(x[-1], model.norm, model.embedding, model.config)
    return logits.argmax(keepdims=True), logits, jnp.stack(counts), new_caches


def generate(model: Granite, prompt: list[int], max_tokens: int) -> Iterator[Step]:
    """Yields the likeliest next token until the answer ends or has `max_tokens`."""
    config = model.config
    shape = (2, len(prompt) + max_tokens, config.num_key_value_heads, config.head_size)
    caches = [jnp.zeros(shape, model.embedding.dtype) for _ in model.layers]
    start, tokens = 0, jnp.array(prompt)
    for _ in range(max_tokens):
        chosen, logits, counts, caches = run_model(model, tokens, start, caches)
        token = chosen.item()
        yield Step(token, logits, counts)
        if token == config.eos_token_id:
            return
        start, tokens = start + len(tokens), chosen


# The command line


def save_picture(counts: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    load = counts / counts.mean(axis=-1, keepdims=True)
    image = axes.imshow(load, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
    axes.set(title="Experts' load over the prompt and the answer", xlabel="expert", ylabel="layer")
    figure.colorbar(image, extend="max", label="tokens taken / an even share")
    command_line.save_figure(figure, path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="generate", description=__doc__)
    add = parser.add_argument
    add("--prompt", help=f"default: {PROMPT!r}")
    add("--max-tokens", type=int, default=128, metavar="N", help="of the answer (default: 128)")
    command_line.add_model_flags(parser)
    add("--random-weights", choices=granite.SHAPES, help="only time a Granite of this size")
    add("--picture", type=command_line.user_path, metavar="PNG", help="draw the experts' load")
    arguments = parser.parse_args()
    if not 1 <= arguments.max_tokens < MAX_LENGTH:
        parser.error(f"--max-tokens must be from 1 to {MAX_LENGTH - 1}, not {arguments.max_tokens}")
    if arguments.random_weights and (arguments.model or arguments.prompt is not None):
        parser.error("--random-weights takes neither --model nor --prompt")
    if arguments.prompt is None:
        arguments.prompt = PROMPT
    try:
        arguments.prompt.encode()
    except UnicodeEncodeError:
        parser.error(f"--prompt is not valid {sys.getfilesystemencoding()} text")
    return arguments


def check_length(prompt: list[int], max_tokens: int) -> None:
    if len(prompt) + max_tokens > MAX_LENGTH:
        command_line.fail(
            f"the prompt's {len(prompt)} tokens and the answer's {max_tokens} "
            f"exceed this example's limit of {MAX_LENGTH}"
        )


def printed(steps: Iterable[Step], tokenizer: Any) -> Iterator[Step]:
    answer, shown = [], 0
    for step in steps:
        answer.append(step.token)
        # A character that spans tokens is held back until it is whole.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
        yield step
    print(flush=True)


def answer_prompt(arguments: argparse.Namespace) -> Iterable[Step]:
    # The weights wait until the prompt is known to fit, and then come from the same commit.
    folder = arguments.model or checkpoint.download(weights=False)
    tokenizer = checkpoint.load_tokenizer(folder)
    prompt = checkpoint.encode_chat(folder, tokenizer, arguments.prompt)
    check_length(prompt, arguments.max_tokens)
    folder = arguments.model or checkpoint.download(revision=folder.name)
    dtype = command_line.chosen_dtype(arguments)
    model = checkpoint.load_model(folder, dtype, arguments.quantization)
    return printed(generate(model, prompt, arguments.max_tokens), tokenizer)


def run_random_weights(arguments: argparse.Namespace) -> Iterable[Step]:
    never_ending = dataclasses.replace(granite.SHAPES[arguments.random_weights], eos_token_id=-1)
    prompt = np.random.default_rng(0).choice(never_ending.vocab_size, RANDOM_PROMPT_TOKENS).tolist()
    check_length(prompt, arguments.max_tokens)
    dtype = command_line.chosen_dtype(arguments)
    model = granite.random_model(jax.random.key(0), never_ending, dtype, arguments.quantization)
    steps = generate(jax.block_until_ready(model), prompt, arguments.max_tokens)
    return tqdm(steps, "Decoding", arguments.max_tokens, leave=False, unit="token")


def main() -> None:
    arguments = parse_arguments()
    command_line.enter_users_folder()
    picture = arguments.picture
    if picture:
        command_line.check_picture(picture)
    steps = (run_random_weights if arguments.random_weights else answer_prompt)(arguments)

    counts, times = [], [time.perf_counter()]
    for step in steps:
        counts.append(step.counts)
        times.append(time.perf_counter())
    report = f"\n{len(counts)} tokens in {times[-1] - times[0]:.1f} s, compilation included"
    if len(counts) > COMPILING_STEPS:
        rate = 1 / np.diff(times[COMPILING_STEPS:]).mean()
        report += f"; {rate:.1f} tokens per second without it"
    print(report, file=sys.stderr)
    if picture:
        save_picture(np.sum(counts, axis=0), picture)
        print(f"Picture: {picture.resolve()}", file=sys.stderr)


if __name__ == "__main__":
    main()
