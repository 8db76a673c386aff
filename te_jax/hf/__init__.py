"""Loads MoE layers from Hugging Face checkpoints. Needs the `hf` extra."""

from te_jax.hf._load import load_moe

__all__ = ["load_moe"]
