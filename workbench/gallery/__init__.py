"""Example programs, each with seeded arguments at a few sizes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from workbench import compat
from workbench.gallery import common, fitted, lessons, paper, plain

__all__ = ["EXAMPLES", "Example"]

compat.show_in_source_lines(os.path.dirname(__file__))

#: A function's arrays, and its static keywords.
Arguments = tuple[tuple[Any, ...], dict[str, int]]


@dataclass(frozen=True)
class Example:
    """A program. Its last size is "large", where the fixed cost of a call does not hide a gain."""

    function: Callable[..., Any]
    sizes: Mapping[str, Callable[[Generator], Arguments]]
    #: For a program in plain Python, which `jax.jit` refuses: the same in JAX's own terms.
    twin: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    def at(self, size: str = "large", seed: int = 0) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function and its arguments. They are float64 if JAX's x64 mode is on."""
        if size not in self.sizes:
            raise ValueError(f"{self.name} has no size {size!r}; it has: {', '.join(self.sizes)}")
        arrays, static = self.sizes[size](np.random.default_rng(seed))
        return partial(self.function, **static), jax.tree.map(jnp.asarray, arrays)

    def baseline(self, size: str = "large") -> Callable[..., Any]:
        """The function as `jax.jit` takes it."""
        return replace(self, function=self.twin or self.function).at(size)[0]


def _bgd(records: int, rng: Generator) -> Arguments:
    x = rng.normal(size=records)
    return (5e-3, x, 3 * x + rng.normal(size=records)), {"steps": 1000}


def _brachistochrone(points: int, rng: Generator) -> Arguments:
    return (np.sort(rng.uniform(0.01, 1, points + 1)),), {}


def _cartpole(steps: int, starts: int, rng: Generator) -> Arguments:
    weights = [rng.normal(size=shape) / 6 for shape in ((4, 32), (32, 32), (32,))]
    return (weights, rng.uniform(-0.05, 0.05, (starts, 4))), {"steps": steps}


def _hmc(records: int, features: int, rng: Generator) -> Arguments:
    labels = rng.integers(0, 2, records) * 1.0
    return (rng.normal(size=features), rng.normal(size=(records, features)), labels), {}


def _springs(vertices: int, rng: Generator) -> Arguments:
    return (rng.normal(size=(vertices, 2)),), {}


def _walker(steps: int, mass: float, rng: Generator) -> Arguments:
    return (rng.normal(size=(steps, 4)) / 8, mass * rng.uniform(0.5, 1.5, 6)), {}


def _ridge(records: int, rng: Generator) -> Arguments:
    features = rng.normal(size=(records, 16))
    targets = features @ rng.normal(size=16) + rng.normal(size=records)
    return (np.array([0.005, 0.1]), features, targets), {"steps": 500}


def _oscillator(steps: int, rng: Generator) -> Arguments:
    return (np.array([4.0, 0.1]),), {"steps": steps}


def _heat(steps: int, rng: Generator) -> Arguments:
    return (0.01, rng.normal(size=64)), {"steps": steps}


def _option(paths: int, rng: Generator) -> Arguments:
    return (np.array([100.0, 0.03, 0.2]), rng.normal(size=(252, paths))), {}


def _garch(days: int, rng: Generator) -> Arguments:
    return (np.array([0.05, 0.1, 0.8]), rng.normal(size=days) / 2), {}


def _kalman(steps: int, rng: Generator) -> Arguments:
    return (np.array([-1.0, -2.0, 0.1]), np.cumsum(rng.normal(size=steps))), {}


def _epidemic(steps: int, rng: Generator) -> Arguments:
    return (np.array([0.4, 0.1]), rng.uniform(0, 0.3, steps)), {}


def _branches(rng: Generator) -> Arguments:
    return (rng.normal(),), {}


def _repeated_sum(iterations: int, rng: Generator) -> Arguments:
    return (rng.normal(), rng.normal(), rng.integers(iterations // 2, iterations)), {
        "most": iterations
    }


def _learner(trials: int, rng: Generator) -> Arguments:
    return (np.array([0.3, 0.1]), rng.random(trials) < 0.6, rng.normal(size=trials)), {}


def _tariff(hours: int, rng: Generator) -> Arguments:
    prices, is_peak = np.array([0.4, 0.15, 0.28, 0.5]), np.arange(hours) % 24 // 4 == 4
    return (prices, rng.normal(0.5, size=hours), is_peak, np.True_), {}


def _gompertz(steps: int, rng: Generator) -> Arguments:
    return (np.array([1.01, 0.002]),), {"steps": steps}


def _portfolio(days: int, rng: Generator) -> Arguments:
    return (rng.dirichlet(np.ones(5)), rng.normal(size=(days, 5)) / 100), {}


def _regimes(days: int, rng: Generator) -> Arguments:
    return ((rng.normal(size=(8, 8)), rng.normal(1, size=8)), rng.poisson(4, days) * 1.0), {}


def _factors(months: int, rng: Generator) -> Arguments:
    params = rng.normal(size=(3, 3)) / 3, rng.normal(size=(2, 3)), rng.normal(size=2)
    return (params, rng.normal(size=(months, 2))), {}


def _alignment(letters: int, rng: Generator) -> Arguments:
    return (rng.normal(size=(letters, letters + 10)), np.array(1.0)), {}


def _patterns(side: int, steps: int, rng: Generator) -> Arguments:
    start = [rng.uniform(0.5, 1, (side, side)), rng.uniform(0, 0.3, (side, side))]
    return (np.stack(start),), {"steps": steps}


def _dosing(patients: int, hours: int, rng: Generator) -> Arguments:
    doses = (rng.random((patients, hours)) < 0.05) * 1.0
    return (rng.normal(size=(patients, 3)) / 5, doses, rng.random((patients, hours))), {}


def _mastery(attempts: int, rng: Generator) -> Arguments:
    pupils, tasks, solved = (rng.integers(0, n, attempts) for n in (1000, 300, 2))
    return (np.array([0.3, 0.1]), pupils, tasks, solved * 1.0), {}


def _arm(steps: int, rng: Generator) -> Arguments:
    return (rng.normal(size=(steps, 2)),), {}


def _example(
    function: Callable[..., Any],
    make: Callable[..., Arguments],
    sizes: Mapping[str, Any],
    twin: Callable[..., Any] | None = None,
) -> Example:
    settings = {
        label: size if isinstance(size, tuple) else (size,) for label, size in sizes.items()
    }
    makers = {label: partial(make, *size) for label, size in settings.items()}
    return Example(function, makers, twin)


EXAMPLES = {
    example.name: example
    for example in (
        _example(paper.bgd, _bgd, {"200": 200, "1000": 1000, "2000": 2000, "large": 20_000}),
        _example(
            paper.brachistochrone,
            _brachistochrone,
            {"200": 200, "400": 400, "1000": 1000, "large": 100_000},
        ),
        _example(
            paper.cartpole, _cartpole, {"6": (6, 1), "8": (8, 1), "10": (10, 1), "large": (10, 256)}
        ),
        _example(
            paper.hmc,
            _hmc,
            {"100x1": (100, 1), "1000x2": (1000, 2), "800x3": (800, 3), "large": (100_000, 3)},
        ),
        _example(paper.springs, _springs, {"10": 10, "20": 20, "40": 40, "large": 120}),
        _example(
            paper.walker,
            _walker,
            {"light": (100, 1.5), "medium": (100, 2.0), "heavy": (100, 3.0), "large": (1000, 2.0)},
        ),
        _example(common.ridge, _ridge, {"small": 500, "large": 5000}),
        _example(common.oscillator, _oscillator, {"small": 10_000, "large": 200_000}),
        _example(common.heat, _heat, {"small": 2000, "large": 50_000}),
        _example(common.option, _option, {"small": 500, "large": 10_000}),
        _example(common.garch, _garch, {"small": 5000, "large": 200_000}),
        _example(common.kalman, _kalman, {"small": 1000, "large": 20_000}),
        _example(common.epidemic, _epidemic, {"small": 1000, "large": 20_000}),
        _example(fitted.regimes, _regimes, {"small": 200, "large": 10_000}),
        _example(fitted.factors, _factors, {"small": 100, "large": 2000}),
        _example(fitted.alignment, _alignment, {"small": 20, "large": 100}),
        _example(fitted.patterns, _patterns, {"small": (16, 50), "large": (64, 400)}),
        _example(fitted.dosing, _dosing, {"small": (16, 50), "large": (100, 1000)}),
        _example(fitted.mastery, _mastery, {"small": 1000, "large": 30_000}),
        _example(fitted.arm, _arm, {"small": 100, "large": 3000}),
        _example(plain.branches, _branches, {"large": ()}, plain.branches_in_jax),
        _example(
            plain.repeated_sum,
            _repeated_sum,
            {"small": 100, "large": 100_000},
            plain.repeated_sum_in_jax,
        ),
        _example(plain.bgd_python, _bgd, {"200": 200, "2000": 2000, "large": 20_000}, paper.bgd),
        _example(lessons.learner, _learner, {"small": 200, "large": 20_000}),
        _example(lessons.tariff, _tariff, {"small": 168, "large": 87_600}),
        _example(lessons.gompertz, _gompertz, {"small": 100, "large": 10_000}),
        _example(lessons.portfolio, _portfolio, {"small": 250, "large": 50_000}),
    )
}

#: What `workbench bench` times unless it is told otherwise.
BENCHMARKS = tuple(
    name
    for name, example in EXAMPLES.items()
    if example.function.__module__ in (paper.__name__, common.__name__, fitted.__name__)
)
#: Those of them whose mean is given apart.
FITTED = tuple(x for x in BENCHMARKS if EXAMPLES[x].function.__module__ == fitted.__name__)
