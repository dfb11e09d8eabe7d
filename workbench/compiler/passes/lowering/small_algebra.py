"""Small linear algebra as plain arithmetic, since a library's call costs more than the work."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, if_rewritten, rewritten
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.ops.small import LARGEST_ORDER
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import Cost, definition
from workbench.compiler.passes.loops.transforms.building import is_open
from workbench.compiler.rewrite import Context, Pass, switch

WRITE_OUT = switch(
    "write_out_algebra", "loop", "Write out small products, factorisations and solves.", "fusion"
)
WRITTEN_OUT = rule(
    "small-algebra",
    "small linear algebra",
    "a small product, factorisation or solve is its arithmetic, with no call of a library",
)

_MANY, _FEWEST_TERMS = 4096, 4


def _is_short_sum(op: Op) -> bool:
    """One over a short axis of an array so large that XLA would give it to a library."""
    if not definition(op).combines or len(op.params["axes"]) != 1:
        return False
    return estimate.is_large_reduction(op) and op.args[0].size <= LARGEST_ORDER * op.result.size


def _is_wanted(op: Op) -> bool:
    entry = definition(op)
    if entry.cost is Cost.MULTIPLY_ADD and not estimate.is_library_product(op):
        return False
    return _is_short_sum(op) or estimate.can_decompose(op)


def _decomposed(b: Builder, op: Op) -> Sequence[Value] | None:
    entry = definition(op)
    if not _is_wanted(op):
        return None
    if entry.combines:
        (x,), (axis,) = op.args, op.params["axes"]
        terms = (b.row(x, k, axis) for k in range(x.shape[axis]))
        return [reduce(partial(b.emit, entry.combines), terms)]
    decomposition = entry.decomposition and entry.decomposition(op)
    return trace_into(b, decomposition, op.args) if decomposition else None


def _is_stack(op: Op) -> bool:
    """Whether a library would be called for each of many small matrices, or of many short rows."""
    if definition(op).cost is Cost.MULTIPLY_ADD:
        is_thin = _MANY <= definition(op).units(op) <= _FEWEST_TERMS * op.result.size
        return is_thin or bool(op.params["dims"][1][0])
    return _is_short_sum(op) or (
        definition(op).cost is Cost.LIBRARY and op.args[0].size > _MANY / 32
    )


def _record(context: Context, loop: Loop, calls: int) -> None:
    if calls:
        context.did(loop, "its small linear algebra is written out")
        before = "1 call of a library" if calls == 1 else f"{calls} calls of a library"
        context.rewrote(WRITTEN_OUT, loop, f"{before} in each iteration", "arithmetic")


def _pays(context: Context, loop: Loop, body: Region, calls: int) -> bool:
    """The arithmetic is the same either way, and each call of a library costs more on top."""
    on, iterations = context.target, estimate.trip_count(loop)
    work = iterations * estimate.work(body.ops, on)
    old = Estimate(work + iterations * calls * on.library_call)
    return context.weigh(WRITE_OUT, loop, old, Estimate(work), is_plainer=True)


def allows_kernel(context: Context, loop: Loop, body: Region) -> bool:
    """A kernel calls no library, so it is ruled out if a factorisation or a solve is to."""
    calls = sum(
        x.cost is Cost.LIBRARY and bool(x.decomposition) for x in map(definition, body.walk())
    )
    if calls and not _pays(context, loop, body, calls):
        return False
    _record(context, loop, calls)
    return True


def _outermost(context: Context, b: Builder, op: Op) -> Sequence[Value] | None:
    if not op.regions:
        is_asked = _is_wanted(op) and _is_stack(op)
        site = fingerprint("stack", [op]) if is_asked else ""
        # Where the stack stands for no loop, XLA's own form is as often the quicker.
        is_chosen = is_asked and context.decide(WRITE_OUT, site, context.has_loops, at=op)
        return _decomposed(b, op) if is_chosen else None
    if not isinstance(op, Loop):
        arms = [_run(arm, context) for arm in op.regions]
        regions = [new or old for new, old in zip(arms, op.regions, strict=True)]
        return b.append(replace(op, regions=regions)) if any(arms) else None
    wanted = list(filter(_is_wanted, op.body.walk())) if is_open(op) else []
    if not wanted or not _pays(context, op, op.body, len(wanted)):
        return None
    _record(context, op, sum(definition(x).cost >= Cost.MULTIPLY_ADD for x in wanted))
    return b.append(replace(op, regions=[rewritten(op.body, _decomposed)]))


def _run(region: Region, context: Context) -> Region | None:
    if not any(map(_is_wanted, region.walk())):
        return None
    return if_rewritten(region, partial(_outermost, context), deep=False)


SMALL_ALGEBRA = Pass("small algebra", "Writes out small linear algebra.", _run, (WRITE_OUT,))
