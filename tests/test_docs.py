"""The Python examples of the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")


def examples(page):
    """Each example's code, and the output that is shown after it, if any is."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def assert_same_output(printed, shown):
    """The words exactly; the numbers as nearly as another machine's rounding allows."""
    assert NUMBER.sub("0", printed).split() == NUMBER.sub("0", shown).split(), printed
    found, expected = (
        [float(x.replace(",", "")) for x in NUMBER.findall(text)] for text in (printed, shown)
    )
    assert found == pytest.approx(expected, rel=0.05, abs=1e-9), printed


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for number, (code, shown) in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
        printed = capsys.readouterr().out
        if shown or "verdict" in printed:
            assert_same_output(printed, shown)
    assert "op" in namespace


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_each_figure_is_shown_once():
    text = " ".join(page.read_text("utf-8") for page in PAGES)
    figures = [path.name for path in (ROOT / "docs" / "figures").glob("*.png")]
    assert sorted(re.findall(r"figures/([^)]+\.png)\)", text)) == sorted(figures)


def test_no_example_is_marked_so_that_it_is_never_run():
    unrun = re.compile(r"^\s*```(?!python$)py", re.MULTILINE)
    assert [page.name for page in PAGES if unrun.search(page.read_text("utf-8"))] == []
