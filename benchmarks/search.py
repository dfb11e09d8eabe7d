"""The tuner's strategies and schedules at an equal budget: python benchmarks/search.py [null]

With `null`, it counts how often a program with nothing to gain is said to have gained.
"""

import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import workbench as wb
from workbench.tuning.strategies import STRATEGIES

BUDGET_S, SEEDS = 20, range(3)


def mixture(means: Any, points: Any) -> Any:
    """The likelihood of a Gaussian mixture. Its gain needs layout and tiling together."""
    return -jnp.mean(jax.nn.logsumexp(-jnp.sum((points[:, None] - means) ** 2, -1), axis=1))


def compare_searches() -> None:
    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.normal(size=(rows, 16)), "float32") for rows in (64, 8000)]
    searches = [(name, "joint") for name in STRATEGIES]
    for strategy, schedule in [
        *searches,
        ("evolutionary", "sequential"),
        ("evolutionary", "mixed"),
    ]:
        options: Any = {"strategy": strategy, "schedule": schedule, "progress": False}
        runs = [
            wb.tune(mixture, *args, argnums=0, budget_s=BUDGET_S, seed=k, **options) for k in SEEDS
        ]
        print(
            f"{strategy:13} {schedule:11}",
            f"{statistics.geometric_mean(run.speedup for run in runs):5.2f}x",
            "speedups", *(f"{run.speedup:.2f}" for run in runs),
            "trials", *(len(run.trials) - 1 for run in runs),
            "rank correlations", *(f"{run.rank_correlation:.2f}" for run in runs),
            flush=True,
        )  # fmt: skip


def count_false_gains() -> None:
    x = jnp.linspace(0, 1, 64)
    runs = [wb.tune(lambda x: 2 * x + 1, x, budget_s=6, seed=k, progress=False) for k in range(20)]
    trials = sum(len(run.trials) - 1 for run in runs)
    print(f"{sum(run.speedup > 1 for run in runs)} of 20 runs claim a gain, in {trials} trials")


if __name__ == "__main__":
    count_false_gains() if sys.argv[1:] == ["null"] else compare_searches()
