"""The interface of a search strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from workbench.tuning.space import Candidate, Space, Trial

#: A strategy may decline by chance, so each pass is asked this often before a search ends.
_ROUNDS_OF_ASKING = 8


class Strategy(ABC):
    """Proposes candidates, and is told what became of them. Several may be out at once."""

    def __init__(self, space: Space) -> None:
        self.space = space

    @abstractmethod
    def ask(self, group: str) -> Candidate | None:
        """A new candidate that changes a decision of this pass, or None if it has none."""

    def tell(self, candidate: Candidate, trial: Trial) -> None:  # noqa: B027 - many need only `space`
        """The trial is already in `space`. Manual trials are told too."""

    def spawned(self, space: Space) -> "Strategy":
        """Another of its kind, for the schedule of one kernel."""
        return type(self)(space)

    def proposal(self, groups: Sequence[str], first: int) -> tuple[str, Candidate] | None:
        """With its pass. One that has nothing left to try gives its turn to the next."""
        for group in (*groups[first:], *groups[:first]) * _ROUNDS_OF_ASKING:
            if candidate := self.ask(group):
                return group, candidate
        return None


def score(trial: Trial) -> float:
    """The logarithm of its speedup. A failure, or a disaster, counts as three times slower."""
    return math.log(max(trial.speedup or 0, 1 / 3))


def fittest(space: Space, count: int) -> list[Trial]:
    """The best comes first: it has won its races, where the others may only have had luck."""
    others = sorted((x for x in space.measured if x is not space.best), key=score, reverse=True)
    return [space.best, *others[: count - 1]]
