"""Evolutionary search."""

from workbench.tuning.space import Candidate, Space, Trial, changed
from workbench.tuning.strategies.base import Strategy, fittest, score

_POPULATION = 6
#: How often the best is the parent, and how often it is crossed with another first.
_ELITE, _CROSSOVER = 0.8, 0.2
#: A change that gained this much on its own parent is tried on the best too.
_PROMISING = 0.06
_NEAR = 0.25


class Evolution(Strategy):
    """Mutates the fittest candidates, and crosses them."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._promising: list[Trial] = []

    def ask(self, group: str) -> Candidate | None:
        space = self.space
        best, *others = fittest(space, _POPULATION)
        mates = [self._promising.pop()] if self._promising else []
        if others and space.random.random() < _CROSSOVER:
            mates.append(space.random.choice(others))
        for mate in (each for each in mates if score(each) > _PROMISING):
            genes = [(k, x) for k, x in mate.settings.items() if space.default.settings.get(k) != x]
            child = changed(best, (gene for gene in genes if gene[0] not in best.settings))
            if space.is_new(child, best):
                return Candidate(child, best)
        # The others breed only while they are near the best.
        near = [each for each in others if score(best) - score(each) < _NEAR]
        is_elite = not near or space.random.random() < _ELITE
        return space.neighbour(best if is_elite else space.random.choice(near), group)

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        if trial is not self.space.best and score(trial) - score(candidate.parent) > _PROMISING:
            self._promising.append(trial)
