"""The generate example's model, on a tiny Granite whose logits transformers computed."""

from pathlib import Path

import numpy as np
import pytest

from examples import generate

pytestmark = pytest.mark.usefixtures("on_cpu")

FOLDER = Path(__file__).parent / "checkpoints" / "granite_whole"


def test_logits_through_the_cache_match_transformers(tmp_path):
    expected = np.load(FOLDER / "expected.npz")
    prompt = expected["prompt"].tolist()
    steps = list(generate.generate(generate.load_model(FOLDER, "float32"), prompt, max_tokens=6))

    np.testing.assert_allclose([step.logits for step in steps], expected["logits"], atol=1e-5)
    assert [step.token for step in steps] == expected["logits"].argmax(axis=1).tolist()
    counts = sum(step.counts for step in steps)
    assert counts.sum(axis=1).tolist() == [2 * (len(prompt) + len(steps) - 1)] * 2
    generate.save_picture(counts, tmp_path / "load.png")
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
