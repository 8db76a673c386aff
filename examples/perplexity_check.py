"""Checks how much each format of the experts raises Granite's perplexity on Python's manual."""

from pydoc_data.topics import topics

import numpy as np

from examples import checkpoint, granite

TOKENS = 8192
WINDOW = 2048
MAX_RISES = {"fp8": 0.02, "int4": 0.15, "mxfp4": 0.15}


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
    for format, max_rise in MAX_RISES.items():
        quantized = perplexity(checkpoint.load_model(folder, "float32", format), windows)
        rise = quantized / exact - 1
        print(f"Perplexity {quantized:.4f} with {format} experts: {rise:+.2%}", flush=True)
        assert rise <= max_rise


if __name__ == "__main__":
    main()
