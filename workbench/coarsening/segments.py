"""Differentiating each segment symbolically, and splicing the derivative into the program."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from sympy import Expr

from workbench.calculus.algebra import ALGEBRA
from workbench.calculus.branch_rules import BRANCH_RULES
from workbench.calculus.differential import Differential, differentiate
from workbench.calculus.elevation import Lowering, elevate, machine_operands
from workbench.calculus.forms import Slope, Variable
from workbench.calculus.partials import is_differentiable
from workbench.calculus.rewriter import Rewriter
from workbench.calculus.rules import C2, Rule
from workbench.calculus.terms import Terms, postorder
from workbench.coarsening.cost import is_scalar_code
from workbench.coarsening.partition import Segment, cut, partition
from workbench.coarsening.swell import measure
from workbench.ir.analysis import active_positions, dependents, inputs_of, operands
from workbench.ir.builder import Builder, rewritten
from workbench.ir.fingerprint import fingerprint
from workbench.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.ir.ops import linear_operands
from workbench.ir.prune import pruned
from workbench.passes import Context, Pass
from workbench.passes.declare import switch
from workbench.passes.records import SegmentRecord, Swell

SYMBOLIC = switch("symbolic", "segment", "Use the segment's symbolic derivative, not JAX's own.")
CUT = switch("cut_segment", "segment", "Split the segment at its most-used variable.", prior=0.5)
MERGE = switch(
    "merge_segment", "segment", "Join the segment to the next, over the limit.", prior=0.2
)

#: A smaller segment is cut only if the config says so: the tuner is not offered it.
_FEWEST_TO_CUT = 6


def with_segments(region: Region, context: Context, within: str | None = None) -> Region:
    """A copy of `region` with its segments spliced. It is the program, or the body of a loop."""
    context.segmented.append((within, copy := rewritten(region)))
    return _segmented(copy, context, within, ())


def _segmented(
    region: Region, context: Context, within: str | None, taped: Collection[Value]
) -> Region:
    """It takes over the values of `region`, which can then be printed but not run.

    Reverse mode stores, in each trip of an enclosing loop, what it needs of the `taped` values.
    """

    def is_known(op: Op) -> bool:
        branches = op.kind in ("select", "gate") and op.result.active
        return is_differentiable(op) and (context.settings.phi_calculus or not branches)

    uses = Counter([*region.results, *(value for op in region.ops for value in operands(op))])
    ops: list[Op] = []
    parts = list(partition(region.ops, context.settings.segment_limit, is_known))
    for part in _merged(parts, context):
        if isinstance(part, Segment):
            for segment in _cut(part, context):
                ops += _spliced(segment, uses, context, within, taped)
        elif part.regions and not part.is_settled and any(r.active for r in part.results):
            regions = [_inner(part, inner, context, taped) for inner in part.regions]
            ops.append(replace(part, regions=regions))
        else:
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
    return _segmented(region, context, getattr(op, "site", None), stored)


def _spliced(
    segment: Segment,
    uses: Counter[Value],
    context: Context,
    within: str | None,
    taped: Collection[Value],
) -> list[Op]:
    ops = segment.ops
    if all(not op.result.active or (linear_operands(op) and op.kind != "select") for op in ops):
        return ops
    if context.elevated > context.settings.symbolic_budget:
        budget = context.settings.symbolic_budget
        note = f"past the budget of {budget} operations, segments are left to JAX"
        context.notes += [] if note in context.notes else [note]
        return ops
    context.elevated += len(ops)
    inside = Counter(arg for op in ops for arg in op.args)
    inputs, outputs = (
        inputs_of(ops),
        [op.result for op in ops if uses[op.result] > inside[op.result]],
    )
    label, site = f"segment_{len(context.segments) + 1}", fingerprint("segment", ops)
    derivation = _Derivation(ops, outputs, context, site)

    objection = derivation.objection(taped)
    symbolic = context.decide(SYMBOLIC, site, objection is None, at=ops[0])
    declined = None if symbolic else objection or "it is switched off in the config"
    record = SegmentRecord(
        label,
        site,
        within,
        ops,
        inputs,
        outputs,
        segment.boundary,
        derivation.swell,
        declined,
        reuse=[(op.result, uses[op.result]) for op in ops if uses[op.result] > 1],
        split={f"{CUT.name}@{site}": True} if len(ops) > 1 else None,
        merge=dict([segment.merge]) if segment.merge else None,
    )
    context.segments.append(record)
    if not symbolic:
        return ops
    derivation.report()
    regions = [derivation.region(inputs, with_tangents) for with_tangents in (False, True)]
    return [
        Spliced(
            kind="segment",
            args=inputs,
            results=outputs,
            regions=regions,
            active=active_positions(inputs),
            varying=active_positions(outputs),
            label=label,
            source=ops[0].source,
        )
    ]


class _Derivation:
    """A segment in SymPy: its primal and its derivative, before and after simplifying."""

    def __init__(self, ops: list[Op], outputs: list[Value], context: Context, site: str) -> None:
        self.ops, self.outputs, self.context, self.site = ops, outputs, context, site
        self.terms = terms = Terms()
        self._steps: list[tuple[Rule, Expr, Expr]] = []
        elevated = elevate(terms, ops)
        written = [elevated[output] for output in outputs]
        branch_rules = BRANCH_RULES if context.settings.phi_calculus else []
        self.primal = Rewriter(terms, branch_rules, self._step)(written)

        raw = differentiate(terms, self.primal)
        shared = list(postorder(self.primal))
        for station, source, slope in raw.branches(set(shared)):
            self._step(C2, Slope(station, source), slope)
        simplify = Rewriter(terms, [*ALGEBRA, *branch_rules], self._step, fixed=shared)
        self.differential: Differential = raw.with_slopes(simplify(raw.slopes()))
        self.swell = Swell(
            measure(written),
            measure(self.primal),
            measure(raw.slopes()),
            measure(self.differential.slopes(), given=set(shared)),
        )

    def _step(self, rule: Rule, before: Expr, after: Expr) -> None:
        self._steps.append((rule, before, after))

    def report(self) -> None:
        origins = self.terms.origins
        for rule, before, after in self._steps:
            value = origins.get(before)
            op = value.op if value and value.op else self.ops[0]
            self.context.rewrote(rule, op, before, after, site=self.site, origins=origins)

    def objection(self, taped: Collection[Value]) -> str | None:
        """A weight can be a new array where JAX would keep only a scalar, or an invariant."""
        ours = self._stored(self.differential.slopes(), taped)
        theirs = self._stored(self.differential.local_factors, taped)
        # On arrays, the weights take kernels of their own, so a draw goes to JAX.
        if ours > (theirs if theirs < 32 else 0.8 * theirs):
            return (
                f"its weights would put {ours} numbers a trip on the tape, against JAX's {theirs}"
            )
        return None

    def _stored(self, factors: Sequence[Expr], taped: Collection[Value]) -> int:
        varying: set[Expr] = set()
        for node in postorder(factors if taped else (), machine_operands):
            is_taped = isinstance(node, Variable) and node.value in taped
            if is_taped or not varying.isdisjoint(machine_operands(node)):
                varying.add(node)
        return sum(map(self.terms.size, varying.intersection(factors)))

    def region(self, inputs: list[Value], with_tangents: bool) -> Region:
        terms, b = self.terms, Builder()
        params = {terms.variable(value): value.fresh() for value in inputs}
        wanted = list(zip(self.primal, self.outputs, strict=True))
        if with_tangents:
            seeds = {value: _tangent_of(value) for value in inputs if value.active}
            params |= {terms.variable(seed): seed for seed in seeds.values()}
            tangents = self.differential.tangents(lambda value: terms.variable(seeds[value]))
            wanted += [
                (tangents.get(expr, terms.number(0)), _tangent_of(value))
                for expr, value in wanted
                if value.active
            ]
        lower = Lowering(terms, b, params)
        results = [lower(expr, value.type) for expr, value in wanted]
        for result, (_, value) in zip(results, wanted, strict=True):
            if result.name is None and not result.is_const:
                result.name = value.name
        return pruned(b.finish(params.values(), results))


def _tangent_of(value: Value) -> Value:
    return Value(value.type, name=f"d_{value.name or 'x'}", active=True)


SEGMENTS = Pass(
    "segments",
    "Chooses segments, differentiates them symbolically, and splices in the derivatives.",
    with_segments,
    (SYMBOLIC, CUT, MERGE),
    is_phi_calculus=False,
)
