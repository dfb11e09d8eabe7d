"""The loop of the search: pick a pass, ask for a candidate, fix it up, measure it, select."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.tuning.evaluate import Request
from workbench.tuning.pools import Pool
from workbench.tuning.schedules import Schedule
from workbench.tuning.space import Candidate, Settings, Space, Trial, decision_of
from workbench.tuning.store import Store
from workbench.tuning.strategies import Strategy
from workbench.tuning.worker import CannotStart

#: A candidate becomes the best only if it is surely quicker, and by this much.
_LEAST_GAIN = 1.025
#: The kernels are tuned one by one when this share of the budget is spent.
_KERNELS_AT = 0.7
#: A strategy may decline by chance, so each pass is asked this often before the search ends.
_ROUNDS_OF_ASKING = 8
_POLL_SECONDS = 0.2


class Limits(NamedTuple):
    #: For the whole search, on the clock of `time.monotonic`, and in trials.
    deadline: float
    trials: float
    #: For one trial, in seconds and in bytes.
    timeout: float
    memory: int
    device_memory: int | None = None


class Step(NamedTuple):
    """Where a candidate came from: a pass, or "manual", "store" or "kernels"."""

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

    def __post_init__(self) -> None:
        self._start, self._steps = time.monotonic(), 0
        self._known = {str(self.space.default.code): 1.0}
        self._tunes_kernels = "tiling" in self.groups
        space, default = self.space, self.space.default
        self._queued = deque(Step("manual", Candidate(each, default)) for each in self.manual)
        self.store.adopt(default)
        stored = ((key, x) for key, x in self.store.choices.items() if key in default.sites)
        warm = default.settings | {k: x for k, x in stored if space.is_free(k, default.sites[k])}
        if space.is_new(warm, default):
            self._queued.append(Step("store", Candidate(warm, default)))

    def run(self, pool: Pool) -> None:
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
        return self._steps < self.limits.trials and self._left() > (self.space.best.compile_s or 0)

    def _next(self) -> Step | None:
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
            settings if step.origin == "manual" else self._fixed_up(settings, parent),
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
        if trial.status == "ok":
            assert trial.code is not None and trial.speedup is not None and trial.gain is not None
            self._known[trial.code] = trial.speedup
            # Beside other workers, its rival may have been overtaken meanwhile.
            is_ahead = rival is space.best or trial.speedup > (space.best.speedup or 1)
            if is_ahead and trial.gain.low > 1 and trial.gain.median > _LEAST_GAIN:
                space.best = trial
            self.store.learn(trial)
        self.strategy.tell(step.candidate, trial)
        self.report(step, trial)
