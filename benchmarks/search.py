"""The tuner's strategies on programs that its prior has not seen: python benchmarks/search.py

With `schedules`, it compares those. With `null`, it counts how often a program with nothing to gain
is said to have gained. With `carried`, it takes tuned configs to a training step at another size.
With `seeds [SECONDS [SEEDS [STRATEGY...]]]`, each strategy tunes networks and loops for the same
time, from several seeds. It prints what each finds, and how far its runs on one program differ.
"""

import statistics
import sys
from collections.abc import Iterator, Sequence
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


def compare(searches: dict[str, dict[str, Any]]) -> None:
    found: dict[str, list[float]] = {name: [] for name in searches}
    for network in map(Network, SEEDS):
        for name, options in searches.items():
            found[name].append((own := tuned(network, **options)).speedup)
            print(
                f"{network.theme:14} {name:18} {own.speedup:5.2f}x {len(own.trials) - 1:4} trials",
                f"rank correlation {own.rank_correlation:.2f}",
                flush=True,
            )
    for name, speedups in found.items():
        print(f"{name:18} geometric mean {statistics.geometric_mean(speedups):.2f}x")


def programs() -> Iterator[tuple[str, Any, Any]]:
    for network in map(Network, SEEDS[::2]):
        yield network.theme, network, (network.weights, network.x)
    for f in LOOPS:
        with jax.enable_x64(True):
            yield f.__name__, f, jax.tree.map(jnp.asarray, ARGUMENTS[f](np.random.default_rng(0)))


def compare_over_seeds(budget_s: float, seeds: int, strategies: Sequence[str]) -> None:
    """The strategies take turns, so that a drift in the machine's speed touches them all alike."""
    found: dict[str, list[list[float]]] = {name: [] for name in strategies}
    options: Any = {"argnums": 0, "budget_s": budget_s, "log": None, "progress": False}
    for program, f, args in programs():
        runs: dict[str, list[wb.Tuned]] = {name: [] for name in strategies}
        for seed in range(seeds):
            for name in strategies:
                runs[name].append(wb.tune(f, *args, strategy=name, seed=seed, **options))
        for name, own in runs.items():
            found[name].append(gains := [run.tuning_speedup for run in own])
            trials = statistics.median(len(run.trials) - 1 for run in own)
            listed = " ".join(f"{gain:5.2f}x" for gain in gains)
            print(f"{program:14} {name:13} {listed} {trials:5.0f} trials", flush=True)
    for name, rows in found.items():
        mean = statistics.geometric_mean(gain for row in rows for gain in row)
        print(
            f"{name:13} over the default: geometric mean {mean:.2f}x,",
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
        case ["seeds", *given]:
            budget_s, seeds = (*given, *("30", "3")[len(given) :])[:2]
            compare_over_seeds(float(budget_s), int(seeds), given[2:] or ("model", "evolutionary"))
        case ["schedules"]:
            compare({name: {"schedule": name, "budget_s": 30} for name in SCHEDULES})
        case _:
            compare(
                {
                    "model, 30 s": {"strategy": "model", "budget_s": 30},
                    "evolutionary, 60 s": {"strategy": "evolutionary", "budget_s": 60},
                }
            )
