"""The examples and every Python block of the documentation run."""

import re
import runpy
from pathlib import Path

import pytest

import keyfold as kf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_blocks(page, tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's line
        exec(compile(padding + block[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([^):#\s]+)[#)]", re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text())))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in kf.__all__ if not re.search(rf"`(kf\.)?{name}\b", page)] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_examples(example, capsys):
    runpy.run_path(str(example), run_name="__main__")  # each one asserts its own result
    assert capsys.readouterr().out
