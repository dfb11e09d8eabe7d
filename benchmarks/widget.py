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


def seconds(act: Callable[[], Any], lab: Lab, condition: str) -> float:
    start = time.perf_counter()
    act()
    lab.page.wait_for_function(condition, polling=20)
    return time.perf_counter() - start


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
        changes = []
        for x in (45, 55, 65):
            lab.run("bench.wait()")
            slider = lab.notebook.locator(".noUi-base")
            took = seconds(
                lambda slider=slider, x=x: slider.click(position={"x": x, "y": 1}, force=True),
                lab,
                "document.querySelector('.phi-stale')",
            )
            shown = "!document.querySelector('.phi-stale, p.phi-corner')"
            changes.append(took + seconds(lambda: None, lab, shown))
        print(f"{name:<16} {first:>24.2f} s {sorted(changes)[1]:>28.2f} s", flush=True)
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
