"""What a trial is asked to do, and how a candidate is checked and timed beside the best so far."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.diagnostics.agreement import excess_error
from workbench.diagnostics.timing import Call, interleaved, paired_ratio
from workbench.tuning.space import Settings, Trial

#: After each of these numbers of rounds, a candidate is dropped if it is not so quick as the best.
_HEATS = (3, 0.93), (4, 1.015)
#: One that is left is timed afresh.
_FINAL_ROUNDS = 12
#: If it then seems to gain this much, but not surely, it gets twice as many rounds more. A search
#: asks for nothing twice, so a gain that noise hides here is lost.
_WORTH_A_REMATCH = 1.05


class Within(NamedTuple):
    """A subgraph, and a program that has it."""

    fingerprint: str
    settings: Settings
    #: For one call of the program, as the search knows it.
    seconds: float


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
    #: For a kernel's schedule. The fields above are then about that subgraph alone. With nothing
    #: `known` of it yet, the trial is that of its default schedule.
    subgraph: Within | None = None


class Judge(NamedTuple):
    expected: list[np.ndarray]
    #: The error that a result may have, as `excess_error` measures it.
    allowed: float
    sample_s: float

    def __call__(self, trial: Trial, call: Call, best: Call, request: Request) -> Trial:
        """What becomes of a candidate that has been built."""
        if trial.code is not None and trial.code in request.known:
            return replace(trial, status="same code", speedup=request.known[trial.code])
        if (trial.temp_bytes or 0) > (request.device_memory or request.memory):
            return replace(trial, status="memory", message=f"it needs {trial.temp_bytes:,} bytes")
        trial.error, excess = excess_error(call(), self.expected)
        if not excess <= self.allowed:
            return replace(
                trial, status="wrong", message=f"its relative error is {trial.error:.1e}"
            )
        return self._timed(trial, {"best": best, "own": call}, request)

    def _timed(self, trial: Trial, calls: dict[str, Call], request: Request) -> Trial:
        def race(rounds: int) -> np.ndarray:
            budget_s = request.timeout / 8
            times = interleaved(calls, rounds=rounds, sample_s=self.sample_s, budget_s=budget_s)
            return np.stack([times["best"], times["own"]])

        times = np.zeros((2, 0))
        for rounds, least in () if request.is_thorough else _HEATS:
            times = np.hstack([times, race(rounds)])
            if paired_ratio(*times).median < least:
                break
        else:
            gain = paired_ratio(*(times := race(_FINAL_ROUNDS)))
            if gain.median > _WORTH_A_REMATCH and gain.low <= 1:
                times = np.hstack([times, race(2 * _FINAL_ROUNDS)])
        trial.gain, trial.samples = paired_ratio(*times), times[1].tolist()
        trial.speedup, low, high = (request.best_speedup * x for x in trial.gain)
        trial.interval = low, high
        return trial
