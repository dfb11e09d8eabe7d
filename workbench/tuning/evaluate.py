"""Compiling a candidate, checking its result, and timing it against the best so far."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.cost import estimate
from workbench.experiments.agreement import excess_error, mended
from workbench.experiments.timing import interleaved, paired_ratio, seconds
from workbench.pipeline.compilation import Compilation
from workbench.trace.details import swell_of
from workbench.tuning.kernels import best_partitions, profile_of
from workbench.tuning.pins import cancelled
from workbench.tuning.problem import Built, Problem
from workbench.tuning.space import Settings, Trial
from workbench.xla.kernels import summary

_SAMPLE_SECONDS = 0.008
#: After each of these numbers of rounds, a candidate is dropped if it is not so quick as the best.
_HEATS = (3, 0.93), (4, 1.015)
#: One that is left is timed afresh.
_FINAL_ROUNDS = 12
#: One that gains this much has moved the time elsewhere, and is profiled.
_RESHAPING = 1.15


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
    #: The bytes that its temporaries may take, if the device has memory of its own.
    device_memory: int | None = None
    #: Time it in full, though it may be slower.
    is_thorough: bool = False


def _estimate(compilation: Compilation) -> float:
    return estimate.work(compilation.body.ops, compilation.context.target)


def _trial_of(built: Built) -> Trial:
    executable, compilation = built.executable, built.executable.compilation
    return Trial(
        built.settings,
        sites=built.sites,
        compile_s=executable.compile_s,
        temp_bytes=executable.temp_bytes,
        swell=swell_of(compilation.record.segments) if compilation else {},
        code=built.code,
        work=summary(built.hlo) | {"estimate": _estimate(compilation) if compilation else 0},
    )


class Evaluator:
    """It keeps the default's executable and the best one, which it times each candidate beside."""

    def __init__(self, problem: Problem, expected: list[np.ndarray]) -> None:
        self.problem = problem
        self.default = self.best = problem.build(problem.start)
        self.latest: Built | None = None
        # Where the default itself differs from JAX, as a stable form may, so may the others.
        self.expected = mended(expected, own := self.default.call())
        self.default_error, excess = excess_error(own, self.expected)
        self.allowed = max(1.0, 4 * excess) if math.isfinite(excess) else 1.0

    def default_trial(self) -> Trial:
        samples = [seconds(call := self.default.call)]
        if samples[0] < _SAMPLE_SECONDS:
            samples = interleaved({"": call}, rounds=5, sample_s=_SAMPLE_SECONDS)[""].tolist()
        return replace(
            _trial_of(self.default),
            speedup=1.0,
            samples=samples,
            seconds=float(np.median(samples)),
            error=self.default_error,
            profile=profile_of(self.default),
        )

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
        if message := cancelled(self.default.held, built.held):
            return Trial(built.settings, "pinned", message=message)
        trial = _trial_of(built)
        if built.code in request.known:
            return replace(trial, status="same code", speedup=request.known[built.code])
        if (trial.temp_bytes or 0) > (request.device_memory or request.memory):
            return replace(trial, status="memory", message=f"it needs {trial.temp_bytes:,} bytes")
        trial.error, excess = excess_error(built.call(), self.expected)
        if not excess <= self.allowed:
            return replace(
                trial, status="wrong", message=f"its relative error is {trial.error:.1e}"
            )
        self.latest = built
        return self._timed(trial, built, request)

    def _timed(self, trial: Trial, built: Built, request: Request) -> Trial:
        def race(rounds: int) -> np.ndarray:
            calls, budget_s = {"best": self.best.call, "own": built.call}, request.timeout / 8
            times = interleaved(calls, rounds=rounds, sample_s=_SAMPLE_SECONDS, budget_s=budget_s)
            return np.stack([times["best"], times["own"]])

        times = np.zeros((2, 0))
        for rounds, least in () if request.is_thorough else _HEATS:
            times = np.hstack([times, race(rounds)])
            if paired_ratio(*times).median < least:
                break
        else:
            times = race(_FINAL_ROUNDS)
        trial.gain, trial.samples = paired_ratio(*times), times[1].tolist()
        trial.speedup, low, high = (request.best_speedup * x for x in trial.gain)
        trial.interval = low, high
        if trial.gain.median > _RESHAPING and not request.is_thorough:
            trial.profile = profile_of(built)
        return trial
