"""What earlier searches in a log say of single changes."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import pandas as pd

from workbench import devices
from workbench.compiler.rewrite import Choice
from workbench.experiments.columns import checked_rows, settings_of
from workbench.experiments.log import load_log
from workbench.formats.database import FilePath
from workbench.tuning.space import decision_of

#: A log, several, or rows of one.
Logs: TypeAlias = FilePath | Iterable[FilePath] | pd.DataFrame

_MOST_TRIALS = 5000
#: A trial is a change of one of this many of the quickest before it.
_PARENTS = 8


class Lesson(NamedTuple):
    """Setting `key` to `choice` multiplied the speed by exp(`gain`)."""

    key: str
    choice: Choice
    gain: float
    is_same_program: bool


def lessons_in(logs: Logs, fingerprint: str) -> list[Lesson]:
    """From the latest trials on this kind of device."""
    rows = checked_rows(logs) if isinstance(logs, pd.DataFrame) else load_log(logs)
    is_here = rows.device_kind == devices.current().device_kind
    rows = rows[(rows.kind == "trial") & is_here & (rows.speedup > 0)].tail(_MOST_TRIALS)
    return [
        Lesson(*change, run.fingerprint.iloc[0] == fingerprint)
        for _, run in rows.groupby("run", sort=False)
        for change in _changes(run)
    ]


def _changes(run: pd.DataFrame) -> Iterator[tuple[str, Choice, float]]:
    earlier: list[tuple[float, dict[str, Choice]]] = []
    for speedup, settings in zip(run.speedup, map(settings_of, run.config), strict=True):
        for before, parent in earlier:
            keys = {key for key, _ in settings.items() ^ parent.items()}
            if len(set(map(decision_of, keys))) == 1:
                # A key that is gone went back to its default, which the log does not have.
                gain = math.log(speedup / before)
                yield from ((key, settings[key], gain) for key in keys if key in settings)
                break
        earlier = sorted([*earlier, (speedup, settings)], key=lambda x: -x[0])[:_PARENTS]
