"""`history`: the plot of a log's times, with its regressions."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
from IPython.display import display

from workbench import plots
from workbench.diagnostics.tables import Table
from workbench.experiments.history import NOISE, checked_noise, regressions, table_of
from workbench.experiments.log import load_log
from workbench.formats.database import FilePath


@dataclass(frozen=True, repr=False, eq=False)
class History:
    """It shows as its plot and its table."""

    figure: go.Figure
    #: A row for each, with `before_s`, `after_s`, `slowdown`, what `changed`, and the log's `id`.
    regressions: pd.DataFrame
    _table: Table

    def __repr__(self) -> str:
        return repr(self._table)

    def _ipython_display_(self) -> None:
        display(self.figure, self._table)


def history(
    log: pd.DataFrame | FilePath | Iterable[FilePath] | None = None, *, noise: float = NOISE
) -> History:
    """Plot the time of each program in a log, and list the regressions.

    A regression follows an edit, or another release or config. The time must have grown by more
    than the share `noise`, beyond its 95% interval and the spread of repeated runs.
    """
    rows, noise = log if isinstance(log, pd.DataFrame) else load_log(log), checked_noise(noise)
    found = regressions(rows, noise)
    return History(plots.history(rows, noise), found, table_of(found, noise))
