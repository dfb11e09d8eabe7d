"""A search of its own for each kernel's schedule, and the programs that its results promise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from workbench.tuning.space import Candidate, Settings, Trial, frozen
from workbench.tuning.strategies import Strategy
from workbench.tuning.strategies.base import fittest, score

#: The kernels of this many of the quickest programs are searched.
_HOSTS = 8
#: A program's kernels get 1/e of the time when it is this far behind the best, and a kernel gets
#: half when so many of its trials in a row have gained nothing.
_REACH, _PATIENCE = 0.25, 15
#: Many programs are as quick as the best, so each of them gets only this share of its time.
_RUNNER_UP = 0.25
#: Schedules are tried on a program if they promise so much over the best. Any program but the best
#: itself has been timed only roughly, and must promise more.
_LEAST_PROMISE, _LEAST_PROMISE_ELSEWHERE = 1.015, 1.06


@dataclass(eq=False)
class SubgraphSearch:
    """Its speedups are those of the subgraph alone, over its default schedule."""

    fingerprint: str
    #: It starts when the default schedule has been timed.
    strategy: Strategy | None = None
    spent: float = 0.0
    steps: int = 0
    fruitless: int = 0
    #: It has nothing to propose until another trial comes back.
    is_idle: bool = False
    #: By schedule, as it was asked for and as it came back. One that failed or is out has None.
    speedups: dict[object, float | None] = field(default_factory=dict)
    #: The schedules that gained alone, and did not in a program.
    refuted: set[object] = field(default_factory=set)

    def ask(self, host: Trial, groups: Sequence[str]) -> Candidate | None:
        """The default schedule comes first, and then the one that the `host` program has."""
        if self.is_idle:
            return None
        if self.strategy is None:
            self.is_idle = True
            return Candidate({}, host)
        space, own = self.strategy.space, host.subgraphs[self.fingerprint]
        candidate: Candidate | None = Candidate(own, space.default)
        if frozen(own) in self.speedups:
            _, candidate = self.strategy.proposal(groups, self.steps % len(groups)) or ("", None)
        if candidate is None:
            self.is_idle = True
            return None
        self.steps += 1
        self.speedups.setdefault(frozen(candidate.settings), None)
        space.note(*candidate[:2])
        return candidate

    def seconds(self, schedule: Settings) -> float | None:
        """What it takes in one call of the program, if that is known."""
        speedup = self.speedups.get(frozen(schedule))
        if self.strategy is None or not speedup:
            return None
        return (self.strategy.space.default.seconds or 0) / speedup

    def share_of(self, host: Trial) -> float:
        """Its share of a program's time. Until that is known, it is taken to be all."""
        own = self.seconds(host.subgraphs[self.fingerprint])
        return min(1.0, own / host.seconds) if own and host.seconds else 1.0

    def saving(self, host: Trial, speedup: float | None) -> float:
        """The share of a program's time that a schedule with this speedup would save."""
        before = self.speedups.get(frozen(host.subgraphs[self.fingerprint]))
        return self.share_of(host) * (1 - before / speedup) if before and speedup else 0.0


@dataclass
class Subgraphs:
    """The searches, by fingerprint. So each goes on in any program that has its kernel unchanged.

    `strategy` is that of the search of whole programs. Each subgraph gets one of the same kind.
    """

    strategy: Strategy
    groups: Sequence[str]
    searches: dict[str, SubgraphSearch] = field(default_factory=dict)

    @property
    def spent(self) -> float:
        return sum(x.spent for x in self.searches.values())

    def _hosts(self) -> Iterator[Trial]:
        space = self.strategy.space
        for host in fittest(space, _HOSTS):
            if any(site.is_apart and space.may_set(key, site) for key, site in host.sites.items()):
                yield host

    def ask(self, allowance: float) -> tuple[SubgraphSearch, Trial, Candidate] | None:
        """A schedule to try, with its search and a program that has the kernel.

        All together get `allowance` seconds, and each a part of that by what it promises.
        """
        space, due = self.strategy.space, []
        for host in self._hosts() if self.spent < allowance else ():
            nearness = math.exp(min(0.0, score(host) - score(space.best)) / _REACH)
            nearness *= 1 if host is space.best else _RUNNER_UP
            for fingerprint in host.subgraphs:
                own = self.searches.setdefault(fingerprint, SubgraphSearch(fingerprint))
                promise = nearness * own.share_of(host) / (1 + own.fruitless / _PATIENCE)
                # Its first trial may have to compile the program again.
                cost = own.spent + (host is not space.best) * (host.compile_s or 0)
                due.append((cost / promise, own, host))
        for cost, own, host in sorted(due, key=lambda each: each[0]):
            if own.strategy:
                own.strategy.space.progress = space.progress
            if cost < allowance and (candidate := own.ask(host, self.groups)):
                return own, host, candidate
        return None

    def tell(self, own: SubgraphSearch, candidate: Candidate, rival: Trial, trial: Trial) -> bool:
        """Whether the trial is a new best. `rival` is what it was timed beside."""
        if own.strategy is None:
            if trial.status == "ok":
                own.strategy = self.strategy.spawned(self.strategy.space.spawned(trial))
                own.speedups[frozen({})], own.is_idle = 1.0, False
            return False
        space = own.strategy.space
        space.add(trial, candidate)
        for settings in (candidate.settings, trial.settings):
            own.speedups[frozen(settings)] = own.speedups.get(frozen(settings)) or trial.speedup
        is_best = space.select(trial, rival)
        own.is_idle, own.fruitless = False, 0 if is_best else own.fruitless + 1
        own.strategy.tell(candidate, trial)
        return is_best

    def _gaining(self, host: Trial) -> Iterator[tuple[str, Settings, float]]:
        """Each subgraph with a better schedule than the program's, and the time that it saves."""
        for fingerprint in host.subgraphs:
            if (own := self.searches.get(fingerprint)) and own.strategy:
                best, is_leading = own.strategy.space.best, host is self.strategy.space.best
                is_trusted = is_leading or frozen(best.settings) not in own.refuted
                is_other = best.settings != host.subgraphs[fingerprint]
                if is_trusted and is_other and (saving := own.saving(host, best.speedup)) > 0:
                    yield fingerprint, best.settings, saving

    def promising(self) -> Candidate | None:
        """The program that should be quickest with the best schedules, if it would be the best."""
        space, found = self.strategy.space, []
        for host in self._hosts():
            gaining = list(self._gaining(host))
            settings = _with(host, {fingerprint: x for fingerprint, x, _ in gaining})
            expected = _sped_up(host, sum(saving for _, _, saving in gaining))
            least = _LEAST_PROMISE if host is space.best else _LEAST_PROMISE_ELSEWHERE
            is_ahead = gaining and expected > least * (space.best.speedup or 1)
            if is_ahead and space.is_new(settings, host):
                found.append(Candidate(settings, host, expected))
        return max(found, key=lambda x: x.predicted or 0, default=None)

    def confirm(self, candidate: Candidate, trial: Trial) -> None:
        """Learn what became of a `promising` program."""
        host = candidate.parent
        if (trial.speedup or 0) <= (host.speedup or 1):
            for fingerprint, schedule in trial.subgraphs.items():
                if schedule != host.subgraphs.get(fingerprint, schedule):
                    self.searches[fingerprint].refuted.add(frozen(schedule))


def in_program(
    own: SubgraphSearch, host: Trial, candidate: Candidate, trial: Trial
) -> tuple[Candidate, Trial]:
    """A subgraph's candidate and trial, with the settings and the speedups of the whole program."""

    def whole(speedup: float | None) -> float | None:
        return _sped_up(host, own.saving(host, speedup)) if speedup else None

    settings = _with(host, {own.fingerprint: trial.settings})
    is_known = own.seconds(host.subgraphs[own.fingerprint]) is not None
    speedup = whole(trial.speedup) if is_known else None
    return (
        Candidate(settings, host, whole(candidate.predicted)),
        replace(trial, settings=settings, speedup=speedup, interval=None),
    )


def _with(host: Trial, schedules: dict[str, Settings]) -> Settings:
    old = {key for fingerprint in schedules for key in host.subgraphs[fingerprint]}
    kept = {key: choice for key, choice in host.settings.items() if key not in old}
    return kept | {key: choice for own in schedules.values() for key, choice in own.items()}


def _sped_up(host: Trial, saving: float) -> float:
    """By Amdahl's law. Shares that were timed apart may add up to more than the whole."""
    return (host.speedup or 1) / max(1 - saving, 0.02)
