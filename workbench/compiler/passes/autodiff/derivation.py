"""One segment as an expression: elevated, simplified, differentiated and lowered again."""

from collections.abc import Collection, Sequence

from sympy import Expr

from workbench.compiler.calculus.algebra import ALGEBRA
from workbench.compiler.calculus.branch_rules import BRANCH_RULES
from workbench.compiler.calculus.differential import Differential, differentiate
from workbench.compiler.calculus.elevation import Lowering, elevate, machine_operands
from workbench.compiler.calculus.forms import Variable
from workbench.compiler.calculus.rewriter import Rewriter
from workbench.compiler.calculus.rules import C2, Rule
from workbench.compiler.calculus.sides import PartialDerivative, Term
from workbench.compiler.calculus.swell import Swell, measure
from workbench.compiler.calculus.terms import Terms, postorder
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.rewrite import Context

#: On arrays of this size, memory and XLA's choice of kernels decide the time, and not arithmetic.
LARGE = 4096


class Derivation:
    """A segment in SymPy: its primal and its derivative, before and after simplifying."""

    def __init__(self, ops: list[Op], outputs: list[Value], context: Context, site: str) -> None:
        self.ops, self.outputs, self.context, self.site = ops, outputs, context, site
        self.terms = terms = Terms()
        self._steps: list[tuple[Rule, Term, Term]] = []
        elevated = elevate(terms, ops)
        self._written = written = [elevated[output] for output in outputs]
        branch_rules = BRANCH_RULES if context.settings.phi_calculus else []
        self.primal = Rewriter(terms, branch_rules, self._step)(written)

        self._raw = raw = differentiate(terms, self.primal)
        shared = list(postorder(self.primal))
        for station, source, derivative in raw.branches(set(shared)):
            self._steps.append(
                (
                    C2,
                    PartialDerivative(terms, station, source, raw.stations),
                    Term(terms, derivative),
                )
            )
        simplify = Rewriter(terms, [*ALGEBRA, *branch_rules], self._step, fixed=shared)
        self.differential: Differential = raw.with_derivatives(simplify(raw.derivatives()))

    def swell(self) -> Swell:
        return Swell(
            measure(self._written),
            measure(self.primal),
            measure(self._raw.derivatives()),
            measure(self.differential.derivatives(), given=set(postorder(self.primal))),
        )

    def _step(self, rule: Rule, before: Expr, after: Expr) -> None:
        self._steps.append((rule, Term(self.terms, before), Term(self.terms, after)))

    def report(self) -> None:
        origins = self.terms.origins
        for rule, before, after in self._steps:
            value = origins.get(before.expr)
            op = value.op if value and value.op else self.ops[0]
            self.context.rewrote(rule, op, before, after, site=self.site)

    def objection(self, taped: Collection[Value], *, is_outermost: bool) -> str | None:
        """A weight can be a new array where JAX would keep only a scalar, or an invariant."""
        if is_outermost and self._has_large_weights():
            return (
                "its derivatives are large arrays, for which XLA has quicker kernels in JAX's form"
            )
        ours = self._stored(self.differential.derivatives(), taped)
        theirs = self._stored(self.differential.local_factors, taped)
        # On arrays, the weights take kernels of their own, so a draw goes to JAX.
        if ours > (theirs if theirs < 32 else 0.8 * theirs):
            return f"it would store {ours} numbers in each iteration, against JAX's {theirs}"
        return None

    def _has_large_weights(self) -> bool:
        """The weight of one number is summed as it is made, and a vector's joins one kernel.

        Others are stored for the library that sums over an axis, or computed again by each sum.
        """
        t = self.terms
        rows = self.differential.weights.values()
        derivatives = (w.derivative for row in rows for x, w in row.items() if t.size(x) > 1)
        return any(t.size(x) >= LARGE and t.size(x) > max(t.facts(x).shape) for x in derivatives)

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
            result.adopt_name(value.name)
        return pruned(b.finish(params.values(), results))


def _tangent_of(value: Value) -> Value:
    return Value(value.type, name=f"d_{value.name or 'x'}", active=True)
