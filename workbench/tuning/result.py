"""What `tune` returns."""

import math
from dataclasses import dataclass, field

import pandas as pd

from workbench.api.calls import Function
from workbench.config import Config
from workbench.diagnostics.roofline.columns import limit_in_words
from workbench.diagnostics.roofline.limit import Limit
from workbench.diagnostics.trace.views import counted


@dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The outcome of a search.

    Attributes:
        fn: The compiled function. It takes the arguments of `f`.
        config: What reproduces it, through `jit`, `value_and_grad` or `coarsen`.
        speedup: Over `baseline`, measured afresh after the search. It is 1 if the two cannot be
            told apart.
        interval: The 95% interval of that measurement.
        baseline: "jit(grad)" or "jit", or "default" where JAX cannot compile the function.
        tuning_speedup: The part of `speedup` that the search found, over the default config.
        rows: All that it added to the log: the trials, and then the fresh measurement.
        worth: A row for each decision that the search made: how much slower the rest is without it.
        share_of_peak: The time of `limit` divided by its own, or None if it has no limit.
        ended_at_peak: Whether the search ended early, since so little is left to gain.
        limit: The least time that this machine needs for the compiled function, and what sets
            that. It is None on a device whose rates are not measured.
    """

    fn: Function
    config: Config
    speedup: float
    interval: tuple[float, float]
    baseline: str
    tuning_speedup: float
    rows: pd.DataFrame
    worth: pd.DataFrame = field(default_factory=pd.DataFrame)
    share_of_peak: float | None = None
    ended_at_peak: bool = False
    limit: Limit | None = None

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial. Its speedups are over the default config, and unconfirmed."""
        return self.rows[(self.rows.kind == "trial") & (self.rows.origin != "strip")]

    @property
    def rank_correlation(self) -> float:
        """Spearman's, of the cost model's predictions with the trials that it had not yet seen."""
        ranks = self.trials[["predicted", "speedup"]].dropna().rank()
        varies = len(ranks) > 2 and (ranks.nunique() > 1).all()
        return float(ranks.predicted.corr(ranks.speedup)) if varies else math.nan

    def __repr__(self) -> str:
        low, high = self.interval
        lines = [
            f"Tuned: {self.speedup:.2f}x over {self.baseline} ({low:.2f} to {high:.2f}), "
            f"{self.tuning_speedup:.2f}x of it from {counted(len(self.trials) - 1, 'trial')}"
        ]
        for row in self.worth.itertuples():
            worth = "not measured" if math.isnan(row.worth) else f"{row.worth:.2f}x"
            sites = f", at {len(row.keys)} sites" * (len(row.keys) > 1)
            lines.append(
                f"  {worth}: {row.decision} = {row.choice}{sites}"
                + f" ({row.line})" * bool(row.line)
            )
        if self.limit is not None and self.share_of_peak is not None:
            lines.append(limit_in_words("The function", self.limit, self.share_of_peak))
        if self.ended_at_peak:
            lines.append("The search ended early, since its best trial was near the limit.")
        return "\n".join([*lines, repr(self.config)])
