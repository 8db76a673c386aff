"""Checks how much FP8 experts raise Granite's perplexity on Python's documentation."""

from pydoc_data.topics import topics

import jax
import numpy as np

from examples import generate

TOKENS = 8192
WINDOW = 2048
MAX_RISE = 0.02


def perplexity(model: generate.Granite, windows: np.ndarray) -> float:
    """Over every token but the first of each window."""
    log_likelihoods = []
    for window in windows:
        x, _ = generate.run_layers(model, window.tolist(), 0, generate.empty_caches(model, WINDOW))
        logits = generate.to_logits(x[:-1], model.norm, model.embedding, model.config)
        log_likelihoods.append(jax.nn.log_softmax(logits)[np.arange(WINDOW - 1), window[1:]])
    return float(np.exp(-np.mean(log_likelihoods)))


def main() -> None:
    folder = generate.download()
    text = "\n".join(topics.values())
    tokens = generate.load_tokenizer(folder).encode(text, add_special_tokens=False).ids
    windows = np.reshape(tokens[:TOKENS], (-1, WINDOW))
    exact = perplexity(generate.load_model(folder, "float32"), windows)
    print(f"Perplexity {exact:.4f} in float32", flush=True)
    quantized = perplexity(generate.load_model(folder, "float32", "fp8"), windows)
    rise = quantized / exact - 1
    print(f"Perplexity {quantized:.4f} with FP8 experts: {rise:+.2%}")
    assert rise <= MAX_RISE


if __name__ == "__main__":
    main()
