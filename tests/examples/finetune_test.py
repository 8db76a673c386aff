"""The finetune example, on a tiny Granite."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from examples import checkpoint, finetune, generate
from tests.examples import tiny_granite
from tests.hf import mock_hub

pytestmark = pytest.mark.usefixtures("on_cpu")

LENGTH = 15
TEXT = "the_brown_fox_jumps_" * 16  # 20 windows, of which a batch is held out.


@pytest.fixture
def folder(tmp_path):
    return tiny_granite.wide(tmp_path)


@pytest.fixture
def hub(tmp_path, folder):
    with mock_hub.serve(tmp_path / "cache") as hub:
        hub.push(folder)
        yield hub


@pytest.fixture
def run(hub, tmp_path, monkeypatch):
    """Runs the command line as `bazel run` does from `tmp_path`, with the model on the Hub."""
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))
    (tmp_path / "text.txt").write_text(TEXT)

    def run(*flags):
        usual = "--text=text.txt", "--out=new/tuned", "--dtype=float32", f"--length={LENGTH}"
        monkeypatch.setattr(sys, "argv", ["finetune", *usual, *flags])
        finetune.main()

    return run


@pytest.mark.parametrize("flags", [[], ["--quantization=int4"]], ids=["plain", "int4"])
def test_the_saved_checkpoint_has_learnt_what_was_reported(
    run, folder, tmp_path, capsys, monkeypatch, flags
):
    run("--steps=12", "--learning-rate=0.01", *flags)
    before, after = map(float, re.findall(r"([\d.]+) nats per token", capsys.readouterr().out))
    assert after < before - 0.5
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")

    tuned = tmp_path / "new/tuned"
    held_out = finetune.cut(finetune.tokenize(TEXT, tuned), LENGTH).held_out
    saved_loss = finetune.held_out_loss(checkpoint.load_model(tuned, "float32"), held_out, batch=2)
    assert saved_loss == pytest.approx(after, abs=1e-4)
    old, new = (load_file(path / "model.safetensors") for path in (folder, tuned))
    for name, values in old.items():
        assert np.array_equal(new[name], values) == (values.ndim < 3), name

    monkeypatch.setattr(sys, "argv", ["generate", "--model=new/tuned", "--max-tokens=1"])
    generate.main()
    assert "1 tokens" in capsys.readouterr().err


def test_a_run_that_diverges_saves_nothing(run, tmp_path):
    with pytest.raises(SystemExit, match="the loss became nan, so nothing is saved"):
        run("--steps=12", "--learning-rate=1e30")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("tokens", [32, 47, 16_000])
def test_no_token_is_both_learnt_and_held_out(tokens):
    training, held_out = finetune.cut(np.arange(tokens), LENGTH)
    assert len(training) >= len(held_out) >= 1
    both = np.concatenate([training, held_out])
    assert (np.diff(both) == 1).all()
    assert sorted(both.ravel()) == list(range(tokens // 16 * 16))


def test_the_text_stays_text_however_long(folder, monkeypatch):
    monkeypatch.setattr(finetune, "CHARACTERS_AT_ONCE", 20)
    text = "a<|end_of_text|>" * 3
    assert "".join(tiny_granite.VOCABULARY[t] for t in finetune.tokenize(text, folder)) == text


@pytest.mark.parametrize(
    ("saved_as", "named"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")]
)
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, saved_as, named):
    (tmp_path / "text").write_text(text := "café\nau lait\n", saved_as, newline="\r\n")
    assert finetune.read_text(tmp_path / "text", named) == text


@pytest.mark.parametrize(
    ("contents", "flag", "message"),
    [
        ("café".encode("cp1252"), "", "text.txt is not utf-8 text: .*position 3.* --encoding"),
        (TEXT.encode("utf-16-le"), "", "holds a NUL character.* --encoding"),
        (b"", "", "too short: it has 0 tokens"),
        (b"a" * 31, "", "too short: it has 31 tokens, and --length 15 needs 32"),
        (None, "--text=missing", "cannot read missing: No such file"),
        (None, "--encoding=morse", "--encoding morse is not a text encoding"),
        (None, "--out=granite_whole", "will not replace granite_whole"),
        (None, "--out=text.txt", "will not replace text.txt"),
        (None, "--out=text.txt/tuned", "cannot write text.txt/tuned"),
        (None, "--picture=text.txt", "will not replace text.txt"),
        (None, "--picture=new", "--picture and --out both need the name new"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("--") else "",
)
def test_bad_input_is_refused_before_the_weights_come(hub, run, tmp_path, contents, flag, message):
    contents = TEXT.encode() if contents is None else contents
    (tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(SystemExit, match=f"^finetune: .*{message}"):
        run(*flag.split())
    assert "model.safetensors" not in hub.downloads
    assert (tmp_path / "text.txt").read_bytes() == contents


@pytest.mark.parametrize("flag", ["--steps=0", "--rank=0", "--seed=-1", "--learning-rate=nan"])
def test_a_bad_number_is_refused(run, capsys, flag):
    with pytest.raises(SystemExit):
        run(flag)
    assert f"error: {flag.partition('=')[0]} must be" in capsys.readouterr().err


def test_a_full_disk_is_found_before_the_training(run, monkeypatch, capsys):
    full = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(finetune, "shutil", full)
    with pytest.raises(SystemExit, match=r"new/tuned needs .* GB, and its disk has"):
        run()
    assert "Before" not in capsys.readouterr().out
