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
    "paper": "programs, sizes_of_each = ['hmc'], 1",
    "strategies": "strategies, seeds, budget_s = ['random', 'model'], [0], 3",
    "hyperparameters": "outer_steps = 10",
    "state_space": "resamples = 2",
    "population": "length = {'num_warmup': 100, 'num_samples': 100}",
    "nuts": "records, weeks = 1000, 30; length = {'num_warmup': 150, 'num_samples': 200}",
}
#: For the exercise that names it, answers that do the work unchanged, which must not be accepted.
UNCHANGED = {
    "def closed_savings": [
        "closed_savings = savings",
        "closed_savings = lambda s, r, d, n: savings(s, r, d, round(n))",
    ],
    "def affine_step": ["affine_step = lambda w, rate, xx, xy: step(w, rate, 1)"],
}
UNOPTIMISED = "import jax; jax.config.update('jax_disable_most_optimizations', True)"
# A workbench works in the background, and shows an error in place of raising it.
WORKBENCHES = """
import gc
for bench in [x for x in gc.get_objects() if type(x) is wb.Workbench]:
    bench.wait()
    assert bench._page.trace and not bench._page.failure, bench._page.failure
"""


def cells_to_run(name, cells):
    """With the solution of each exercise, checked as the reader's answer is."""
    yield UNOPTIMISED
    solution = None
    for cell in cells:
        if cell.cell_type == "markdown":
            solution = re.search(r"Solution.*```python(.*?)```", cell.source, re.DOTALL)
            continue
        yield cell.source
        if "parameters" in cell.metadata.get("tags", ()):
            yield BRIEFLY[name]
        if solution:
            wrong = [x for name, own in UNCHANGED.items() if name in solution[1] for x in own]
            yield from (f"{x}\n{cell.source.splitlines()[-1]}" for x in (*wrong, solution[1]))
    yield WORKBENCHES


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path, tmp_path):
    stored = nbformat.read(path, as_version=4)
    prose = " ".join(cell.source for cell in stored.cells if cell.cell_type == "markdown")
    assert all((path.parent / link).exists() for link in re.findall(r"\]\(([^):]+)\)", prose))
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (folder := tmp_path / path.parent.relative_to(ROOT)).mkdir(parents=True)
    cells = list(map(nbformat.v4.new_code_cell, cells_to_run(path.stem, stored.cells)))
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=folder)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    assert printed.count("Right.") == prose.count("Solution") == printed.count("Not answered yet.")
    assert printed.count("Not yet") == sum(len(x) for key, x in UNCHANGED.items() if key in prose)
    assert "CoarseningWarning" not in printed
