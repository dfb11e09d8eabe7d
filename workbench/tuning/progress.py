"""The record of a search as it goes: rows for the result and the log, and a line for the user."""

import sys
import time
from collections.abc import Callable

import numpy as np

from workbench.diagnostics.tables import Row
from workbench.experiments.runs import Run, config_columns
from workbench.tuning.confirm import DEFAULT, Outcome
from workbench.tuning.problem import Problem
from workbench.tuning.space import Space, Trial

#: Whether to show a line of progress, or a function that gets each trial's row.
Progress = bool | Callable[[Row], None]


class Recorder:
    def __init__(
        self,
        run: Run,
        problem: Problem,
        space: Space,
        start: float,
        budget_s: float,
        progress: Progress,
    ) -> None:
        self._run, self._problem, self._space = run, problem, space
        self._start, self._budget_s, self._progress = start, budget_s, progress

    def add(self, origin: str, trial: Trial, predicted: float | None = None) -> None:
        number, (low, high) = len(self._run.rows), trial.interval or (None, None)
        is_stripping = origin == "strip"
        best = self._run.rows[-1]["best_speedup"] if is_stripping else self._space.best.speedup
        row = {
            "kind": "trial",
            "trial": number,
            "variant": f"trial {number}" if number else DEFAULT,
            "baseline": DEFAULT,
            "origin": origin,
            "elapsed_s": time.monotonic() - self._start,
            "status": trial.status,
            "message": trial.message,
            "speedup": trial.speedup,
            "speedup_low": low,
            "speedup_high": high,
            "best_speedup": best,
            "predicted": predicted,
            "samples": np.array(trial.samples),
            "time_s": float(np.median(trial.samples)) if trial.samples else None,
            "compile_s": trial.compile_s,
            "temp_bytes": trial.temp_bytes,
            "error": trial.error,
        }
        self._run.add(row | trial.swell | config_columns(self._problem.config(trial.settings)))
        if is_stripping:
            self._show(f"best {best:.2f}x; measuring what each decision is worth")
        elif callable(self._progress):
            self._progress(self._run.rows[-1])
        else:
            self._show(f"trial {number}, best {best:.2f}x over the default")

    def finish(self, outcome: Outcome) -> None:
        run, baseline = self._run, next(iter(outcome.times))
        count = sum(row["origin"] != "strip" for row in run.rows) - 1
        rows = (run.comparison(name, x, outcome.times) for name, x in outcome.variants.items())
        run.add(*(row | {"origin": "confirmation"} for row in rows))
        self._show(f"{count} trials, {outcome.speedup:.2f}x over {baseline}", is_last=True)

    def _show(self, text: str, *, is_last: bool = False) -> None:
        if self._progress is True:
            spent = f"{time.monotonic() - self._start:.0f} of {self._budget_s:g} s"
            line = f"tuning {self._problem.name}: {spent}, {text}"
            print(f"\r{line:<79}", end="\n" * is_last, file=sys.stderr, flush=True)
