"""Search guided by a cost model: a prior that is shipped, corrected by the trials at hand."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from workbench.compiler.rewrite import Choice
from workbench.tuning import features
from workbench.tuning.experience import Lesson
from workbench.tuning.forest import prior
from workbench.tuning.space import (
    Candidate,
    Move,
    Settings,
    Space,
    Trial,
    changed,
    changes_of,
    decision_of,
)
from workbench.tuning.strategies.base import Strategy, fittest, score

#: How much worse a bad change is says little of its neighbours.
_WORST, _BEST = -1.0, 1.5
#: Beside the best, there are this many parents.
_PARENTS = 6
#: A cross is expected to gain this share of what its decisions did, and is tried from this gain on.
_HERITABLE, _LEAST_INHERITED = 0.5, 0.04
#: A parent's moves count 1/e when it is this far behind the best, and by so much further for each
#: trial in a row that has gained nothing.
_REACH, _FURTHER = 0.1, 0.03
#: A pass keeps its turn if its best move promises this share of what the best of all does.
_WORTH_A_TURN = 0.6

#: Beside the prior's 1, the weight of a trial of the same move; of another choice at its site; of
#: the same choice at another site; and of the same decision.
_LIKENESS = (2.0, 0.25, 0.35, 0.08)

#: The improvement on the best that a candidate promises, its pass, and the candidate.
Promise = tuple[float, str, Candidate]


def targets(gain: float) -> np.ndarray:
    """What is predicted of a move: the logarithm of its speedup, and how far that is above zero."""
    clipped = min(max(gain, _WORST), _BEST)
    return np.array([clipped, max(0.0, clipped - 0.03)])


def gain_of(candidate: Candidate, trial: Trial) -> float:
    return math.log(trial.speedup / (candidate.parent.speedup or 1)) if trial.speedup else _WORST


def move_of(candidate: Candidate) -> tuple[str, Choice] | None:
    """The change that it is, if it sets one decision. Undoing another tile does not count."""
    settings, parent, _ = candidate
    changes = [(k, x) for k, x in sorted(changes_of(settings, parent)) if k in parent.sites]
    if len({decision_of(key) for key, _ in changes}) != 1:
        return None
    key, choice = max(changes, key=lambda change: change[0] in settings)
    return None if choice is None else ((parent.sites[key].twins or [key])[0], choice)


def _kinds(key: str, choice: Choice) -> list[object]:
    name = decision_of(key)
    return [(key, choice), (key,), (name, "anywhere", choice), name]


class ModelBased(Strategy):
    """Evolution, in which the offspring that promises most over the best so far is tried next."""

    def __init__(self, space: Space, lessons: Sequence[Lesson] = ()) -> None:
        super().__init__(space)
        #: By `_kinds`, the number of trials, their targets, and what the prior said of those.
        self._trials: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(5))
        #: The same for a log, of whose trials the prior can say nothing.
        self._logged: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self._priors: dict[tuple[int, str, Choice], np.ndarray] = {}
        self._gained: dict[tuple[str, Choice], float] = {}
        self._ranked: list[Promise] | None = None
        self._fruitless, self._lessons = 0, lessons
        for key, choice, gain, is_same_program in lessons:
            for kind in _kinds(key, choice):
                self._logged[kind] += np.array([1, *targets(gain)]) * (
                    1 if is_same_program else 0.1
                )

    def spawned(self, space: Space) -> Strategy:
        return ModelBased(space, self._lessons) if self._lessons else super().spawned(space)

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._ranked = None
        self._fruitless = 0 if trial is self.space.best else self._fruitless + 1
        if move := move_of(candidate):
            (expected,) = self._prior(candidate.parent, [move])
            self._gained[move] = max(self._gained.get(move, 0), gain_of(candidate, trial))
            for kind in _kinds(*move):
                self._trials[kind] += [1, *targets(gain_of(candidate, trial)), *expected]

    def ask(self, group: str) -> Candidate | None:
        if self._ranked is None:
            self._ranked = sorted(self._offspring(), key=lambda each: -each[0])
        ranked = self._ranked = [x for x in self._ranked if self.space.is_new(*x[2][:2])]
        own = (x for x in ranked if x[1] == group and x[0] >= _WORTH_A_TURN * ranked[0][0])
        return next((candidate for _, _, candidate in own), None)

    def _offspring(self) -> Iterator[Promise]:
        """Crosses with the best, and mutations of the fittest parents that have any left."""
        yield from self._crosses()
        mutations = (
            [x for x in self._promises(parent) if self.space.is_new(*x[2][:2])]
            for parent in self._parents()
        )
        for own in islice(filter(None, mutations), 1 + _PARENTS):
            yield from own

    def _parents(self) -> list[Trial]:
        """The quickest of each kind; or, once the best is a local optimum, all after those."""
        found: dict[object, Trial] = {}
        everyone = fittest(self.space, len(self.space.measured))
        for trial in everyone:
            found.setdefault(self._kind_of(trial), trial)
        if self.space.neighbours(self.space.best, None):
            return [*found.values()]
        leaders = set(map(id, found.values()))
        return sorted(everyone, key=lambda trial: id(trial) not in leaders)

    def _kind_of(self, trial: Trial) -> object:
        """Candidates of one kind lay out and tile their axes alike, and have the same kernels.

        Schedules of one kind have the same sites.
        """
        axes = frozenset(each for each in trial.settings.items() if "@axis" in each[0])
        return axes, frozenset(trial.subgraphs if self.space.is_whole else trial.sites)

    def _crosses(self) -> Iterator[Promise]:
        """The best, with all that another has and it lacks, where that paid in the other.

        Decisions that pay only together are out of reach of any one mutation.
        """
        space, best = self.space, self.space.best
        for mate in fittest(space, 1 + _PARENTS)[1:]:
            own = (x for x in mate.settings.items() if x not in best.settings.items())
            genes = {key: choice for key, choice in own if space.is_free(key, mate.sites[key])}
            settings = changed(best, genes.items(), with_twins=False)
            lost = self._worth({k: x for k, x in best.settings.items() if k not in settings})
            gain = _HERITABLE * self._worth(genes) - lost
            if genes and gain > _LEAST_INHERITED and settings != mate.settings:
                cross = Candidate(settings, best, (best.speedup or 1) * math.exp(gain))
                yield gain, mate.sites[min(genes)].group, cross

    def _promises(self, parent: Trial) -> Iterator[Promise]:
        moves, behind = self.space.moves(parent), max(0.0, score(self.space.best) - score(parent))
        reach = _REACH + _FURTHER * self._fruitless
        for move, expected in zip(moves, self._prior(parent, [x[:2] for x in moves]), strict=True):
            gain, upside = self._corrected(move, expected)
            settings = changed(parent, [move[:2]])
            lost = self._worth({k: x for k, x in parent.settings.items() if k not in settings})
            # The declared weight keeps every move in reach, those of a user's own pass too.
            promise = (max(0.0, upside) + 1e-3 * move.weight) * math.exp(-(behind + lost) / reach)
            promise *= 1 if parent is self.space.best else 0.5
            predicted = (parent.speedup or 1) * math.exp(gain)
            candidate = Candidate(settings, parent, predicted)
            yield promise, parent.sites[move.key].group, candidate

    def _worth(self, settings: Settings) -> float:
        """What these gained when they were set. A move that undoes them starts so far behind."""
        return sum(self._gained.get(each, 0) for each in settings.items())

    def _prior(self, parent: Trial, moves: Sequence[tuple[str, Choice]]) -> list[np.ndarray]:
        if new := [move for move in moves if (id(parent), *move) not in self._priors]:
            shared = features.of_parent(parent)
            rows = prior().predict([shared | features.of_move(parent, *move) for move in new])
            self._priors |= {(id(parent), *move): x for move, x in zip(new, rows, strict=True)}
        return [self._priors[id(parent), *move] for move in moves]

    def _corrected(self, move: Move, expected: np.ndarray) -> tuple[float, float]:
        """The prior's errors on like moves are added to its gain, and scale its upside."""
        count, error, seen, foreseen = 1.0, 0.0, expected[1] + 0.01, expected[1] + 0.01
        for weight, kind in zip(_LIKENESS, _kinds(*move[:2]), strict=True):
            n, gain, upside, prior_gain, prior_upside = self._trials.get(kind, np.zeros(5))
            m, logged_gain, logged_upside = self._logged.get(kind, np.zeros(3))
            # However long a log is, it counts as a few trials.
            share = weight * min(1, 4 / m) if m else 0
            count += weight * n + share * m
            error += weight * (gain - prior_gain) + share * (logged_gain - m * expected[0])
            seen += weight * upside + share * logged_upside
            foreseen += weight * prior_upside + share * m * expected[1]
        return expected[0] + error / count, (expected[1] + 0.002) * seen / foreseen
