"""Running the passes over a captured function."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count, tee
from typing import Any, NamedTuple

from workbench import devices
from workbench.coarsening import cost
from workbench.coarsening.loops.dead import without_dead_state
from workbench.frontend.jaxprs import capture
from workbench.ir.analysis import mark_activity
from workbench.ir.builder import rewritten
from workbench.ir.emit import Module, emit
from workbench.ir.names import name_values
from workbench.ir.nodes import Loop, Program, Region
from workbench.ir.prune import pruned
from workbench.ir.verify import verify
from workbench.passes import Context, Pass
from workbench.pipeline.config import Config
from workbench.pipeline.order import (
    COARSEN,
    DERIVATIVE_PASSES,
    SCHEDULING_PASSES,
    VALUE_PASSES,
    with_added,
)


class Stage(NamedTuple):
    """The program after a pass."""

    name: str
    program: Program


class _Observer(NamedTuple):
    found: list["Compilation"]
    every_site: bool


_observer: ContextVar[_Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observed(*, every_site: bool) -> Iterator[list["Compilation"]]:
    """Collects the compilations that start within it.

    With `every_site`, they also run the passes that by default change nothing, to find their sites.
    """
    token = _observer.set(observer := _Observer([], every_site))
    try:
        yield observer.found
    finally:
        _observer.reset(token)


@dataclass
class Compilation:
    """All that a run of the passes made. If it did not finish, `failure` says why."""

    name: str
    config: Config
    context: Context
    stages: list[Stage]
    every_site: bool = False
    module: Module | None = None
    #: The whole differentiated computation, if layout, fusion or tiling changed it.
    scheduled: Module | None = None
    failure: str | None = None
    _numbers: Iterator[int] = field(default_factory=count)

    @classmethod
    def start(cls, name: str, config: Config) -> "Compilation":
        started = cls(name, config, Context(config, devices.backend()), [])
        if observer := _observer.get():
            started.every_site = observer.every_site
            observer.found.append(started)
        return started

    def coarsens(self) -> bool:
        is_asked = self.every_site or self.config.decides(COARSEN.name)
        return not is_asked or self.context.decide(COARSEN, "program", True)

    def run(
        self,
        jaxpr: Any,
        names: Sequence[str],
        active: Sequence[bool],
        *,
        derivative: bool = True,
        alone: bool = False,
    ) -> Module:
        """The gradient is `alone` if it is likely to be all of an executable."""
        self.simplify(jaxpr, names, active, alone=alone)
        return self.finish(derivative=derivative)

    def simplify(
        self, jaxpr: Any, names: Sequence[str], active: Sequence[bool], *, alone: bool
    ) -> None:
        context = self.context
        context.stage = "capture"
        captured = capture(self.name, jaxpr, names, active).body
        name_values(captured, self._numbers)
        context.is_brief = alone and cost.is_brief(captured, cost.machine(context.backend))
        self._keep("capture", _cleaned(without_dead_state(captured, context), context))
        self.apply(with_added(VALUE_PASSES))

    def finish(self, *, derivative: bool = True) -> Module:
        self.apply(with_added(DERIVATIVE_PASSES if derivative else ()))
        self.module = self._emitted()
        return self.module

    def fork(self, config: Config) -> "Compilation":
        """A copy that goes on from here under another config, and leaves this one as it is."""
        self._numbers, numbers = tee(self._numbers)
        context = self.context.fork(config)
        return replace(
            self, config=config, context=context, stages=[*self.stages], _numbers=numbers
        )

    def apply(self, passes: Iterable[Pass]) -> None:
        """Run passes over the program of the last stage."""
        context, body = self.context, self.stages[-1].program.body
        #: The passes that found nothing to do in the program as it is now.
        idle: set[Pass] = set()
        for each in passes:
            context.stage = each.name
            if each.is_phi_calculus and not self.config.phi_calculus:
                continue
            if each in idle or (changed := each.run(body, context)) is None:
                idle.add(each)
                self.stages.append(Stage(each.name, self.stages[-1].program))
            else:
                body, idle = self._keep(each.name, _cleaned(changed, context)), set()

    @property
    def schedules(self) -> bool:
        names = (decision.name for each in SCHEDULING_PASSES for decision in each.decisions)
        return self.every_site or self.config.decides(*names)

    def schedule(self, jaxpr: Any) -> Module | None:
        """Lay out, fuse and tile a whole computation. None if the config leaves it as it is."""
        context, count = self.context, len(jaxpr.in_avals)
        context.stage, first, earlier = "capture", len(self.stages), set(context.decisions)
        captured = capture(self.name, jaxpr, [None] * count, [False] * count).body
        body = self._keep("whole computation", pruned(rewritten(captured)))
        for each in SCHEDULING_PASSES:
            context.stage = each.name
            body = self._keep(each.name, pruned(each.run(body, context) or body))
        if all(x.value == x.default for key, x in context.decisions.items() if key not in earlier):
            del self.stages[first:]
        else:
            self.scheduled = self._emitted()
        return self.scheduled

    def _keep(self, stage: str, body: Region) -> Region:
        name_values(body, self._numbers)
        self.stages.append(Stage(stage, Program(self.name, body)))
        if self.config.strict:
            verify(self.stages[-1].program)
        return body

    def _emitted(self) -> Module:
        self.context.stage = "emission"
        verify(self.stages[-1].program)
        return emit(self.stages[-1].program)


def _cleaned(body: Region, context: Context) -> Region:
    body = pruned(body)
    mark_activity(body)
    for op in body.walk():
        if isinstance(op, Loop) and op.site:
            record = context.loop(op)
            if not context.settings.phi_calculus:
                record.reasons["close"] = "phi-calculus is switched off"
    return body
