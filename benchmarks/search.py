"""The tuner's strategies on programs that its prior has not seen: python benchmarks/search.py

Each search is run from several seeds. It prints what each gains over the default config, and how
far its runs on one program differ. With `schedules`, it compares those instead of the strategies.
With `null`, it counts how often a program with nothing to gain is said to have gained. With
`carried`, it takes tuned configs to a training step at another size.
"""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from field_programs import ARGUMENTS
from networks import Network

import workbench as wb
from workbench.diagnostics.timing import interleaved, paired_ratio
from workbench.tuning.schedules import SCHEDULES

#: The prior is trained on seeds below 35, and on the field programs at even positions.
SEEDS = (701, 703, 704, 705, 706, 712)
LOOPS = list(ARGUMENTS)[1::2][::4]


def tuned(network: Network, **options: Any) -> wb.Tuned:
    return wb.tune(
        network, network.weights, network.x, argnums=0, log=None, progress=False, **options
    )


def programs() -> Iterator[tuple[str, Any, Any]]:
    for network in map(Network, SEEDS[::2]):
        yield network.theme, network, (network.weights, network.x)
    for f in LOOPS:
        with jax.enable_x64(True):
            yield f.__name__, f, jax.tree.map(jnp.asarray, ARGUMENTS[f](np.random.default_rng(0)))


def compare(searches: dict[str, tuple[int, dict[str, Any]]]) -> None:
    """Each has its number of seeds. They take turns, so that a drift in speed touches all alike."""
    found: dict[str, list[list[float]]] = {name: [] for name in searches}
    common: Any = {"argnums": 0, "log": None, "progress": False}
    for program, f, args in programs():
        runs: dict[str, list[wb.Tuned]] = {name: [] for name in searches}
        for seed in range(max(seeds for seeds, _ in searches.values())):
            for name, (seeds, options) in searches.items():
                if seed < seeds:
                    runs[name].append(wb.tune(f, *args, seed=seed, **common, **options))
        for name, own in runs.items():
            found[name].append(gains := [run.tuning_speedup for run in own])
            trials = statistics.median(len(run.trials) - 1 for run in own)
            listed = " ".join(f"{gain:5.2f}x" for gain in gains)
            print(f"{program:14} {name:18} {listed} {trials:5.0f} trials", flush=True)
    for name, rows in found.items():
        mean = statistics.geometric_mean(gain for row in rows for gain in row)
        print(
            f"{name:18} over the default: geometric mean {mean:.2f}x,",
            f"of the worst seeds {statistics.geometric_mean(map(min, rows)):.2f}x;",
            f"seeds differ by up to {max(max(row) / min(row) for row in rows):.2f}x",
        )


def carry() -> None:
    def step_of(network: Network, grad: Any) -> Any:
        def step(weights: Any, squares: Any, x: Any) -> Any:
            slopes = grad(network)(weights, x)
            squares = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g * g, squares, slopes)
            moved = jax.tree.map(lambda w, s, g: w - g / jnp.sqrt(s + 1), weights, squares, slopes)
            return moved, squares

        return step

    for network in map(Network, SEEDS):
        own = tuned(network, budget_s=30)
        steps = {"jax": jax.jit(step_of(network, jax.grad))}
        steps |= {
            x.__module__: wb.jit(step_of(network, x), config=own.config)
            for x in (wb.grad, jax.grad)
        }
        x = network.noise(len(network.x) * 3 // 2, *network.x.shape[1:])
        args = network.weights, jax.tree.map(jnp.square, network.weights), x
        base, *others = interleaved({k: partial(f, *args) for k, f in steps.items()}).values()
        ours, theirs = (paired_ratio(base, times).median for times in others)
        print(f"{network.theme:14} {own.speedup:.2f}x; wb.grad {ours:.2f}x, jax.grad {theirs:.2f}x")


def count_false_gains() -> None:
    x = jnp.linspace(0, 1, 64)
    runs = [wb.tune(lambda x: 2 * x + 1, x, budget_s=6, seed=k, progress=False) for k in range(20)]
    trials = sum(len(run.trials) - 1 for run in runs)
    print(f"{sum(run.speedup > 1 for run in runs)} of 20 runs claim a gain, in {trials} trials")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["null"]:
            count_false_gains()
        case ["carried"]:
            carry()
        case ["schedules"]:
            compare({name: (1, {"schedule": name, "budget_s": 30}) for name in SCHEDULES})
        case _:
            compare(
                {
                    "model, 30 s": (5, {"strategy": "model", "budget_s": 30}),
                    "evolutionary, 30 s": (2, {"strategy": "evolutionary", "budget_s": 30}),
                    "evolutionary, 60 s": (2, {"strategy": "evolutionary", "budget_s": 60}),
                }
            )
