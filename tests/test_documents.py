"""The notebook and the examples in the docs run, and the docs name all that there is."""

import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

from workbench.calculus.rules import CATALOGUE
from workbench.passes import DECISIONS

ROOT = Path(__file__).parent.parent


@pytest.mark.notebook
def test_the_first_notebook_goes_from_source_to_speedup():
    notebook = nbformat.read(ROOT / "notebooks" / "first_gradient.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    derivation, table = (output.data["text/html"] for output in outputs if "data" in output)
    assert "w closed by C6" in derivation
    assert "# 4: d = jnp.mean(2 * x * (x * w - y))" in derivation
    assert "coarsened" in table
    assert "speedup" in table


@pytest.mark.parametrize(
    "page", ["README.md", "docs/interface.md", "docs/python.md", "docs/tuning.md"]
)
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "examples.py").write_text("\n".join(examples), "utf-8")
    runpy.run_path(str(path))


@pytest.mark.parametrize("names", [CATALOGUE, DECISIONS], ids=["rules", "decisions"])
def test_the_manual_names_them_all(names):
    page = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ("calculus.md", "tuning.md")
    )
    assert [name for name in names if f"`{name}`" not in page] == []
