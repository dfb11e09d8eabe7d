"""How long a log of 100,000 trials takes to load: python benchmarks/log.py"""

import tempfile
import time
from pathlib import Path

import jax.numpy as jnp

import workbench as wb
from workbench.diagnostics.tables import records
from workbench.experiments.log import Writer
from workbench.experiments.runs import new_row

TRIALS = 100_000


def main() -> None:
    x = jnp.linspace(0, 1, 900).reshape(300, 3)
    tuned = wb.tune(lambda x: jnp.sin(x[:, None] - x).sum(), x, argnums=0, budget_s=10, log=None)
    trials = records(tuned.trials)
    rows = [
        (row := trials[k % len(trials)])
        | new_row()
        | {"run": f"{k // 100}", "samples": row["samples"]}
        for k in range(TRIALS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Writer(path := Path(folder, "log.sqlite")).append(rows)
        for _ in range(3):
            start = time.perf_counter()
            count = len(wb.load_log(path))
            took = time.perf_counter() - start
            print(f"{count:,} trials, {path.stat().st_size / 1e6:.0f} MB, in {took:.2f} s")


if __name__ == "__main__":
    main()
