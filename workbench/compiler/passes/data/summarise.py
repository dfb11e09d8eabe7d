"""Replacing a sum over rows of constant data by a summary of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from workbench.compiler.calculus.rules import Rule, rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Branch, Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries.analysis import Analysis
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Elements
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Known, ancestors, has_data
from workbench.compiler.passes.data.summaries.parts import Counted, Paired, Part, parts_of
from workbench.compiler.passes.data.summaries.totals import summary_of
from workbench.compiler.rewrite import Context, Pass, Transformation, switch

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


@dataclass(eq=False)
class Summarised(Transformation):
    switch = switch("summarise", "value", "Replace a sum over rows of data by a summary.", prior=2)
    #: What a summary costs is known only once it is made, so it is made here before it is chosen.
    b: Builder
    known: Known
    prepared: Callable[[Region], Region]

    @property
    def site(self) -> str:
        return fingerprint("summary", [self.op])

    @cached_property
    def _terms(self) -> int:
        return _terms(self.op, self.known) or 0

    @cached_property
    def _summary(self) -> tuple[Rule, Value, Value]:
        """Its rule, its total, and that total as the trace shows it."""
        ops = ancestors([self.op.result])
        self.known.budget.start(sum(max(x.size for x in (*op.args, *op.results)) for op in ops))
        analysis = Analysis(Equality(Elements(self.b, self.known)), self._terms)
        parts = parts_of(analysis, self.op.result)
        return _rule_of(parts), *summary_of(analysis, parts, self.op.result, self.prepared)

    def concerns(self) -> bool:
        return bool(self._terms)

    def obstacle(self) -> str | None:
        try:
            _ = self._summary
        except Declined as error:
            return str(error)
        except RecursionError:
            return "its terms are too deeply nested"
        return None

    def report(self, obstacle: str) -> None:
        if not _has_rows_of_arguments(self.op.result, self._terms):
            self.context.note("sum", self.op, f"keeps its {self._terms:,} terms, since {obstacle}")

    def baseline(self) -> Estimate:
        return Estimate(estimate.gradient(ancestors([self.op.result]), self.context.target))

    def estimate(self) -> Estimate:
        (checked, formula), on = self._summary[-2:], self.context.target
        check = estimate.check(on) * isinstance(checked.op, Branch)
        return Estimate(estimate.gradient(ancestors([formula]), on) + check)

    def build(self, b: Builder) -> list[Value]:
        rule, total, shown = self._summary
        self.context.rewrote(rule, self.op, side_of(self.op.result), side_of(shown), site=self.site)
        return [total]


def summaries(*inside: Pass) -> Pass:
    """No later pass looks into the calls that it makes, so it runs these on their code."""

    def run(region: Region, context: Context) -> Region | None:
        def prepared(code: Region) -> Region:
            return reduce(lambda x, each: each.run(x, context) or x, inside, code)

        if not has_data(region):
            return None
        known = Known(region, context)
        return if_rewritten(
            region, lambda b, op: Summarised(op, context, b, known, prepared).if_chosen(b)
        )

    about = "Replaces sums over constant data by their statistics."
    return Pass("summaries", about, run, (Summarised.switch,), is_phi_calculus=False)


SUMMARIES = summaries()
