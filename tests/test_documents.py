"""The examples in the docs run, and the docs name all that there is."""

import re
import runpy
import threading
from pathlib import Path

import pytest

import workbench as wb
from workbench.experiments.columns import COLUMNS
from workbench.passes.order import BUILT_IN

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("page", [x for x in PAGES if "```python" in (ROOT / x).read_text("utf-8")])
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "examples.py").write_text("\n".join(examples), "utf-8")
    threads = set(threading.enumerate())
    runpy.run_path(str(path))
    # A workbench works in the background.
    while busy := [x for x in set(threading.enumerate()) - threads if x.name == "workbench"]:
        busy[0].join()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\(([^):# ,]*)#?([\w-]*)\)", (ROOT / page).read_text("utf-8")
    ):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").replace("`", ""))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_manual_names_every_column_and_export():
    manual = "".join((ROOT / page).read_text("utf-8") for page in PAGES)
    assert [name for name in COLUMNS if f"`{name}`" not in manual] == []
    assert [x for x in wb.__all__ if x not in manual] == []


SOURCE = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("workbench/**/*.py")))
RULES = re.findall(r'\b(?:rule|stable_form)\(\s*"([^"]+)"', SOURCE)


@pytest.mark.parametrize("names", [RULES, list(BUILT_IN.decisions)], ids=["rules", "decisions"])
def test_the_manual_names_them_all(names):
    page = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ("calculus.md", "tuning.md")
    )
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in page] == []
