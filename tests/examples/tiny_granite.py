"""Tiny Granite checkpoints, with a token for each letter."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.hf.folders import copy, take_tensors

MARKERS = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"]
VOCABULARY = [*MARKERS, *"<|>_abcdefghijklmnoprstuvwxyz"]
TEMPLATE = (
    "{% for message in messages %}<|start_of_role|>{{ message.role }}<|end_of_role|>"
    "{{ message.content }}<|end_of_text|>{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
)


def from_transformers(tmp_path: Path) -> Path:
    """The one whose logits transformers computed."""
    return _with_tokenizer(copy("granite_whole", tmp_path))


def wide(tmp_path: Path) -> Path:
    """One with random weights that are four times as wide, as the 4-bit formats need."""
    folder = copy("granite_whole", tmp_path, hidden_size=64, intermediate_size=32)
    rng, tensors = np.random.default_rng(0), {}
    for name, values in sorted(take_tensors(folder).items()):
        kept = 1 if values.ndim == 3 or "embed" in name or "router" in name else 0
        shape = (*values.shape[:kept], *(4 * size for size in values.shape[kept:]))
        tensors[name] = np.float32(np.ones(shape) if "norm" in name else rng.normal(0, 0.1, shape))
    save_file(tensors, folder / "model.safetensors")
    return _with_tokenizer(folder)


def _with_tokenizer(folder: Path) -> Path:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": marker, "special": True, **flags}
            for index, marker in enumerate(MARKERS)
        ],
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(VOCABULARY)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder
