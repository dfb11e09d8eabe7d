"""The examples in the docs run, and the docs name all that there is."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import FIXTURES, rules

import workbench as wb
from workbench.experiments.columns import COLUMNS
from workbench.gallery import EXAMPLES

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def examples_in(page, fence="python"):
    return re.findall(rf"```{fence}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def scripts():
    """Each page's examples: today's, and those of each release where they differ."""
    found = {"\n".join(examples_in(page)): page for page in PAGES if examples_in(page)}
    for path in sorted(FIXTURES.glob("*/examples.json")):
        for page, script in json.loads(path.read_bytes()).items():
            found.setdefault(script, f"{page} of release {path.parent.name}")
    return [pytest.param(script, id=name) for script, name in found.items()]


@pytest.mark.parametrize("script", scripts())
def test_examples_run(script, tmp_path):
    (path := tmp_path / "examples.py").write_text(script, "utf-8")
    # As a user runs it: in a process of its own, with JAX's defaults.
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
    subprocess.run([sys.executable, path], env=environment, check=True)


WITH_THE_NEW_FILES = """
import jax, jax.numpy as jnp, numpy as np
from jax import lax
import workbench as wb

def implicit_diffusion(k):
    side, u = jnp.full(8, -k), jnp.arange(8.0)[:, None]
    bands = side.at[0].set(0), 1 - 2 * side, side.at[-1].set(0)
    u = lax.fori_loop(0, 50, lambda _, u: lax.linalg.tridiagonal_solve(*bands, u), u)
    return jnp.sum(u**2)

def newton(a):
    return lax.fori_loop(0, 4, lambda _, x: (x + a / x) / 2, a)

jax.config.update("jax_enable_x64", True)
config = wb.Config(strict=True, decisions={"close": True, "unroll_fully": True})
for f, step in ((implicit_diffusion, "u closed by C6"), (newton, "it is unrolled")):
    np.testing.assert_allclose(wb.grad(f, config=config)(0.1), jax.grad(f)(0.1), rtol=1e-9)
    assert step in wb.explain(f, 0.1, config=config).trace["loops"][0]["steps"]
"""


def test_an_operation_and_a_strategy_are_each_added_in_one_file(tmp_path):
    shutil.copytree(Path(wb.__file__).parent, tmp_path / "workbench")
    files = examples_in("docs/architecture.md", "py")
    assert len(files) == 2
    for text in files:
        (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text, "utf-8")
    (tmp_path / "use.py").write_text(WITH_THE_NEW_FILES, "utf-8")
    subprocess.run([sys.executable, "use.py"], check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\(([^):# ,]*)#?([\w-]*)\)", (ROOT / page).read_text("utf-8")
    ):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").replace("`", ""))
            assert anchor in [x.lower().replace(" ", "-").replace("'", "") for x in headings]


def test_the_manual_names_every_column_and_export():
    manual = "".join((ROOT / page).read_text("utf-8") for page in PAGES)
    assert [name for name in COLUMNS if f"`{name}`" not in manual] == []
    assert [x for x in wb.__all__ if x not in manual] == []


SOURCE = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("workbench/**/*.py")))
RULES = re.findall(r'\b(?:rule|stable_form)\(\s*"([^"]+)"', SOURCE)


def test_the_manual_names_every_rule():
    page = "".join(
        (ROOT / "docs" / name).read_text("utf-8")
        for name in ("calculus.md", "kernels.md", "tuning.md")
    )
    assert len(RULES) > 30
    assert [name for name in RULES if f"`{name}`" not in page] == []


def test_the_page_of_decisions_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run docs/generate.py"


def test_each_rule_fires_where_the_manual_says():
    page = (ROOT / "docs/calculus.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| `([FC]\d)` \|.*\| `(\w+)` \|$", page)
    assert [rule for rule, _ in rows] == [x for x in RULES if re.fullmatch(r"[FC]\d", x)]
    rows += re.findall(r"(?m)^\| `([a-z-]+)` \|.*\| `(\w+)` \|$", page)
    for name in {name for _, name in rows}:
        f, args = EXAMPLES[name].at("large")
        assert {rule for rule, own in rows if own == name} <= rules(wb.explain(f, *args).trace), (
            name
        )


def test_a_bare_host_needs_all_but_the_packages_for_pages():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    pages = ("anywidget", "ipywidgets", "jinja2", "jupyterlab", "latex2mathml", "plotly")
    bare = (ROOT / "requirements-bare.txt").read_text("utf-8").splitlines()[1:]
    assert bare == [x for x in whole if not x.startswith(pages)]
