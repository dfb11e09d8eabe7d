"""The loop of the search: pick a pass, ask for a candidate, fix it up, measure it, select."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from workbench.compiler.passes import order
from workbench.compiler.passes.lowering.kernels import KERNEL
from workbench.tuning.pools import Pool
from workbench.tuning.racing import Request, Within
from workbench.tuning.schedules import Schedule
from workbench.tuning.space import Candidate, Settings, Space, Trial, decision_of
from workbench.tuning.store import Store
from workbench.tuning.strategies import Strategy
from workbench.tuning.strip import parts_of, strip
from workbench.tuning.subgraph_search import Subgraphs, SubgraphSearch, in_program
from workbench.tuning.worker import CannotStart

#: The origin of a trial of one kernel's schedule, and of a program with the best such schedules.
ALONE, SCHEDULED = "kernel alone", "schedules"

#: XLA's kernels are tuned one by one when this share of the budget is spent.
_KERNELS_AT = 0.7
_POLL_SECONDS = 0.2
#: At each share of the limit, the search ends when so many trials in a row have gained nothing.
_PATIENCE = {0.8: 3, 0.6: 25}
#: The most of the time that is kept back for stripping the winner.
_STRIPPING = 0.2
_TIMING_SECONDS = 0.5


class Limits(NamedTuple):
    #: For the whole search, on the clock of `time.monotonic`, and in trials.
    deadline: float
    trials: float
    #: For one trial, in seconds and in bytes.
    timeout: float
    memory: int
    device_memory: int | None = None


class Step(NamedTuple):
    """Where a candidate came from: a pass, or another origin that the log knows."""

    origin: str
    candidate: Candidate
    #: For a schedule that is tried alone, its search, and a program that has the kernel.
    alone: tuple[SubgraphSearch, Trial] | None = None


def _promised_kernels(space: Space) -> Settings:
    """Those that are no default though their estimates are better, as on a GPU."""
    return {
        key: True
        for key, site in space.default.sites.items()
        if decision_of(key) == KERNEL.name and space.is_free(key, site) and not site.default
        if site.estimates.get(True, math.inf) < site.estimates.get(False, 0) / 2
    }


@dataclass
class Search:
    space: Space
    strategy: Strategy
    schedule: Schedule
    groups: Sequence[str]
    store: Store
    limits: Limits
    report: Callable[[Step, Trial], None]
    manual: Sequence[Settings] = ()
    stop: threading.Event = field(default_factory=threading.Event)
    #: The default is slower than JAX, so JAX's own code is tried early.
    is_behind: bool = False

    def __post_init__(self) -> None:
        self._start, self._steps = time.monotonic(), 0
        self._fruitless, self._has_worked = 0, False
        #: What each key of the best is worth, once it is stripped.
        self.worth: dict[str, float] = {}
        self.ended_at_peak = False
        self._subgraphs = Subgraphs(self.strategy, self.groups)
        #: The trials of whole programs, and their seconds. The default's is the first.
        self._whole_steps, self._whole_s = 0, (self.space.default.compile_s or 0) + _TIMING_SECONDS
        self._tunes_kernels = "tiling" in self.groups
        space, default = self.space, self.space.default
        self._queued = deque(Step("manual", Candidate(each, default)) for each in self.manual)
        self.store.adopt(default)
        stored = ((key, x) for key, x in self.store.choices.items() if key in default.sites)
        warm = default.settings | {k: x for k, x in stored if space.may_set(k, default.sites[k])}
        if space.is_new(warm, default):
            self._queued.append(Step("store", Candidate(warm, default)))
        if (promised := _promised_kernels(space)) and space.is_new(promised, default):
            self._queued.append(Step(KERNEL.group, Candidate(promised, default)))
        plain: Settings = {order.COARSEN.name: False}
        site = default.sites.get(order.COARSEN.name)
        may_leave = site and site.group in self.groups and space.is_free(order.COARSEN.name, site)
        if self.is_behind and may_leave and space.is_new(plain, default):
            self._queued.append(Step("coarsening", Candidate(plain, default)))

    def run(self, pool: Pool) -> None:
        self._explore(pool)
        self.worth = strip(self.space, partial(self._beside_best, pool))

    def _explore(self, pool: Pool) -> None:
        running: dict[Future[Trial], tuple[Step, Trial, float]] = {}
        while (left := self._left()) > 0 and not self.stop.is_set():
            while len(running) < pool.size and self._has_time() and (step := self._next()):
                taken = step, self._space_of(step).best, time.monotonic()
                running[pool.submit(self._request(step))] = taken
            if not running:
                return
            for future in wait(running, min(left, _POLL_SECONDS), FIRST_COMPLETED).done:
                step, rival, began = running.pop(future)
                self._record(step, rival, self._outcome(future, step), time.monotonic() - began)

    def _space_of(self, step: Step) -> Space:
        strategy = step.alone[0].strategy if step.alone else None
        return strategy.space if strategy else self.space

    def _left(self) -> float:
        """At the end the winner is compiled for the caller, and a new best also to confirm it."""
        compiles = 1 if self.space.best is self.space.default else 2
        return self.limits.deadline - time.monotonic() - compiles * (self.space.best.compile_s or 0)

    def _has_time(self, later: int = 0) -> bool:
        """For a trial now, and for so many `later` ones of the whole program."""
        best, usual_s = self.space.best, self._whole_s / (1 + self._whole_steps)
        trial_s = max((best.compile_s or 0) + _TIMING_SECONDS, usual_s)
        # A lone decision is not stripped. With more, the trial that starts now takes its time too.
        count = len(parts_of(best, self.space.default))
        stripping = trial_s * (count + 1) if count > 1 else 0
        kept = min(stripping, _STRIPPING * (self.limits.deadline - self._start))
        needed = (best.compile_s or 0) + later * trial_s + kept
        return self._steps + later < self.limits.trials and self._left() > needed

    def _is_at_peak(self) -> bool:
        if (share := self.space.best.share_of_limit) and not self._queued:
            self.ended_at_peak = any(
                share >= x and self._fruitless >= n for x, n in _PATIENCE.items()
            )
        return self.ended_at_peak

    def _beside_best(self, pool: Pool, settings: Settings) -> Trial | None:
        best = self.space.best
        if self._left() < (best.compile_s or 0) or self.stop.is_set():
            return None
        step = Step("strip", Candidate(settings, best))
        known = {str(best.code): best.speedup or 1.0}
        future = pool.submit(self._request(step)._replace(known=known, is_thorough=True))
        while not wait([future], _POLL_SECONDS).done:
            if self._left() < 0 or self.stop.is_set():
                return None
        self.space.add(trial := self._outcome(future, step), step.candidate)
        self.report(step, trial)
        return trial

    def _next(self) -> Step | None:
        if self._is_at_peak():
            return None
        space, span = self.space, self.limits.deadline - self._start
        space.progress = max(
            (time.monotonic() - self._start) / span, self._steps / self.limits.trials
        )
        step = self._queued.popleft() if self._queued else self._chosen()
        self._steps += step is not None
        if step is not None and not step.alone:
            self._whole_steps += 1
            space.note(*step.candidate[:2])
        return step

    def _chosen(self) -> Step | None:
        """Kernels get up to half of the time, or all of it once nothing else is left to try."""
        return (
            self._alone(self._whole_s)
            or self._scheduled()
            or self._by_kernel()
            or self._proposed()
            or self._alone(math.inf)
        )

    def _alone(self, allowance: float) -> Step | None:
        """A schedule is of use only if there is time to confirm it on the whole program."""
        found = self._subgraphs.ask(allowance) if self._has_time(later=1) else None
        return found and Step(ALONE, found[2], found[:2])

    def _scheduled(self) -> Step | None:
        candidate = self._subgraphs.promising()
        return candidate and Step(SCHEDULED, candidate)

    def _by_kernel(self) -> Step | None:
        best = self.space.best
        if not self._tunes_kernels or self.space.progress < _KERNELS_AT:
            return None
        self._tunes_kernels = False
        kernels = [x for x in best.sites.items() if decision_of(x[0]) == "partitions"]
        has_time = self._left() > 10 * (best.compile_s or 0)
        if len(kernels) < 2 or not has_time or not all(self.space.is_free(*x) for x in kernels):
            return None
        return Step("kernels", Candidate(best.settings, best))

    def _proposed(self) -> Step | None:
        first = self.schedule(self.groups, self._whole_steps, self.space.progress)
        found = self.strategy.proposal(self.groups, first)
        return found and Step(*found)

    def _request(self, step: Step) -> Request:
        if step.alone:
            return self._request_alone(step.candidate.settings, *step.alone)
        (settings, parent, _), best = step.candidate, self.space.best
        by_kernel, is_exact = (
            step.origin == "kernels",
            step.origin in ("manual", "strip", SCHEDULED),
        )
        return Request(
            settings if is_exact else self._fixed_up(settings, parent),
            best.settings,
            best.speedup or 1.0,
            dict(self.space.known),
            self.limits.memory,
            self.limits.timeout * (4 if by_kernel else 1),
            by_kernel,
            self.limits.device_memory,
        )

    def _request_alone(self, settings: Settings, own: SubgraphSearch, host: Trial) -> Request:
        """The worker may first have to build the program, to get at the kernel's operands."""
        space = own.strategy.space if own.strategy else None
        best = space.best if space else Trial({})
        return Request(
            settings,
            best.settings,
            best.speedup or 1.0,
            dict(space.known) if space else {},
            self.limits.memory,
            2 * self.limits.timeout,
            subgraph=Within(own.fingerprint, host.settings, host.seconds or 0),
        )

    def _fixed_up(self, settings: Settings, parent: Trial) -> Settings:
        """A site that the parent lacks, and that the change may make, takes its best choice."""
        stored = self.store.choices.items()
        return {
            k: x for k, x in stored if k not in parent.sites and not self.space.is_pinned(k)
        } | settings

    def _outcome(self, future: Future[Trial], step: Step) -> Trial:
        try:
            return future.result()
        except Exception as error:
            if isinstance(error, CannotStart) and not self._has_worked:
                self._queued.appendleft(step)
                self._steps -= 1
                self._whole_steps -= not step.alone
                raise
            # Such as a worker of the cluster that was lost.
            return Trial(
                step.candidate.settings, "crash", message=f"{type(error).__name__}: {error}"
            )

    def _record(self, step: Step, rival: Trial, trial: Trial, took: float) -> None:
        # The first trial has waited for its worker to start.
        took *= self._has_worked
        self._has_worked |= trial.speedup is not None
        if step.alone:
            own, host = step.alone
            own.spent += took
            if self._subgraphs.tell(own, step.candidate, rival, trial):
                self._fruitless = 0
            candidate, trial = in_program(own, host, step.candidate, trial)
            return self.report(step._replace(candidate=candidate), trial)
        self._whole_s += took
        self.space.add(trial, step.candidate)
        self._fruitless = 0 if self.space.select(trial, rival) else self._fruitless + 1
        if trial.status == "ok":
            self.store.learn(trial)
        if step.origin == SCHEDULED:
            self._subgraphs.confirm(step.candidate, trial)
        self.strategy.tell(step.candidate, trial)
        return self.report(step, trial)
