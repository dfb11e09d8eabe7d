"""A policy-gradient learner (REINFORCE)."""

import math
from collections import defaultdict

from workbench.compiler.rewrite import Choice
from workbench.tuning.space import Candidate, Site, Space, Trial, changed
from workbench.tuning.strategies.base import Strategy, score

_RATE, _MEMORY = 12.0, 0.7
#: At first, a draw from the policy has about this many changes.
_CHANGES = 1.5
_ATTEMPTS = 200


class PolicyGradient(Strategy):
    """Each site has a softmax over its choices, which moves toward what beat the recent mean."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._logits: dict[tuple[str, Choice], float] = defaultdict(float)
        self._mean = 0.0
        moves = space.moves(space.default)
        self._scale = _CHANGES / (sum(move.weight for move in moves) or 1)

    def _policy(self, key: str, site: Site) -> dict[Choice, float]:
        usual = self.space.default.settings.get(key, site.default)
        odds = {
            choice: (1 if choice == usual else self._scale * site.weight)
            * math.exp(self._logits[key, choice])
            for choice in dict.fromkeys((usual, *site.choices))
        }
        return {choice: own / sum(odds.values()) for choice, own in odds.items()}

    def _policies(self, parent: Trial) -> dict[str, dict[Choice, float]]:
        free = ((key, site) for key, site in parent.sites.items() if self.space.is_free(key, site))
        return {key: self._policy(key, site) for key, site in free}

    def ask(self, group: str) -> Candidate | None:
        space, best = self.space, self.space.best
        policies = self._policies(best)
        for _ in range(_ATTEMPTS):
            drawn = {
                k: space.random.choices(list(p), list(p.values()))[0] for k, p in policies.items()
            }
            settings = changed(best, drawn.items())
            moved = (k for k in drawn if settings.get(k) != best.settings.get(k))
            if any(best.sites[k].group == group for k in moved) and space.is_new(settings, best):
                return Candidate(settings, best)
        return space.neighbour(best, group)

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        advantage = max(-0.3, min(0.3, score(trial) - self._mean))
        self._mean += (1 - _MEMORY) * (score(trial) - self._mean)
        for key, policy in self._policies(candidate.parent).items():
            taken = candidate.settings.get(key, candidate.parent.sites[key].default)
            for choice, chance in policy.items():
                step = _RATE * advantage * ((choice == taken) - chance)
                self._logits[key, choice] = max(-12, min(12, self._logits[key, choice] + step))
