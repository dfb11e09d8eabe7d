"""Strategies that take no notice of the times."""

from workbench.tuning.space import Candidate, Trial, changed
from workbench.tuning.strategies.base import Strategy

_ATTEMPTS = 50


class Exhaustive(Strategy):
    """Every candidate in the end: those with one change first, then those with two."""

    def ask(self, group: str) -> Candidate | None:
        # Different changes can be fixed up into one candidate, of which the first will do.
        parents: dict[object, Trial] = {}
        for trial in self.space.built:
            parents.setdefault(frozenset(trial.settings.items()), trial)
        for parent in sorted(parents.values(), key=lambda trial: len(trial.settings)):
            if found := self.space.neighbours(parent, group):
                return Candidate(max(found, key=lambda each: each[1])[0], parent)
        return None


class Random(Strategy):
    """One to four changes to the default, each as likely as any other."""

    def ask(self, group: str) -> Candidate | None:
        space, default = self.space, self.space.default
        own, anywhere = space.moves(default, group), space.moves(default)
        for _ in range(_ATTEMPTS if own else 0):
            moves = [
                *space.random.choices(anywhere, k=space.random.randrange(4)),
                space.random.choice(own),
            ]
            if space.is_new(settings := changed(default, (move[:2] for move in moves)), default):
                return Candidate(settings, default)
        return None
