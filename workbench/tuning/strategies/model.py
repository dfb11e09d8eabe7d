"""Search guided by a cost model that is learned from the trials."""

import numpy as np

from workbench.tuning.space import Candidate, Settings, Space, Trial, changes_of, decision_of
from workbench.tuning.strategies.base import Strategy, fittest, score

_FEWEST_TRIALS = 7
#: How bad a bad change is says little of its neighbours.
_WORST_LOSS = 0.3
_PARENTS = 3
#: What the trees' disagreement, and a move's prior weight, add to a candidate's expected score.
_CURIOSITY, _PRIOR = 0.5, 0.15


def _features(settings: Settings, parent: Trial) -> dict[str, float]:
    """A change counts at its own site and as that decision anywhere, beside what it is made to."""
    found = {"parent's score": score(parent)}
    found |= {f"has {decision_of(key)}": 1.0 for key in parent.settings}
    for key, choice in changes_of(settings, parent):
        name = decision_of(key)
        found |= dict.fromkeys((name, f"{name}={choice}", key, f"{key}={choice}"), 1.0)
    return found


class ModelBased(Strategy):
    """Ranks the neighbours of the fittest by the gain that a forest expects of each change."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._changes: list[dict[str, float]] = []
        self._gains: list[float] = []

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._changes.append(_features(trial.settings, candidate.parent))
        self._gains.append(max(-_WORST_LOSS, score(trial) - score(candidate.parent)))

    def ask(self, group: str) -> Candidate | None:
        if len(self._gains) < _FEWEST_TRIALS:
            return self.space.neighbour(self.space.best, group)
        # It takes a second to import, which no other strategy should pay.
        from sklearn.ensemble import ExtraTreesRegressor
        from sklearn.feature_extraction import DictVectorizer

        pool = [
            (settings, weight, parent)
            for parent in fittest(self.space, _PARENTS)
            for settings, weight in self.space.neighbours(parent, group)
        ]
        if not pool:
            return None
        encoder = DictVectorizer(sparse=False)
        forest = ExtraTreesRegressor(
            24, bootstrap=True, random_state=self.space.random.getrandbits(31)
        )
        forest.fit(encoder.fit_transform(self._changes), self._gains)
        unseen = encoder.transform([_features(settings, parent) for settings, _, parent in pool])
        votes = np.array([tree.predict(unseen) for tree in forest.estimators_])
        expected = votes.mean(0) + [score(parent) for _, _, parent in pool]
        priors = np.log([weight + 1e-6 for _, weight, _ in pool])
        k = int(np.argmax(expected + _CURIOSITY * votes.std(0) + _PRIOR * priors))
        return Candidate(pool[k][0], pool[k][2], float(np.exp(expected[k])))
