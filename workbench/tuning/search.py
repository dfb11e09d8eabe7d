"""The loop of the search: pick a pass, ask for a candidate, fix it up, measure it, select."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from workbench.passes import order
from workbench.tuning.evaluate import Request
from workbench.tuning.peak import products_of
from workbench.tuning.pools import Pool
from workbench.tuning.schedules import Schedule
from workbench.tuning.space import Candidate, Settings, Space, Trial, decision_of
from workbench.tuning.store import Store
from workbench.tuning.strategies import Strategy
from workbench.tuning.strip import parts_of, strip
from workbench.tuning.worker import CannotStart

#: A candidate becomes the best only if it is surely quicker, and by this much; or by the second, if
#: it takes much more memory.
_LEAST_GAIN, _LEAST_GAIN_IF_LARGER = 1.025, 1.2
#: The kernels are tuned one by one when this share of the budget is spent.
_KERNELS_AT = 0.7
#: A strategy may decline by chance, so each pass is asked this often before the search ends.
_ROUNDS_OF_ASKING = 8
_POLL_SECONDS = 0.2
#: At each share of the peak, the search ends when so many trials in a row have gained nothing.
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
    """Where a candidate came from: a pass, or "manual", "store", "kernels" or "strip"."""

    origin: str
    candidate: Candidate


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
    #: The default's, if it has products to speak of.
    share_of_peak: float | None = None
    #: The default is slower than JAX, so JAX's own code is tried early.
    is_behind: bool = False

    def __post_init__(self) -> None:
        self._start, self._steps = time.monotonic(), 0
        self._fruitless = 0
        #: What each key of the best is worth, once it is stripped.
        self.worth: dict[str, float] = {}
        self.ended_at_peak = False
        self._known = {str(self.space.default.code): 1.0}
        self._tunes_kernels = "tiling" in self.groups
        space, default = self.space, self.space.default
        self._queued = deque(Step("manual", Candidate(each, default)) for each in self.manual)
        self.store.adopt(default)
        stored = ((key, x) for key, x in self.store.choices.items() if key in default.sites)
        warm = default.settings | {k: x for k, x in stored if space.is_free(k, default.sites[k])}
        if space.is_new(warm, default):
            self._queued.append(Step("store", Candidate(warm, default)))
        plain: Settings = {order.COARSEN.name: False}
        site = default.sites.get(order.COARSEN.name)
        may_leave = site and site.group in self.groups and space.is_free(order.COARSEN.name, site)
        if self.is_behind and may_leave and space.is_new(plain, default):
            self._queued.append(Step("coarsening", Candidate(plain, default)))

    def run(self, pool: Pool) -> None:
        self._explore(pool)
        self.worth = strip(self.space, partial(self._beside_best, pool))

    def _explore(self, pool: Pool) -> None:
        running: dict[Future[Trial], tuple[Step, Trial]] = {}
        while (left := self._left()) > 0 and not self.stop.is_set():
            while len(running) < pool.size and self._has_time() and (step := self._next()):
                running[pool.submit(self._request(step))] = step, self.space.best
            if not running:
                return
            for future in wait(running, min(left, _POLL_SECONDS), FIRST_COMPLETED).done:
                step, rival = running.pop(future)
                self._record(step, rival, self._outcome(future, step))

    def _left(self) -> float:
        """At the end the winner is compiled for the caller, and a new best also to confirm it."""
        compiles = 1 if self.space.best is self.space.default else 2
        return self.limits.deadline - time.monotonic() - compiles * (self.space.best.compile_s or 0)

    def _has_time(self) -> bool:
        best, spent = self.space.best, time.monotonic() - self._start
        trial_s = max((best.compile_s or 0) + _TIMING_SECONDS, spent / max(1, self._steps))
        # A lone decision is not stripped. With more, the trial that starts now takes its time too.
        count = len(parts_of(best, self.space.default))
        stripping = trial_s * (count + 1) if count > 1 else 0
        kept = min(stripping, _STRIPPING * (self.limits.deadline - self._start))
        return self._steps < self.limits.trials and self._left() > (best.compile_s or 0) + kept

    def _is_at_peak(self) -> bool:
        default, best = self.space.default, self.space.best
        if self.share_of_peak and not self._queued:
            share = (
                self.share_of_peak * (best.speedup or 1) * products_of(best) / products_of(default)
            )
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
        step = self._queued.popleft() if self._queued else self._by_kernel() or self._proposed()
        if step is not None:
            self._steps += 1
            space.note(*step.candidate[:2])
        return step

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
        """A pass that has nothing left to try gives its turn to the next."""
        first = self.schedule(self.groups, self._steps, self.space.progress)
        for group in (*self.groups[first:], *self.groups[:first]) * _ROUNDS_OF_ASKING:
            if candidate := self.strategy.ask(group):
                return Step(group, candidate)
        return None

    def _request(self, step: Step) -> Request:
        (settings, parent, _), best = step.candidate, self.space.best
        by_kernel = step.origin == "kernels"
        return Request(
            settings if step.origin in ("manual", "strip") else self._fixed_up(settings, parent),
            best.settings,
            best.speedup or 1.0,
            dict(self._known),
            self.limits.memory,
            self.limits.timeout * (4 if by_kernel else 1),
            by_kernel,
            self.limits.device_memory,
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
            if isinstance(error, CannotStart) and len(self.space.built) == 1:
                self._queued.appendleft(step)
                self._steps -= 1
                raise
            # Such as a worker of the cluster that was lost.
            return Trial(
                step.candidate.settings, "crash", message=f"{type(error).__name__}: {error}"
            )

    def _record(self, step: Step, rival: Trial, trial: Trial) -> None:
        space = self.space
        space.add(trial, step.candidate)
        self._fruitless += 1
        if trial.status == "ok":
            assert trial.code is not None and trial.speedup is not None and trial.gain is not None
            self._known[trial.code] = trial.speedup
            # Beside other workers, its rival may have been overtaken meanwhile.
            is_ahead = rival is space.best or trial.speedup > (space.best.speedup or 1)
            least = _LEAST_GAIN_IF_LARGER if trial.is_much_larger_than(rival) else _LEAST_GAIN
            if is_ahead and trial.gain.low > 1 and trial.gain.median > least:
                space.best, self._fruitless = trial, 0
            self.store.learn(trial)
        self.strategy.tell(step.candidate, trial)
        self.report(step, trial)
