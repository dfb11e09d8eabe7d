"""Running the passes over a captured function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.compiler.cost import estimate, memory, target
from workbench.compiler.frontend.jaxprs import capture, capture_values
from workbench.compiler.frontend.limits import obstacle_in
from workbench.compiler.ir.builder import rewritten
from workbench.compiler.ir.emit import Module, emit, is_generated, origin_of
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Program, Region
from workbench.compiler.ir.sites import Namer
from workbench.compiler.ir.verify import verify
from workbench.compiler.passes import order
from workbench.compiler.passes.canonicalize.calls import opened_sums
from workbench.compiler.passes.loops.dead_state import without_dead_state
from workbench.compiler.rewrite import Context, Phase, drive
from workbench.compiler.rewrite.context import Settings
from workbench.compiler.rewrite.driver import settled
from workbench.compiler.rewrite.pipeline import Pipeline
from workbench.compiler.rewrite.records import HELPERS, Listener, Record, Stage

#: The stage at which the differentiated computation is captured.
WHOLE = "whole computation"
#: And that at which it is captured with its calls opened, to be run.
SWEEPS = "sweeps"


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


@contextmanager
def unobserved() -> Iterator[None]:
    token = _observer.set(None)
    try:
        yield
    finally:
        _observer.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


def _has_long_nest(body: Region, on: target.Target) -> bool:
    """An inner loop's estimate is for one run of it, and a call is handed over only once."""
    loops = (op for op in body.ops if isinstance(op, Loop))
    nests = [op for op in loops if any(isinstance(x, Loop) for x in op.body.walk())]
    return estimate.work(nests, on) > 10 * on.hand_over


def _sweeps(op: Op) -> bool:
    if isinstance(op, Opaque):
        return op.holds_loop
    if isinstance(op, Loop):
        return not op.is_fallback
    return any(map(_has_sweeps, op.regions))


def _has_sweeps(region: Region) -> bool:
    return any(map(_sweeps, region.ops))


@dataclass
class Compilation:
    """All that a run of the passes made. If it did not finish, `failure` says why."""

    name: str
    config: Settings
    context: Context
    pipeline: Pipeline
    every_site: bool = False
    #: The program as it is now.
    body: Region = field(default_factory=lambda: Region([], [], []))
    #: This compilation as it was before its derivative was taken, if it is recorded.
    simplified: "Compilation | None" = None
    module: Module | None = None
    #: The whole differentiated computation, if layout, fusion or tiling changed it.
    scheduled: Module | None = None
    #: By the site of each loop in that computation, the operation of `module` that it comes from.
    swept: dict[str, Op] = field(default_factory=dict)
    #: The whole computation, if the last passes changed its loops.
    lowered: Module | None = None
    #: The sites of the loops that are left once the value is simplified.
    loops: frozenset[str] = frozenset()
    failure: str | None = None
    #: Why the program is of a kind that is left to JAX, with no failure.
    obstacle: str | None = None

    @classmethod
    def start(cls, name: str, config: Settings, *, is_recorded: bool = False) -> "Compilation":
        """One that is `observed` is recorded too."""
        observer = _observer.get()
        listener = Record() if observer or is_recorded else Listener()
        started = cls(name, config, Context(config, target.current(), listener), order.current())
        if observer:
            started.every_site = observer.every_site
            observer.found.append(started)
        return started

    @property
    def record(self) -> Record:
        assert isinstance(self.context.listener, Record)
        return self.context.listener

    def coarsens(self, jaxpr: Any) -> bool:
        """Whether the passes may run on this program, and the config has them run."""
        if obstacle := obstacle_in(jaxpr):
            self.obstacle = obstacle
            self.context.listener.noted(f"it is left to JAX, since {obstacle}")
            return False
        is_asked = self.every_site or self.config.decides(order.COARSEN.name)
        return not is_asked or self.context.decide(order.COARSEN, "program", True)

    def capture(
        self,
        jaxpr: Any,
        names: Sequence[str],
        active: Sequence[bool],
        *,
        alone: bool,
        annotate: Callable[[Region], None] | None = None,
    ) -> None:
        """The gradient is `alone` if it is likely to be all of an executable.

        `annotate` sees the program before its operations have their sites.
        """
        context = self.context
        context.stage = "capture"
        captured = capture(self.name, jaxpr, names, active).body
        if annotate:
            annotate(captured)
        context.namer.name_all(captured)
        self._captured("capture", without_dead_state(captured, context))
        size = estimate.elements(self.body.ops)
        is_small = size < context.target.inline_operations
        context.is_inline = alone and is_small and not _has_long_nest(self.body, context.target)
        context.is_whole, context.allowed_bytes = alone, memory.allowed_bytes(self.body)
        for op in self.body.walk():
            if isinstance(op, Loop):
                context.listener.met(op)
        context.outermost = frozenset(op.site for op in self.body.ops if isinstance(op, Loop))

    def simplify(self, phases: Sequence[Phase]) -> None:
        """Run the passes on the value that are still to come."""
        self.apply(phases)
        self.loops = frozenset(op.site for op in self.body.walk() if isinstance(op, Loop))

    def finish(self, *, derivative: bool = True) -> Module:
        if derivative:
            self.simplified = self.fork(self.config) if self.context.listener.is_recording else None
            self.apply(self.pipeline.derivative)
        self.context.has_loops = bool(self.context.replaced) or _has_sweeps(self.body)
        self.module = self._emitted()
        return self.module

    def fork(self, config: Settings) -> "Compilation":
        """A copy that goes on from here under another config, and leaves this one as it is."""
        return replace(self, config=config, context=self.context.fork(config))

    def apply(self, phases: Sequence[Phase]) -> bool:
        """Run passes over the program, and say whether they changed it."""
        before = self.body
        for phase in self.pipeline.with_added(phases):
            self.body = drive(phase, self.body, self.context) or self.body
        return self.body is not before

    @property
    def schedules(self) -> bool:
        return self.every_site or bool(self.pipeline.scheduling_keys(self.config.decisions))

    def schedule(self, jaxpr: Any) -> Module | None:
        """Lay out, fuse and tile a whole computation. None if the config leaves it as it is."""
        context, count = self.context, len(jaxpr.in_avals)
        # Its sites do not depend on how many operations the earlier passes made.
        context.stage, context.namer = "capture", Namer()
        captured = capture(self.name, jaxpr, [None] * count, [False] * count).body
        self._captured(WHOLE, rewritten(captured, opened_sums))
        self.swept = {}
        for op in self.body.walk():
            if isinstance(op, Loop) and self.module and (own := self.module.op_at(op.source)):
                self.swept[op.site] = own
            op.source = origin_of(op.source)
        if self.apply(self.pipeline.schedule):
            self.scheduled = self._emitted()
        return self.scheduled

    def lower(self, jaxpr: Any) -> Module | None:
        """Rewrite code that comes of this compilation's, and is only run. None if it stays."""
        context = self.context
        self.lowered, context.stage, context.namer = None, "capture", Namer(shares_sites=True)
        captured = capture_values(jaxpr, context.target.lowering)
        modules = [module for module in (self.scheduled, self.module) if module]
        files = {module.file for module in modules}
        for op in captured.walk():
            for module in modules:
                if isinstance(op, Loop) and (own := module.op_at(op.source)):
                    own = self.swept.get(own.site, own) if module is self.scheduled else own
                    # The sweeps of a loop are decided on, and shown, as that loop.
                    op.site = own.site if own.site in self.loops else HELPERS
                    op.is_settled = isinstance(own, Loop) and own.is_fallback
            # JAX caches the traces of the runtime, with the lines of their first caller.
            if isinstance(op, Loop) and not op.site and is_generated(op.source):
                op.site = HELPERS
            is_foreign = op.source and is_generated(op.source) and op.source.file not in files
            op.source = None if is_foreign else origin_of(op.source)
        self._captured(SWEEPS, captured)
        if self.apply(self.pipeline.lowering):
            self.lowered = self._emitted()
        context.listener.forgot(HELPERS)
        return self.lowered

    def _captured(self, stage: str, body: Region) -> None:
        self.body = settled(body, self.context)
        self.context.listener.staged(Stage(stage, self.body))

    def _emitted(self) -> Module:
        self.context.stage = "emission"
        verify(self.body)
        return emit(Program(self.name, self.body))
