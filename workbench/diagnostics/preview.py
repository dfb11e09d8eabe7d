"""The trace of the coarsening alone, which is ready in a fraction of the time of the whole."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.api.compiling import differentiated_positions
from workbench.api.subject import Subject
from workbench.compiler.cost import target
from workbench.compiler.passes import order
from workbench.compiler.pipeline.compilation import Compilation
from workbench.config import Config
from workbench.diagnostics.trace.document import Trace, trace_of

_LONG = 1000


class Previewer:
    """It runs the passes that simplify the value again only if their own settings have changed."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._kept: dict[Any, Compilation] = {}

    def __call__(self, config: Config) -> Trace | None:
        """None if there is more to show: the last passes, or why coarsening fails."""
        whole = Compilation.start(self._subject.name, config)
        with suppress(Exception):
            if whole.schedules or not whole.coarsens(self._subject.traced.jaxpr):
                return None
            (compilation := self._simplified(config).fork(config)).finish()
            return trace_of(compilation)
        return None

    def outline(self, config: Config) -> Trace | None:
        """The trace with no derivative yet, for a program whose derivative will take seconds."""
        with suppress(Exception):
            whole, jaxpr = Compilation.start(self._subject.name, config), self._subject.traced.jaxpr
            if len(jaxpr.eqns) > _LONG and whole.coarsens(jaxpr):
                return trace_of(self._simplified(config))
        return None

    def _simplified(self, config: Config) -> Compilation:
        pipeline = order.current()
        late = {x.name for each in pipeline.passes(pipeline.derivative) for x in each.decisions}
        early = {k: x for k, x in config.decisions.items() if k.partition("@")[0] not in late}
        config = replace(config, decisions=early, segment_limit=Config().segment_limit)
        if (key := (config, target.current(), pipeline)) not in self._kept:
            subject, traced = self._subject, self._subject.traced
            assert subject.argnums is not None
            active = traced.active(differentiated_positions(subject.argnums, subject.args))
            compilation = Compilation.start(subject.name, config, is_recorded=True)
            traced.simplify(compilation, active, alone=True)
            self._kept = {key: compilation}
        return self._kept[key]
