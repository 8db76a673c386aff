"""Loads and saves the MoE layers of Hugging Face checkpoints. Needs the `hf` extra."""

import sys as _sys

from te_jax._src import pickles as _pickles
from te_jax.hf._activations import CappedSwiGLU, SoftcappedSwiGLU
from te_jax.hf._load import load_expert_ids, load_moe
from te_jax.hf._save import save_moe

__all__ = ["CappedSwiGLU", "SoftcappedSwiGLU", "load_expert_ids", "load_moe", "save_moe"]

_pickles.publish(_sys.modules[__name__], __all__)
