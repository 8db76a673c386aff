"""Tunes the experts of IBM's Granite MoE on a text with LoRA, and saves the whole checkpoint.

The first run downloads 2.7 GB from the Hugging Face Hub. Everything but LoRA's factors is frozen.
"""

import argparse
import dataclasses
import functools
import math
import os
import shutil
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm, trange

import te_jax as te
from examples import checkpoint, command_line, granite
from examples.command_line import fail, user_path
from examples.granite import Granite
from te_jax.hf import save_moe

MAX_HELD_OUT_TOKENS = 2048
CHARACTERS_AT_ONCE = 2**20  # The tokenizer needs hundreds of bytes for each token that it returns.


class Windows(NamedTuple):
    """Stretches of the text, each [windows,S+1]. No token is in two of them."""

    training: np.ndarray
    held_out: np.ndarray


# The text


def default_text() -> str:
    """Python's documentation of itself, less the repeats, which could be held out and learnt."""
    return "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n")))


def read_text(path: Path, encoding: str) -> str:
    advice = "Name its encoding with --encoding, such as utf-16 or cp1252"
    try:
        text = path.read_text(encoding)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except LookupError:
        fail(f"--encoding {encoding} is not a text encoding")
    except UnicodeError as error:
        fail(f"{path} is not {encoding} text: {error}. {advice}")
    if "\0" in text:
        fail(f"{path} holds a NUL character, which text does not. {advice}")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def tokenize(text: str, folder: Path) -> np.ndarray:
    tokenizer = checkpoint.load_tokenizer(folder, control_tokens=False)
    pieces = [np.zeros(0, np.int32)]
    for start in trange(0, len(text), CHARACTERS_AT_ONCE, desc="Tokenizing", delay=2, leave=False):
        piece = tokenizer.encode(text[start : start + CHARACTERS_AT_ONCE], add_special_tokens=False)
        pieces.append(np.array(piece.ids, np.int32))
    return np.concatenate(pieces)


def cut(tokens: np.ndarray, length: int) -> Windows:
    """Holds out up to a tenth of the windows, the same ones whatever the seed."""
    count = len(tokens) // (length + 1)
    if count < 2:
        fail(
            f"the text is too short: it has {len(tokens)} tokens, and --length {length} needs "
            f"{2 * (length + 1)}, for one window to learn and one to hold out"
        )
    windows = np.random.default_rng(0).permutation(np.resize(tokens, (count, length + 1)))
    held_out = max(1, min(count // 10, MAX_HELD_OUT_TOKENS // length))
    return Windows(windows[held_out:], windows[:held_out])


# Training


def with_loras(model: Granite, loras: list[te.LoRA]) -> Granite:
    layers = [layer._replace(lora=lora) for layer, lora in zip(model.layers, loras, strict=True)]
    return dataclasses.replace(model, layers=layers)


def held_out_loss(model: Granite, windows: np.ndarray, batch: int) -> float:
    total = 0.0
    for start in trange(0, len(windows), batch, desc="Evaluating", unit="batch", leave=False):
        some = windows[start : start + batch]
        total += len(some) * float(granite.loss(model, some))
    return total / len(windows)


def train(
    model: Granite, windows: np.ndarray, arguments: argparse.Namespace
) -> tuple[Granite, list[float]]:
    """Gives the model with a trained LoRA in each layer, and each step's loss."""
    steps, rank = arguments.steps, arguments.rank
    keys = jax.random.split(jax.random.key(arguments.seed), len(model.layers))
    loras = [te.init_lora(key, model.config.moe, rank, alpha=2 * rank) for key in keys]
    schedule = optax.cosine_decay_schedule(arguments.learning_rate, steps, alpha=0.1)
    optimizer = optax.adam(schedule)
    states = [optimizer.init(lora) for lora in loras]

    # The layers are alike, so compiling one at a time is far quicker than compiling a whole step.
    @jax.value_and_grad
    def loss_and_gradients(loras: list[te.LoRA], batch: np.ndarray) -> jax.Array:
        return granite.loss(with_loras(model, loras), batch)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(lora: te.LoRA, state: Any, gradient: te.LoRA) -> tuple[te.LoRA, Any]:
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(lora, updates), state

    # No window comes a second time before all have come once.
    rng, needed = np.random.default_rng(arguments.seed), steps * arguments.batch
    epochs = [rng.permutation(len(windows)) for _ in range(math.ceil(needed / len(windows)))]
    losses = []
    with tqdm(np.concatenate(epochs)[:needed].reshape(steps, -1), "Training", unit="step") as bar:
        for chosen in bar:
            loss, gradients = loss_and_gradients(loras, windows[chosen])
            for index, gradient in enumerate(gradients):
                loras[index], states[index] = update(loras[index], states[index], gradient)
            losses.append(check_finite(float(loss)))
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    return with_loras(model, loras), losses


def check_finite(loss: float) -> float:
    if not math.isfinite(loss):
        fail(f"the loss became {loss}, so nothing is saved. Try a lower --learning-rate")
    return loss


# Saving


def check_destination(path: Path, needed_bytes: int = 0) -> None:
    """Exits now on what would stop `save_moe` after the training."""
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            fail(f"will not replace {path}, which is not an empty folder. Give another --out")
        parent = next(folder for folder in path.resolve().parents if folder.exists())
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        fail(f"cannot write {path}: {parent} is not a folder that can be written")
    if (free := shutil.disk_usage(parent).free) < needed_bytes:
        fail(f"{path} needs {needed_bytes / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} free")


def merge_and_save(layers: list[granite.Layer], source: Path, destination: Path) -> None:
    """Empties `layers` as it goes, so that the old weights and the new are never all held."""
    merged = {}
    for number in trange(len(layers), desc="Merging", unit="layer", leave=False):
        layer = layers.pop(0)
        # In float32, so that the sum is rounded only once, to the checkpoint's dtype.
        params = te.merge_lora(layer.moe, layer.lora, dtype=jnp.float32)
        merged[number] = jax.block_until_ready(params)
    try:
        save_moe(destination, source, merged)
    except (OSError, ValueError) as error:
        fail(f"cannot save {destination}: {error}")


def save_picture(losses: list[float], before: float, after: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, marker=".", linewidth=1, label="each step's batch")
    axes.plot([0, len(losses)], [before, after], "D", label="held-out text, before and after")
    axes.set(title="Loss while tuning the experts", xlabel="steps taken", ylabel="nats per token")
    axes.grid(alpha=0.3)
    axes.legend()
    command_line.save_figure(figure, path)


# The command line


def say(topic: str, text: str) -> None:
    print(f"{topic:10}{text}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="finetune", description=__doc__)

    def add(flag: str, default: Any, kind: Any, metavar: str, meaning: str) -> None:
        meaning += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, default=default, type=kind, metavar=metavar, help=meaning)

    add("--text", None, user_path, "FILE", "what to learn (default: Python's documentation)")
    add("--encoding", "utf-8", str, "NAME", "of that file")
    add("--out", "granite-tuned", user_path, "FOLDER", "a new or empty one, for the checkpoint")
    add("--picture", "finetune.png", user_path, "PNG", "where the loss is drawn")
    command_line.add_model_flags(parser)
    add("--steps", 30, int, "N", "of the optimiser")
    add("--batch", 2, int, "N", "windows in a step")
    add("--length", 128, int, "N", "tokens in a window")
    add("--rank", 8, int, "N", "of LoRA's factors")
    add("--learning-rate", 1e-3, float, "RATE", "Adam's at first; it falls to a tenth")
    add("--seed", 0, int, "N", "of the factors and the batches")
    arguments = parser.parse_args()
    for name, least in ("steps", 1), ("batch", 1), ("length", 1), ("rank", 1), ("seed", 0):
        if (value := getattr(arguments, name)) < least:
            parser.error(f"--{name} must be at least {least}, not {value}")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, not {arguments.learning_rate}")
    return arguments


def main() -> None:
    started = time.perf_counter()
    arguments = parse_arguments()
    command_line.enter_users_folder()
    out, picture = arguments.out, arguments.picture
    command_line.check_picture(picture)
    check_destination(out)
    if out.resolve().is_relative_to(picture.resolve()):
        fail(f"--picture and --out both need the name {picture}")
    text = read_text(arguments.text, arguments.encoding) if arguments.text else default_text()

    # The weights wait until the text is known to be enough, and then come from the same commit.
    folder = arguments.model or checkpoint.download(weights=False)
    tokens = tokenize(text, folder)
    windows = cut(tokens, arguments.length)
    say("Text", f"{arguments.text or 'the Python documentation'}, {len(tokens):,} tokens")
    passes = arguments.steps * arguments.batch / len(windows.training)
    say("Windows", f"{len(windows.training):,} to learn; the steps make {passes:.2g} passes")
    folder = arguments.model or checkpoint.download(revision=folder.name)
    check_destination(out, sum(path.stat().st_size for path in folder.glob("*.safetensors")))
    dtype = command_line.chosen_dtype(arguments)
    model = checkpoint.load_model(folder, dtype, arguments.quantization)
    experts = f"experts in {arguments.quantization or dtype}"
    say("Model", f"{arguments.model or checkpoint.MODEL}, {experts}, rank {arguments.rank}")

    held_out = f"nats per token, on {windows.held_out[:, 1:].size:,} held-out tokens"
    before = held_out_loss(model, windows.held_out, arguments.batch)
    say("Before", f"{before:.4f} {held_out}")
    model, losses = train(model, windows.training, arguments)
    after = check_finite(held_out_loss(model, windows.held_out, arguments.batch))
    say("After", f"{after:.4f} {held_out}")

    merge_and_save(model.layers, folder, out)
    say("Saved", f"{out.resolve()}")
    save_picture(losses, before, after, picture)
    say("Picture", f"{picture.resolve()}")
    say("Time", f"{time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
