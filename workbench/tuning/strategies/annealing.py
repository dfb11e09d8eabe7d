"""Simulated annealing."""

import math

from workbench.tuning.space import Candidate, Space, Trial
from workbench.tuning.strategies.base import Strategy, score

#: At first, a step that is 10% slower is taken one time in e.
_HOTTEST, _COLDEST = 0.1, 0.005


class Annealing(Strategy):
    """A walk that takes a step for the worse less and less often."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.current = space.default

    def ask(self, group: str) -> Candidate | None:
        return self.space.neighbour(self.current, group) or self.space.neighbour(
            self.space.best, group
        )

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        temperature = _HOTTEST * (_COLDEST / _HOTTEST) ** self.space.progress
        loss = max(0.0, score(self.current) - score(trial))
        is_taken = self.space.random.random() < math.exp(-loss / temperature)
        if trial.status == "ok" and (is_taken or trial is self.space.best):
            self.current = trial
