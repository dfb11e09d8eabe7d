"""The record of a search as it goes: rows for the result and the log, and a line for the user."""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from workbench.experiments.log import LogPath, append
from workbench.pipeline.calls import name_of
from workbench.tuning.problem import Problem
from workbench.tuning.space import Space, Trial

Row = dict[str, Any]
#: Whether to show a line of progress, or a function that gets each trial's row.
Progress = bool | Callable[[Row], None]


class Recorder:
    def __init__(
        self,
        problem: Problem,
        space: Space,
        start: float,
        budget_s: float,
        log: LogPath | None,
        progress: Progress,
    ) -> None:
        self.rows: list[Row] = []
        self._problem, self._space, self._start, self._budget_s = problem, space, start, budget_s
        self._log, self._progress = log, progress

    def add(self, origin: str, trial: Trial, predicted: float | None = None) -> None:
        def number(x: float | None) -> float:
            return math.nan if x is None else x

        row = {
            "trial": len(self.rows),
            "elapsed_s": time.monotonic() - self._start,
            "origin": origin,
            "status": trial.status,
            "speedup": number(trial.speedup),
            "best_speedup": number(self._space.best.speedup),
            "predicted": number(predicted),
            "time_s": float(np.median(trial.samples)) if trial.samples else math.nan,
            "compile_s": number(trial.compile_s),
            "temp_bytes": number(trial.temp_bytes),
            "error": number(trial.error),
            "settings": json.dumps(trial.settings, sort_keys=True),
            "config": self._problem.config(trial.settings).to_json(),
            "message": trial.message,
        }
        self.rows.append(row)
        if self._log is not None and not append(
            self._log, "trials", pd.DataFrame([row]), name_of(self._problem.f)
        ):
            self._log = None
        if callable(self._progress):
            self._progress(row)
        else:
            self.show(f"trial {row['trial']}, best {row['best_speedup']:.2f}x over the default")

    def show(self, text: str, *, is_last: bool = False) -> None:
        if self._progress is True:
            spent = f"{time.monotonic() - self._start:.0f} of {self._budget_s:g} s"
            line = f"tuning {name_of(self._problem.f)}: {spent}, {text}"
            print(f"\r{line:<79}", end="\n" * is_last, file=sys.stderr, flush=True)
