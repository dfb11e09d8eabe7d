"""Compiling a candidate, checking its result, and timing it against the best so far."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench.experiments.timing import interleaved, paired_ratio, relative_error, seconds
from workbench.tuning.kernels import best_partitions
from workbench.tuning.problem import Built, Problem
from workbench.tuning.space import Settings, Trial

_SAMPLE_SECONDS = 0.008
_FIRST_ROUNDS, _MORE_ROUNDS = 3, 12
#: A candidate that is slower than this share of the best after the first rounds is dropped.
_CONTENDER = 0.96


class Request(NamedTuple):
    settings: Settings
    #: The best candidate so far, and its speedup over the default.
    best: Settings
    best_speedup: float
    #: The digests of the code that has been timed, and its speedups.
    known: Mapping[str, float]
    #: The bytes that a candidate may take, and the seconds.
    memory: int
    timeout: float
    #: First choose the partitions of each kernel, by its own time.
    by_kernel: bool = False


def as_numbers(results: Any) -> list[np.ndarray]:
    def numbers(x: Any) -> np.ndarray:
        is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return list(map(numbers, jax.tree.leaves(results)))


def excess_error(got: Any, want: list[np.ndarray]) -> tuple[float, float]:
    """The largest relative error, and the largest as a multiple of half its leaf's digits."""
    worst = excess = 0.0
    for a, b in zip(as_numbers(got), want, strict=True):
        if jnp.issubdtype(b.dtype, jnp.inexact):
            error, allowed = relative_error(a, b), math.sqrt(jnp.finfo(b.dtype).eps)
        else:
            error, allowed = 0.0 if np.array_equal(a, b) else math.inf, 1.0
        if not np.array_equal(a[odd := ~np.isfinite(b)], b[odd], equal_nan=True):
            error = math.inf
        worst, excess = max(worst, error), max(excess, error / allowed)
    return worst, excess


def _trial_of(built: Built) -> Trial:
    return Trial(
        built.settings,
        sites=built.sites,
        compile_s=built.compile_s,
        temp_bytes=built.temp_bytes,
        code=built.code,
    )


class Evaluator:
    """It keeps the default's executable and the best one, which it times each candidate beside."""

    def __init__(self, problem: Problem, expected: list[np.ndarray]) -> None:
        self.problem = problem
        self.default = self.best = problem.build(problem.start)
        self.latest: Built | None = None
        # Where the default itself differs from JAX, as a stable form may, so may the others.
        own = as_numbers(self.default.call())
        self.expected = [np.where(np.isfinite(b), b, a) for a, b in zip(own, expected, strict=True)]
        excess = excess_error(own, self.expected)[1]
        self.allowed = max(1.0, 4 * excess) if math.isfinite(excess) else 1.0

    def default_trial(self) -> Trial:
        return replace(_trial_of(self.default), speedup=1.0, samples=[seconds(self.default.call)])

    def __call__(self, request: Request) -> Trial:
        try:
            return self._tried(request)
        except Exception as error:
            is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            return Trial(request.settings, "memory" if is_memory else "error", message=message)

    def _tried(self, request: Request) -> Trial:
        kept = (
            x for x in (self.best, self.latest, self.default) if x and x.settings == request.best
        )
        self.best = next(kept, None) or self.problem.build(request.best)
        settings = request.settings
        built = self.problem.build(
            best_partitions(self.problem, settings) if request.by_kernel else settings
        )
        trial = _trial_of(built)
        if built.code in request.known:
            return replace(trial, status="same code", speedup=request.known[built.code])
        if (built.temp_bytes or 0) > request.memory:
            return replace(trial, status="memory", message=f"it needs {built.temp_bytes:,} bytes")
        trial.error, excess = excess_error(built.call(), self.expected)
        if not excess <= self.allowed:
            return replace(
                trial, status="wrong", message=f"its relative error is {trial.error:.1e}"
            )
        self.latest = built
        return self._timed(trial, built, request)

    def _timed(self, trial: Trial, built: Built, request: Request) -> Trial:
        calls = {"own": built.call, "best": self.best.call}
        times = interleaved(calls, rounds=_FIRST_ROUNDS, sample_s=_SAMPLE_SECONDS)
        trial.gain = paired_ratio(times["best"], times["own"])
        trial.speedup = request.best_speedup * trial.gain.median
        if trial.gain.median >= _CONTENDER:
            calls |= {} if self.best is self.default else {"default": self.default.call}
            times = interleaved(
                calls, rounds=_MORE_ROUNDS, sample_s=_SAMPLE_SECONDS, budget_s=request.timeout / 8
            )
            trial.gain = paired_ratio(times["best"], times["own"])
            trial.speedup = paired_ratio(times.get("default", times["best"]), times["own"]).median
        trial.samples = times["own"].tolist()
        return trial
