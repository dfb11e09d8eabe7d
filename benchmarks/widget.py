"""How soon the widget shows, in Chromium: PYTHONPATH=tests python benchmarks/widget.py"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from lab import Lab, chromium, server, show

import workbench as wb
from workbench.gallery import BENCHMARKS, FITTED

SETUP = """
import jax, workbench as wb
from workbench.gallery import EXAMPLES
jax.config.update("jax_enable_x64", True)
wb.Workbench
"""
#: Its steps follow no pattern, so it cannot be rolled up into a loop.
CHAIN = """
import jax.numpy as jnp, numpy as np

def chain(x):
    for k, pick in enumerate(np.random.default_rng(0).integers(0, 3, 2500)):
        x = (jnp.tanh, jnp.sin, jnp.cos)[pick](x) + k / 2500
    return x
"""
IN_SIGHT = "document.querySelector('.phi-workbench')?.innerText"


def seconds(act: Callable[[], Any], lab: Lab, condition: str) -> float:
    start = time.perf_counter()
    act()
    lab.page.wait_for_function(condition, polling=10)
    return time.perf_counter() - start


def change(lab: Lab, limit: str) -> float:
    """From choosing a segment limit until the new segments are drawn."""
    lab.run("bench.wait()")
    control = lab.notebook.locator("[data-key=segment_limit] select")
    drawn = f"{IN_SIGHT}.includes('limit of {limit}')"
    return seconds(lambda: control.select_option(label=limit), lab, drawn)


def gallery(lab: Lab) -> None:
    lab.open("gallery.ipynb", "(bench := wb.Workbench(f, *args))")
    lab.run(SETUP)
    print("program          the Overview   then its profile   a changed limit, median of 3")
    for name in (x for x in BENCHMARKS if x not in FITTED):
        lab.run(f"f, args = EXAMPLES[{name!r}].at()")
        lab.command("notebook:clear-all-cell-outputs")
        drawn = "document.querySelector('.phi-heat')"
        first = seconds(lambda: lab.command("notebook:run-all-cells"), lab, drawn)
        timed = seconds(lambda: None, lab, f"{IN_SIGHT}.includes('The gradient of')")
        show(lab.notebook, "Segments")
        lab.notebook.get_by_placeholder("Find a decision").fill("segment_limit")
        changes = sorted(change(lab, x) for x in ("6", "16", "40"))
        print(f"{name:<16} {first:>10.2f} s {timed:>16.2f} s {changes[1]:>28.2f} s", flush=True)
        lab.run("bench.wait(); bench.close()")
    lab.command("docmanager:save")


def large(lab: Lab) -> None:
    def chain(x: Any) -> Any:
        return reduce(lambda y, k: jnp.tanh(y) + k, range(2500), x)

    trace = wb.explain(chain, 1.0, config=wb.Config(decisions={"reroll": False})).full_trace
    (lab.folder / "large.phitrace").write_text(json.dumps(trace))
    drawn = "document.querySelector('.jp-MimeDocument .phi-heat')"
    took = seconds(lambda: lab.command("docmanager:open", path="large.phitrace"), lab, drawn)
    drawn = "document.querySelector('.jp-MimeDocument .phi-is-folded')"
    graph = seconds(lambda: show(lab.page.locator(".jp-MimeDocument"), "IR"), lab, drawn)
    lines = len(trace["stages"][0]["lines"])
    print(f"a trace of {lines:,} lines opens in {took:.2f} s, and its graph in {graph:.2f} s")


def large_and_live(lab: Lab) -> None:
    lab.open("large.ipynb", "wb.Workbench(chain, 1.0)")
    lab.run(SETUP + CHAIN)
    drawn = "document.querySelector('.jp-NotebookPanel:not(.lm-mod-hidden) .phi-heat')"
    took = seconds(lambda: lab.command("notebook:run-all-cells"), lab, drawn)
    print(f"the widget of a program of 5,000 operations shows in {took:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, chromium() as browser, server(Path(name)) as found:
        lab = Lab(browser, Path(name), *found)
        gallery(lab)
        large(lab)
        large_and_live(lab)
        lab.close()
