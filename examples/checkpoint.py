"""Fetches and reads a Granite checkpoint: its weights, its tokenizer and its chat template."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub.errors import LocalEntryNotFoundError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tqdm import trange

from examples.command_line import fail
from examples.granite import Config, Granite, Layer, with_format
from te_jax.hf import load_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The only values of these settings that granite.py computes, and transformers' defaults.
_FIXED_SETTINGS = {
    "model_type": ("granitemoe", None),
    "tie_word_embeddings": (True, False),
    "attention_bias": (False, False),
    "rope_scaling": (None, None),
    "rope_type": ("default", "default"),
}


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
        fail(f"cannot download {MODEL}: {type(cause).__name__}: {str(cause).strip()}")
    return Path(folder)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except ValueError as error:
        fail(f"{path} is not JSON: {error}")


def _read_settings(folder: Path) -> dict[str, Any]:
    """The fields of a `Config` but for `moe`."""
    path = folder / "config.json"
    settings = _read_json(path)
    settings |= settings.get("rope_parameters") or {}  # Where transformers 5 puts them.
    for key, (supported, default) in _FIXED_SETTINGS.items():
        if (value := settings.get(key, default)) != supported:
            fail(f"{path} has {key} {value!r}, and this example runs only {supported!r}")
    names = [field.name for field in dataclasses.fields(Config) if field.name != "moe"]
    if missing := [name for name in names if name not in settings]:
        fail(f"{path} lacks {', '.join(missing)}")
    return {name: settings[name] for name in names}


def load_model(folder: Path, dtype: str, quantization: str | None = None) -> Granite:
    settings = _read_settings(folder)
    try:
        return _load_weights(folder, settings, dtype, quantization)
    except (OSError, ValueError, NotImplementedError, safetensors.SafetensorError) as error:
        fail(f"cannot load {folder}: {error}")


def _load_weights(
    folder: Path, settings: dict[str, Any], dtype: str, quantization: str | None
) -> Granite:
    index = folder / "model.safetensors.index.json"
    shards = _read_json(index)["weight_map"] if index.exists() else {}

    def read(name: str) -> np.ndarray:
        key = f"model.{name}.weight"
        # Opened for each tensor, so that the file's pages do not stay resident.
        with safetensors.safe_open(folder / shards.get(key, "model.safetensors"), "numpy") as file:
            return file.get_tensor(key)

    def inputs_first(*names: str) -> jax.Array:
        return jnp.array(np.concatenate([read(name) for name in names]).T, dtype)

    layers = []
    for number in trange(settings["num_hidden_layers"], desc="Loading", unit="layer", leave=False):
        moe_config, moe = load_moe(folder, layer=number, dtype=dtype)
        layer = Layer(
            attention_norm=inputs_first(f"layers.{number}.input_layernorm"),
            qkv=inputs_first(*(f"layers.{number}.self_attn.{name}_proj" for name in "qkv")),
            attention_out=inputs_first(f"layers.{number}.self_attn.o_proj"),
            moe_norm=inputs_first(f"layers.{number}.post_attention_layernorm"),
            moe=moe,
        )
        layers.append(with_format(layer, moe_config, quantization))
    embedding = jnp.array(read("embed_tokens"), dtype)
    return Granite(Config(moe_config, **settings), embedding, layers, inputs_first("norm"))


def load_tokenizer(folder: Path, *, control_tokens: bool = True) -> Any:
    """Without `control_tokens`, it spells a marker such as <|end_of_role|> like any other text."""
    description = _read_json(folder / "tokenizer.json")
    if not control_tokens:
        description["added_tokens"] = []
    tokenizer = Tokenizer.from_str(json.dumps(description))
    # tokenizers 1.0 added this step, but transformers keeps many environments on 0.x.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _chat_template(folder: Path) -> str:
    if (own_file := folder / "chat_template.jinja").exists():  # As transformers 5 saves it.
        return own_file.read_text("utf-8")
    source = _read_json(folder / "tokenizer_config.json").get("chat_template")
    return source or fail(f"{folder} has no chat template")


def encode_chat(folder: Path, tokenizer: Any, prompt: str) -> list[int]:
    """Wraps the prompt in the model's own chat template, which alone may give control tokens."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(_chat_template(folder))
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
