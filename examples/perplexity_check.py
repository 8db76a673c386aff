"""Checks how much FP8 experts raise Granite's perplexity on Python's documentation."""

from pydoc_data.topics import topics

import numpy as np

from examples import checkpoint, granite

TOKENS = 8192
WINDOW = 2048
MAX_RISE = 0.02


def perplexity(model: granite.Granite, windows: np.ndarray) -> float:
    """Over every token but the first of each window."""
    return float(np.exp(np.mean([granite.loss(model, window[None]) for window in windows])))


def main() -> None:
    folder = checkpoint.download()
    text = "\n".join(topics.values())
    tokens = checkpoint.load_tokenizer(folder).encode(text, add_special_tokens=False).ids
    windows = np.reshape(tokens[:TOKENS], (-1, WINDOW))
    exact = perplexity(checkpoint.load_model(folder, "float32"), windows)
    print(f"Perplexity {exact:.4f} in float32", flush=True)
    quantized = perplexity(checkpoint.load_model(folder, "float32", "fp8"), windows)
    rise = quantized / exact - 1
    print(f"Perplexity {quantized:.4f} with FP8 experts: {rise:+.2%}")
    assert rise <= MAX_RISE


if __name__ == "__main__":
    main()
