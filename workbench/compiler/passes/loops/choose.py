"""The chooser: for each loop, which strategies are legal, which pay, and what the config says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from workbench.compiler.calculus.rules import C5
from workbench.compiler.calculus.sides import Iterated, Recurrence
from workbench.compiler.ir.builder import Builder, if_rewritten, rewritten
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.table import draws
from workbench.compiler.passes.loops.strategies import MODES
from workbench.compiler.passes.loops.strategies.base import Replacement, Step, legal_modes
from workbench.compiler.passes.loops.strategies.checkpointed import Checkpointed
from workbench.compiler.passes.loops.transforms.building import each_loop, why_shut
from workbench.compiler.rewrite import Context, Decision, Pass

MODE: Decision[str] = Decision(
    "mode",
    "loop",
    tuple(mode.name for mode in MODES),
    "How a loop that has no closed form is differentiated.",
    prior=2,
)


def _replaced(
    strategies: Sequence[type[Replacement]], context: Context, b: Builder, loop: Loop
) -> Sequence[Value] | None:
    built = (kind(loop, context, b.ops).if_chosen(b) for kind in strategies)
    return next((results for results in built if results is not None), None)


def _replacing(
    strategies: Sequence[type[Replacement]], region: Region, context: Context
) -> Region | None:
    rule = partial(_replaced, strategies, context)
    changed = each_loop(region, rule, outermost_first=strategies[0].is_outermost_first)
    return changed and strategies[0].step.finish(changed, context)


def replacing(step: Step) -> Pass:
    """The pass that tries the strategies of this step."""
    kinds = [kind for kind in Replacement.found if kind.step is step]
    return Pass(
        step.name, step.help, partial(_replacing, kinds), tuple(kind.switch for kind in kinds)
    )


def _as_written(context: Context, b: Builder, loop: Loop) -> Sequence[Value] | None:
    """A while loop gets checkpoints, and its effects are left to a copy that runs once."""

    def silenced(b: Builder, op: Op) -> list[Value] | None:
        return [] if op.has_effects and not op.results and not op.regions else None

    if loop.length is not None or any(map(draws, loop.body.walk())):
        return None
    quiet = replace(
        loop, results=[x.fresh() for x in loop.results], regions=[rewritten(loop.body, silenced)]
    )
    if quiet.has_effects:
        return None
    if loop.has_effects:
        b.copy([loop], {x: b.emit("stop_gradient", x) for x in operands(loop)})
    return Checkpointed(quiet, context, b.ops).build(b)


def _as_in_jax(context: Context, b: Builder, op: Loop) -> Sequence[Value] | None:
    context.did(op, "it is differentiated as it is written")
    return _as_written(context, b, op)


def _in_its_mode(context: Context, b: Builder, op: Loop) -> Sequence[Value] | None:
    if (shut := why_shut(op)) or not context.settings.phi_calculus:
        context.listener.declined(op, "close", shut or "phi-calculus is switched off")
        return _as_written(context, b, op)
    legal = legal_modes(op, context, b.ops)
    estimates = {name: mode.estimate() for name, mode in legal.items()}
    if (name := context.choose(MODE, op.site, estimates, op)) not in legal:
        asked = MODES[MODE.choices.index(name)](op, context, b.ops)
        context.decline(MODE, op, asked.obstacle())
        # The plainest that is legal stands in for it.
        name = next(x for x in legal if x in ("tape", "checkpoints"))
    if carries := [carry for carry in op.carries if carry.entry.active]:
        context.rewrote(C5, op, Recurrence(op, carries), Iterated(op, carries))
    return legal[name].build(b)


def _run(
    way: Callable[..., Sequence[Value] | None], region: Region, context: Context
) -> Region | None:
    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        is_open = isinstance(op, Loop) and not op.is_settled
        return way(context, b, op) if is_open and any(x.active for x in op.results) else None

    has_loop = any(isinstance(op, Loop) for op in region.walk())
    return if_rewritten(region, rule) if has_loop else None


GENERAL_LOOPS = Pass(
    "general loops",
    "Chooses how each remaining loop is differentiated.",
    partial(_run, _in_its_mode),
    (MODE, *(decision for mode in MODES for decision in mode.decisions)),
    is_phi_calculus=False,
    otherwise=partial(_run, _as_in_jax),
)
