"""An example's picture replaces nothing but another picture."""

import os

import numpy as np
import pytest

from examples import command_line, generate, train_moe

pytestmark = pytest.mark.parametrize(
    "example", [generate, train_moe], ids=["generate", "train_moe"]
)


def check(example, path):
    (command_line if example is generate else example).check_picture(path)


def save(example, path):
    counts = np.ones((3, 2, 4))
    history = train_moe.History(np.ones(3), counts)
    example.save_picture(counts[0] if example is generate else history, path)


def test_an_empty_file_or_a_picture_is_replaced(example, tmp_path):
    path = tmp_path / "picture"
    path.touch()
    check(example, path)
    path.write_bytes(b"\x89PNG\r\n\x1a\nold")
    save(example, path)
    assert path.read_bytes()[12:16] == b"IHDR"


def test_another_file_is_kept_under_any_name(example, tmp_path):
    notes = tmp_path / "notes.png"
    notes.write_text("Notes")
    (tmp_path / "symbolic.png").symlink_to(notes)
    (tmp_path / "hard.png").hardlink_to(notes)
    for name in "symbolic.png", "hard.png":
        with pytest.raises(SystemExit, match=f"will not replace .*{name}, which is not a PNG"):
            check(example, tmp_path / name)
    with pytest.raises(SystemExit, match="will not replace"):
        save(example, notes)
    assert notes.read_text() == "Notes"


@pytest.mark.parametrize("name", [".", "none/a.png", "file/a.png", "dangling", "loop", "pipe"])
def test_a_place_that_cannot_take_it_is_refused(example, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("none/a.png")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit, match="cannot write"):
        check(example, tmp_path / name)
