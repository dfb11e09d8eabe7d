"""Every notebook runs. Each asserts its own point, where that is not a time."""

import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = [x for x in sorted(ROOT.glob("notebooks/**/*.ipynb")) if "checkpoint" not in x.name]

#: What is run after the cell that is tagged "parameters", to make a notebook brief.
BRIEFLY = {
    "your_function": "budget_s = 1",
    "new_rule": "sizes, seeds = [500], [0]",
    "joint_tuning": "points = 1024",
    "kernels": "members, steps = 1024, 100",
    "paper": "programs, sizes_of_each = ['hmc'], 1",
    "strategies": "strategies, seeds, budget_s = ['random', 'model'], [0], 3",
    "hyperparameters": "outer_steps = 10",
    "state_space": "resamples = 2",
    "population": "length = {'num_warmup': 100, 'num_samples': 100}",
    "nuts": "records, weeks = 1000, 30; length = {'num_warmup': 150, 'num_samples': 200}",
}
#: For the exercise that names it, answers that fail or do the work unchanged, and must not pass.
UNCHANGED = {
    "def slope_if_negative": ["slope_if_negative = jax.grad(branches)"],
    "def closed_savings": [
        "closed_savings = savings",
        "closed_savings = lambda s, r, d, n: savings(s, r, d, round(n))",
        "closed_savings = lambda s, r, d, n: (1 + r) ** n * s + d * ((1 + r) ** n - 1) / r",
    ],
    "def affine_step": ["affine_step = lambda w, rate, xx, xy: step(w, rate, 1)"],
}
# A workbench works in the background, and shows an error in place of raising it.
WORKBENCHES = """
import gc
for bench in [x for x in gc.get_objects() if type(x) is wb.Workbench]:
    bench.wait()
    assert bench._page.trace and not bench._page.failure, bench._page.failure
"""


def solutions_to(path):
    own = path.with_name(f"{path.stem}_solutions.md")
    return (
        re.findall(r"```python\n(.*?)```", own.read_text("utf-8"), re.DOTALL)
        if own.exists()
        else []
    )


def cells_to_run(path, cells):
    """With the solution of each exercise, checked as the reader's answer is."""
    for cell in (x for x in cells if x.cell_type == "code"):
        yield cell.source
        if "parameters" in cell.metadata.get("tags", ()):
            yield BRIEFLY[path.stem]
        for solution in (x for x in solutions_to(path) if x.splitlines()[0] in cell.source):
            wrong = [x for name, own in UNCHANGED.items() if name in solution for x in own]
            yield from (f"{x}\n{cell.source.splitlines()[-1]}" for x in (*wrong, solution))
    yield WORKBENCHES


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path, tmp_path):
    stored = nbformat.read(path, as_version=4)
    prose = " ".join(cell.source for cell in stored.cells if cell.cell_type == "markdown")
    assert all((path.parent / link).exists() for link in re.findall(r"\]\(([^):]+)\)", prose))
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (folder := tmp_path / path.parent.relative_to(ROOT)).mkdir(parents=True)
    cells = list(map(nbformat.v4.new_code_cell, cells_to_run(path, stored.cells)))
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=folder)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    count = prose.count("**Exercise")
    assert printed.count("Right.") == count == printed.count("Not answered yet.")
    assert printed.count("Not yet") == sum(map(len, UNCHANGED.values())) * bool(count)
    assert not count or "(100, 0, 10, 3.5) raises ZeroDivisionError" in printed
    assert "CoarseningWarning" not in printed
