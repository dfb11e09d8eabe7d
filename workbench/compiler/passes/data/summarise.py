"""Replacing a sum over rows of constant data by a summary of them."""

from collections.abc import Callable, Sequence
from functools import reduce

from workbench.compiler.calculus.rules import Rule, rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries.analysis import Analysis
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Elements
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Known, ancestors, has_data
from workbench.compiler.passes.data.summaries.parts import Counted, Paired, Part, parts_of
from workbench.compiler.passes.data.summaries.totals import summary_of
from workbench.compiler.rewrite import Context, Pass, switch

SUMMARISE = switch("summarise", "value", "Replace a sum over rows of data by a summary.", prior=2)
STATISTICS = rule("statistics", "sufficient statistics", "Σ d[i]·g(θ) = (Σ d[i])·g(θ)")
COUNTS = rule("counts", "equal rows", "Σ d[i]·g(θ, k[i]) = Σ[k] (Σ[i: k[i] = k] d[i])·g(θ, k)")
TRIANGULAR = rule("triangular", "triangular factor", "‖X·v(θ)‖² = ‖R·v(θ)‖², where X = Q·R")

#: A sum is looked at if it has this many terms in all, and for each of its results.
_FEWEST_TERMS, _FEWEST_EACH = 256, 32


def _rule_of(parts: Sequence[Part]) -> Rule:
    if any(isinstance(x, Paired) for x in parts):
        return TRIANGULAR
    return COUNTS if any(isinstance(x, Counted) and x.size > 1 for x in parts) else STATISTICS


def _terms(op: Op, known: Known) -> int | None:
    """How many there are, if `op` is a long sum whose terms mix data with what varies."""
    if op.kind not in ("sum", "dot") or not op.result.type.is_float:
        return None
    terms = int(definition(op).units(op))
    is_long = terms >= max(_FEWEST_TERMS, _FEWEST_EACH * op.result.size)
    # A product of matrices has far more terms than its operands have elements.
    is_thin = terms <= max(x.size for x in op.args)
    varying = [x for x in op.args if not known.is_fixed(x)] if is_long and is_thin else []
    return terms if any(map(known.has_data, varying)) else None


def _has_rows_of_arguments(total: Value, terms: int) -> bool:
    """Then the sum was hardly one over fixed data, and needs no excuse."""
    given = (x for op in ancestors([total]) for x in operands(op))
    return any(x.op is None and not x.is_const and x.size >= terms for x in given)


def _summarised(
    b: Builder, op: Op, known: Known, context: Context, prepared: Callable[[Region], Region]
) -> Sequence[Value] | None:
    if (terms := _terms(op, known)) is None:
        return None
    on, site, ops = context.target, fingerprint("summary", [op]), ancestors([op.result])
    known.budget.start(sum(max(x.size for x in (*own.args, *own.results)) for own in ops))
    analysis = Analysis(Equality(Elements(b, known)), terms)

    try:
        parts = parts_of(analysis, op.result)
        total, formula = summary_of(analysis, parts, op.result, prepared)
    except (Declined, RecursionError) as error:
        why = error if isinstance(error, Declined) else "its terms are too deeply nested"
        place = f" in line {op.source.line}" if op.source else ""
        if not _has_rows_of_arguments(op.result, terms):
            context.listener.noted(f"the sum{place} keeps its {terms:,} terms, since {why}")
        return None
    old, new = (estimate.gradient(ancestors([x]), on) for x in (op.result, total))
    if not context.pays(SUMMARISE, site, old, new, op):
        return None
    context.rewrote(_rule_of(parts), op, side_of(op.result), side_of(formula), site=site)
    return [total]


def summaries(*inside: Pass) -> Pass:
    """No later pass looks into the calls that it makes, so it runs these on their code."""

    def run(region: Region, context: Context) -> Region | None:
        def prepared(code: Region) -> Region:
            return reduce(lambda x, each: each.run(x, context) or x, inside, code)

        if not has_data(region):
            return None
        known = Known(region, context)
        return if_rewritten(region, lambda b, op: _summarised(b, op, known, context, prepared))

    about = "Replaces sums over constant data by their statistics."
    return Pass("summaries", about, run, (SUMMARISE,), is_phi_calculus=False)


SUMMARIES = summaries()
