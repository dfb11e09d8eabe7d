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


@pytest.mark.long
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

def hyperbolic(x):
    return jnp.log(jnp.cosh(x))

assert jnp.isnan(jax.grad(hyperbolic)(800.0))
np.testing.assert_allclose(wb.value_and_grad(hyperbolic)(800.0), (800 - np.log(2), 1))
np.testing.assert_allclose(wb.grad(hyperbolic)(-0.3), np.tanh(-0.3))
assert "log-cosh" in wb.explain(hyperbolic, 1.0).trace["rules"]

def recurrent(w):
    return jnp.sum(lax.fori_loop(0, 20, lambda _, h: jnp.tanh(h @ w), jnp.ones((16, 64))))

from workbench.compiler.backends.cpu.kernel import Kernel

w, schedules, build = np.random.default_rng(0).normal(size=(64, 64)) / 8, [], Kernel.of
Kernel.of = lambda region, own, *rest: schedules.append(own) or build(region, own, *rest)
config = wb.Config(strict=True, decisions={"kernel": True, "kernel_registers": 8})
np.testing.assert_allclose(wb.grad(recurrent, config=config)(w), jax.grad(recurrent)(w), atol=1e-9)
assert {schedule.registers for schedule in schedules} == {8}
"""


def test_an_operation_a_pattern_a_strategy_and_an_option_are_each_added_in_one_file(tmp_path):
    shutil.copytree(Path(wb.__file__).parent, tmp_path / "workbench")
    files = examples_in("docs/architecture.md", "py")
    assert len(files) == 4
    for text in files:
        with open(
            tmp_path / text.splitlines()[0].removeprefix("# "), "a", encoding="utf-8"
        ) as file:
            file.write(text)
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
RULES = re.findall(r'\b(?:rule|stable_form|equations)\(\s*"([^"]+)"', SOURCE)
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))


def test_the_manual_names_every_rule():
    page = (ROOT / "docs/rules.md").read_text("utf-8")
    assert len(RULES) > 30
    assert [name for name in RULES if f"`{name}`" not in page] == []


def test_the_generated_pages_are_up_to_date():
    for path, text in GENERATOR["pages"]().items():
        assert path.read_text("utf-8") == text, "run docs/generate.py"


@pytest.mark.parametrize(("name", "shown"), GENERATOR["EXAMPLES"].items())
@pytest.mark.sweep
def test_each_rule_fires_where_the_manual_says(name, shown):
    f, args = EXAMPLES[name].at("large")
    assert set(shown.split()) <= rules(wb.explain(f, *args).trace)


def test_a_bare_host_needs_all_but_the_packages_for_pages():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    pages = tuple(
        "anywidget beautifulsoup4 ipywidgets jinja2 jupyterlab latex2mathml plotly".split()
    )
    bare = (ROOT / "requirements-bare.txt").read_text("utf-8").splitlines()[1:]
    assert bare == [x for x in whole if not x.startswith(pages)]
