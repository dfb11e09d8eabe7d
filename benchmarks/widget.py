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
from workbench.gallery import EXAMPLES

SETUP = """
import jax, workbench as wb
from workbench.gallery import EXAMPLES
jax.config.update("jax_enable_x64", True)
wb.Workbench
"""
LIMIT = "/limit of (\\d+)/.exec(document.querySelector('.phi-view').textContent)[1]"


def seconds(act: Callable[[], Any], lab: Lab, condition: str) -> float:
    start = time.perf_counter()
    act()
    lab.page.wait_for_function(condition, polling=10)
    return time.perf_counter() - start


def change(lab: Lab, x: int) -> float:
    """From a click on the limit's slider until the new segments are drawn."""
    lab.run("bench.wait()")
    before = lab.page.evaluate(LIMIT)
    lab.notebook.locator(".noUi-base").hover(position={"x": x, "y": 1})

    def click() -> None:
        lab.page.mouse.down()
        lab.page.mouse.up()

    return seconds(click, lab, f"{LIMIT} != {before} && !document.querySelector('p.phi-corner')")


def gallery(lab: Lab) -> None:
    lab.open("gallery.ipynb", "(bench := wb.Workbench(f, *args))")
    lab.run(SETUP)
    print("program          from the cell to the graph   a changed limit, median of 3")
    for name in EXAMPLES:
        lab.run(f"f, args = EXAMPLES[{name!r}].at()")
        lab.command("notebook:clear-all-cell-outputs")
        drawn = "document.querySelector('.phi-node')"
        first = seconds(lambda: lab.command("notebook:run-all-cells"), lab, drawn)
        show(lab.notebook, "Segments")
        changes = sorted(change(lab, x) for x in (45, 70, 95))
        print(f"{name:<16} {first:>24.2f} s {changes[1]:>28.2f} s", flush=True)
        lab.run("bench.wait(); bench.close()")
    lab.command("docmanager:save")


def large(lab: Lab) -> None:
    def chain(x: Any) -> Any:
        return reduce(lambda y, k: jnp.tanh(y) + k, range(2500), x)

    trace = wb.explain(chain, 1.0, config=wb.Config(decisions={"reroll": False})).full_trace
    (lab.folder / "large.phitrace").write_text(json.dumps(trace))
    drawn = "document.querySelector('.jp-MimeDocument .phi-is-folded')"
    took = seconds(lambda: lab.command("docmanager:open", path="large.phitrace"), lab, drawn)
    print(f"a trace of {len(trace['stages'][0]['lines']):,} lines opens in {took:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, chromium() as browser, server(Path(name)) as found:
        lab = Lab(browser, Path(name), *found)
        gallery(lab)
        large(lab)
        lab.close()
