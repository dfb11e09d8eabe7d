"""Search guided by a cost model that is learned from the trials."""

import numpy as np

from workbench.tuning.space import Candidate, Settings, Space, Trial, decision_of
from workbench.tuning.strategies.base import Strategy, fittest, score

_FEWEST_TRIALS = 8
_PARENTS = 3
#: What the trees' disagreement, and a move's prior weight, add to a candidate's expected score.
_CURIOSITY, _PRIOR = 0.5, 0.04


def _features(settings: Settings) -> dict[str, float]:
    """A choice counts at its own site, and also as that choice anywhere."""
    found = {"any": 1.0}
    for key, choice in settings.items():
        found |= dict.fromkeys((f"{key}={choice}", key, f"{decision_of(key)}={choice}"), 1.0)
    return found


class ModelBased(Strategy):
    """Ranks the neighbours of the fittest with a forest of trees, and measures only the first."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._trials = [space.default]

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._trials.append(trial)

    def ask(self, group: str) -> Candidate | None:
        if len(self._trials) < _FEWEST_TRIALS:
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
        known = encoder.fit_transform([_features(trial.settings) for trial in self._trials])
        forest = ExtraTreesRegressor(
            24, bootstrap=True, random_state=self.space.random.getrandbits(31)
        )
        forest.fit(known, list(map(score, self._trials)))
        unseen = encoder.transform([_features(settings) for settings, _, _ in pool])
        votes = np.array([tree.predict(unseen) for tree in forest.estimators_])
        priors = np.log([weight + 1e-6 for _, weight, _ in pool])
        k = int(np.argmax(votes.mean(0) + _CURIOSITY * votes.std(0) + _PRIOR * priors))
        return Candidate(pool[k][0], pool[k][2], float(np.exp(votes[:, k].mean())))
