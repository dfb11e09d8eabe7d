"""Running the passes over a captured function."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import jax

from workbench.coarsening import cost
from workbench.coarsening.loops.dead import without_dead_state
from workbench.frontend.jaxprs import capture
from workbench.ir.analysis import mark_activity
from workbench.ir.emit import Module, emit
from workbench.ir.names import name_values
from workbench.ir.nodes import Loop, Program, Region
from workbench.ir.prune import pruned
from workbench.ir.verify import verify
from workbench.passes import Context, Pass
from workbench.pipeline.config import Config
from workbench.pipeline.order import DERIVATIVE_PASSES, VALUE_PASSES


class Stage(NamedTuple):
    """The program after a pass."""

    name: str
    program: Program


@dataclass
class Compilation:
    """All that a run of the passes made. If it did not finish, `failure` says why."""

    name: str
    config: Config
    context: Context
    stages: list[Stage]
    module: Module | None = None
    failure: str | None = None

    @classmethod
    def start(cls, name: str, config: Config) -> "Compilation":
        return cls(name, config, Context(config, jax.default_backend()), [])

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
        numbers, context = count(), self.context

        def keep(stage: str, body: Region) -> Region:
            name_values(body, numbers)
            self.stages.append(Stage(stage, Program(self.name, body)))
            if self.config.strict:
                verify(self.stages[-1].program)
            return body

        context.stage = "capture"
        captured = capture(self.name, jaxpr, names, active).body
        name_values(captured, numbers)
        context.is_brief = alone and cost.is_brief(captured, cost.machine(context.backend))
        body = keep("capture", _cleaned(without_dead_state(captured, context), context))
        #: The passes that found nothing to do in the program as it is now.
        idle: set[Pass] = set()
        for each in (*VALUE_PASSES, *(DERIVATIVE_PASSES if derivative else ())):
            context.stage = each.name
            if each in idle or (each.is_phi_calculus and not self.config.phi_calculus):
                continue
            if (changed := each.run(body, context)) is None:
                idle.add(each)
            else:
                body, idle = keep(each.name, _cleaned(changed, context)), set()
        context.stage = "emission"
        verify(self.stages[-1].program)
        self.module = emit(self.stages[-1].program)
        return self.module


def _cleaned(body: Region, context: Context) -> Region:
    body = pruned(body)
    mark_activity(body)
    for op in body.walk():
        if isinstance(op, Loop) and op.site:
            record = context.loop(op)
            if not context.settings.phi_calculus:
                record.reasons["close"] = "phi-calculus is switched off"
    return body
