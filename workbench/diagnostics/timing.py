"""Paired timing: the variants take turns, so that a machine's drift touches them all alike."""

import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

Call = Callable[[], Any]

ROUNDS = 15
_SAMPLE_SECONDS = 0.02
#: Slow variants get fewer rounds, down to `_FEWEST_ROUNDS`, to stay near this many seconds.
_BUDGET_SECONDS = 10.0
_FEWEST_ROUNDS = 6


class Ratio(NamedTuple):
    """A median, and a 95% confidence interval for it."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Elsewhere:
    """A call that gives results known already, and is timed apart, as by another process."""

    results: Any
    seconds: Callable[[int], float]

    def __call__(self) -> Any:
        return self.results


def seconds(call: Call, repeats: int = 1) -> float:
    if isinstance(call, Elsewhere):
        return call.seconds(repeats)
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def interleaved(
    calls: Mapping[str, Call],
    *,
    rounds: int = ROUNDS,
    sample_s: float = _SAMPLE_SECONDS,
    budget_s: float = _BUDGET_SECONDS,
) -> dict[str, np.ndarray]:
    """For each variant, its seconds per call in each round.

    A variant is slowed by what the one before it evicted from the caches. So the order is random,
    lest one always pay for that, and the first of a sample's several calls is not timed.
    """
    once = {name: min(seconds(call), seconds(call)) for name, call in calls.items()}
    repeats = {name: max(1, int(sample_s / took)) for name, took in once.items()}
    round_s = sum(once[name] * repeats[name] for name in calls)
    rounds = min(rounds, max(_FEWEST_ROUNDS, int(budget_s / round_s)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    shuffled = random.Random().sample
    for _ in range(rounds):
        for name in shuffled(list(calls), len(calls)):
            if repeats[name] > 1:
                seconds(calls[name])
            samples[name].append(seconds(calls[name], max(1, repeats[name] - 1)))
    return {name: np.array(times) for name, times in samples.items()}


def paired_ratio(baseline: np.ndarray, variant: np.ndarray) -> Ratio:
    """The interval comes from order statistics, so it assumes nothing of the noise's shape."""
    ratios, n = np.sort(baseline / variant), len(baseline)
    tails = np.cumsum([math.comb(n, k) / 2**n for k in range(n)])
    outside = max(0, int(np.sum(tails <= 0.025)) - 1)
    return Ratio(float(np.median(ratios)), float(ratios[outside]), float(ratios[-1 - outside]))
