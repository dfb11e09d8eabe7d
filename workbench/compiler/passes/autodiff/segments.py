"""Differentiating each segment symbolically, and splicing the derivative into the program."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from workbench.compiler.calculus.partials import is_differentiable
from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Pushed, Pushforward, Side, Stated
from workbench.compiler.ir.builder import rewritten
from workbench.compiler.ir.dataflow import (
    active_positions,
    dependents,
    inputs_of,
    is_scalar_code,
    operands,
)
from workbench.compiler.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import definition, linear_operands
from workbench.compiler.passes.autodiff.derivation import LARGE, Derivation
from workbench.compiler.passes.autodiff.partition import Segment, cut, partition
from workbench.compiler.rewrite import Context, Pass, switch
from workbench.compiler.rewrite.records import Rewrite, SegmentRecord

SYMBOLIC = switch("symbolic", "segment", "Use the segment's symbolic derivative, not JAX's own.")
CUT = switch("cut_segment", "segment", "Split the segment at its most-used variable.", prior=0.5)
MERGE = switch(
    "merge_segment", "segment", "Join the segment to the next, over the limit.", prior=0.2
)
DERIVATIVE = rule(
    "derivative", "the derivative", "d_y is the change in y for small changes d_x in its inputs"
)

#: A smaller segment is cut only if the config says so: the tuner is not offered it.
_FEWEST_TO_CUT = 6
#: XLA stores what passes between the many segments of a longer formula on large arrays.
_LONGEST_ON_ARRAYS = 250


def with_segments(region: Region, context: Context, within: str | None = None) -> Region:
    """A copy of `region` with its segments spliced. It is the program, or the body of a loop."""
    context.listener.cut(within, copy := rewritten(region))
    return _segmented(copy, context, within, ())


def _segmented(
    region: Region, context: Context, within: str | None, taped: Collection[Value]
) -> Region:
    """It takes over the values of `region`, which can then be printed but not run.

    Reverse mode stores, in each iteration of an enclosing loop, what it needs of the `taped`
    values.
    """

    def is_known(op: Op) -> bool:
        branches = definition(op).is_flagged and op.result.active
        return is_differentiable(op) and (context.settings.phi_calculus or not branches)

    uses = Counter([*region.results, *(value for op in region.ops for value in operands(op))])
    ops: list[Op] = []
    length = sum(x.active and x.size >= LARGE for op in region.ops for x in op.results)
    is_long = within is None and length > _LONGEST_ON_ARRAYS
    parts = list(partition(region.ops, context.settings.segment_limit, is_known))
    for part in _merged(parts, context):
        if isinstance(part, Segment):
            for segment in _cut(part, context):
                ops += _spliced(segment, uses, context, within, taped, is_long)
        elif part.regions and not part.is_settled and any(r.active for r in part.results):
            regions = [_inner(part, inner, context, taped) for inner in part.regions]
            ops.append(replace(part, regions=regions))
        else:
            if definition(part).tangent and part.results[0].active:
                _derived(context, part, "", Stated(part, False), Stated(part, True))
            ops.append(part)
    return Region(region.params, ops, region.results)


def _merged(parts: Sequence[Segment | Op], context: Context) -> list[Segment | Op]:
    """A boundary goes by the site of the part before it, so that other merges leave it alone."""
    merged: list[Segment | Op] = []
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(before, Segment) and isinstance(part, Segment):
            site, last = fingerprint("segment", before.ops), cast(Segment, merged.pop())
            if context.decide(MERGE, site, False, at=before.ops[-1]):
                part = part._replace(ops=last.ops + part.ops)
            else:
                merged.append(last._replace(merge=(f"{MERGE.name}@{site}", True)))
        merged.append(part)
    return merged


def _cut(segment: Segment, context: Context) -> list[Segment]:
    site, count = fingerprint("segment", segment.ops), len(segment.ops)
    fewest = 2 if context.settings.is_set(CUT.name, site) else _FEWEST_TO_CUT
    if count < fewest or not context.decide(CUT, site, False, at=segment.ops[0]):
        return [segment]
    first, second = cut(segment)
    return [
        *_cut(first._replace(merge=(f"{CUT.name}@{site}", False)), context),
        *_cut(second, context),
    ]


def _inner(op: Op, region: Region, context: Context, taped: Collection[Value]) -> Region:
    varying = dependents(region.ops, [*taped, *region.params])
    recomputed = isinstance(op, Loop) and (op.levels or op.stores != "all")
    stored = () if recomputed and is_scalar_code(region.ops) else varying
    return _segmented(region, context, op.site, stored)


def _spliced(
    segment: Segment,
    uses: Counter[Value],
    context: Context,
    within: str | None,
    taped: Collection[Value],
    is_long: bool,
) -> list[Op]:
    ops, listener = segment.ops, context.listener
    is_linear = all(
        not op.result.active or (linear_operands(op) and op.kind != "select") for op in ops
    )
    if is_linear and not listener.is_recording:
        return ops
    if context.elevated > (budget := context.settings.symbolic_budget):
        listener.noted(f"past the budget of {budget} operations, segments are left to JAX")
        return ops
    inside, inputs = Counter(arg for op in ops for arg in op.args), inputs_of(ops)
    outputs = [op.result for op in ops if uses[op.result] > inside[op.result]]
    derivation = Derivation(ops, outputs, context, site := fingerprint("segment", ops))
    push = Pushforward(partial(derivation.region, inputs, True), inputs, outputs)
    if any(x.active for x in outputs):
        _derived(
            context, ops[-1], "" if is_linear else site, Pushed(push, False), Pushed(push, True)
        )
    if is_linear:
        return ops

    context.elevated, context.segments = context.elevated + len(ops), context.segments + 1
    label = f"segment_{context.segments}"
    objection = derivation.objection(taped, is_outermost=within is None)
    if is_long and any(op.result.size >= LARGE for op in ops):
        objection = "it is part of a long formula on large arrays, which is quicker in JAX's form"
    symbolic = context.decide(SYMBOLIC, site, objection is None, at=ops[0])
    if listener.is_recording:
        record = SegmentRecord(
            label,
            site,
            within,
            ops,
            inputs,
            outputs,
            segment.boundary,
            derivation.swell(),
            None if symbolic else objection or "it is switched off in the config",
            reuse=[(op.result, uses[op.result]) for op in ops if uses[op.result] > 1],
            split={f"{CUT.name}@{site}": True} if len(ops) > 1 else None,
            merge=dict([segment.merge]) if segment.merge else None,
        )
        listener.segmented(record)
    if not symbolic:
        return ops
    derivation.report()
    return [
        Spliced(
            kind="segment",
            args=inputs,
            results=outputs,
            regions=[derivation.region(inputs, False), push.region],
            active=active_positions(inputs),
            varying=active_positions(outputs),
            label=label,
            source=ops[0].source,
        )
    ]


def _derived(context: Context, op: Op, site: str, value: Side, tangent: Side) -> None:
    context.listener.derived(Rewrite(context.stage, DERIVATIVE, site, op.source, value, tangent))


SEGMENTS = Pass(
    "segments",
    "Chooses segments, differentiates them symbolically, and splices in the derivatives.",
    with_segments,
    (SYMBOLIC, CUT, MERGE),
    is_phi_calculus=False,
)
