"""Fetches and reads a Granite checkpoint: its weights, its tokenizer and its chat template."""

import dataclasses
import json
import sys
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

import te_jax as te
from examples.granite import Config, Granite, Layer
from te_jax.hf import load_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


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
        sys.exit(f"Error: cannot download {MODEL}: {type(cause).__name__}: {str(cause).strip()}")
    return Path(folder)


def load_model(folder: Path, dtype: str, quantization: str | None = None) -> Granite:
    settings = json.loads((folder / "config.json").read_bytes())

    def read(name: str) -> np.ndarray:
        # Opened for each tensor, so that the file's pages do not stay resident.
        with safetensors.safe_open(folder / "model.safetensors", framework="numpy") as file:
            return file.get_tensor(f"model.{name}.weight")

    def joined(*names: str) -> jax.Array:
        return jnp.array(np.concatenate([read(name) for name in names]).T, dtype)

    layers = []
    for index in trange(settings["num_hidden_layers"], desc="Loading", unit="layer", leave=False):
        moe_config, moe = load_moe(folder, layer=index, dtype=dtype)
        if quantization:  # Once, here, and not at every token.
            wi, wo = te.quantize(moe.experts.wi, gated=True), te.quantize(moe.experts.wo)
            moe = dataclasses.replace(moe, experts=te.ExpertParams(wi, wo))
        layer = Layer(
            attention_norm=joined(f"layers.{index}.input_layernorm"),
            qkv=joined(*(f"layers.{index}.self_attn.{name}_proj" for name in "qkv")),
            attention_out=joined(f"layers.{index}.self_attn.o_proj"),
            moe_norm=joined(f"layers.{index}.post_attention_layernorm"),
            moe=moe,
        )
        layers.append(layer)
    settings["moe"] = dataclasses.replace(moe_config, quantization=quantization)
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    return Granite(config, jnp.array(read("embed_tokens"), dtype), layers, joined("norm"))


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
