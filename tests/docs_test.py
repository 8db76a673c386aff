"""The manual's Python blocks run, and its links between pages lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run: .+ -->\n)?(?P<indent> *)```python\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)


def program(page):
    """The page's blocks as one program, each at its own line so that tracebacks point to it."""
    code = ""
    for block in _BLOCK.finditer(page):
        if not block["skip"]:
            code += "\n" * (page.count("\n", 0, block.start("code")) - code.count("\n"))
            code += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return code


def test_program_keeps_lines_and_leaves_out_marked_blocks():
    page = (
        "Text\n```python\na = 1\n```\n<!-- not run: why -->\n```python\nb = 2\n```\n"
        "```sh\nc\n```\n- Item\n  ```python\n  d = 4\n  ```\n"
    )
    lines = enumerate(program(page).splitlines(), start=1)
    assert [(number, line) for number, line in lines if line] == [(3, "a = 1"), (14, "d = 4")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    # A process for each page, since a page may set options that can be set only once.
    monkeypatch.chdir(tmp_path)
    result = run_python(
        f"exec(compile({program(page.read_text())!r}, {str(page)!r}, 'exec'))",
        env={
            "JAX_NUM_CPU_DEVICES": "8",
            "JAX_PLATFORMS": "cpu",
            "PYTHONWARNINGS": "error::DeprecationWarning",
        },
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), f"there is no {target}"
        headings = re.findall(r"(?m)^#+ (.+)$", (page.parent / target).read_text())
        anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{target} has no heading #{anchor}"
