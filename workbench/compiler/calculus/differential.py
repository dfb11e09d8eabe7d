"""Symbolic differentiation of a segment.

The chain rule is multiplied out between *stations*: the inputs and outputs, the two sides of each
tensor operation, and the values whose reuse would otherwise be lost. What is left is a short
linear program: the tangent of each station as a weighted sum of those of earlier ones. The weights
are all that reverse mode has to keep.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from sympy import Expr, S

from workbench.compiler.calculus.forms import Operation, Phi, children, is_operation
from workbench.compiler.calculus.partials import Partial, Test, partials
from workbench.compiler.calculus.terms import Terms, is_negation, postorder
from workbench.compiler.ir.nodes import Value
from workbench.compiler.ir.table import TABLE, positions

Mask = tuple[Test, ...]


class Weight(NamedTuple):
    """A derivative that counts only where every test of `mask` holds. Elsewhere it may be NaN.

    Keeping the mask apart is rule C2: nothing is ever multiplied by an untaken branch's zero.
    """

    mask: Mask
    derivative: Expr


@dataclass
class Differential:
    """For each elementwise station, its weight in each station that it depends on."""

    terms: Terms
    stations: list[Expr]
    weights: dict[Expr, dict[Expr, Weight]]
    #: The factors that differentiating one operation at a time would keep.
    local_factors: list[Expr]

    def derivatives(self) -> list[Expr]:
        return [weight.derivative for row in self.weights.values() for weight in row.values()]

    def with_derivatives(self, derivatives: Sequence[Expr]) -> "Differential":
        new = iter(derivatives)
        weights = {
            station: {source: Weight(weight.mask, next(new)) for source, weight in row.items()}
            for station, row in self.weights.items()
        }
        return Differential(self.terms, self.stations, weights, self.local_factors)

    def branches(self, primal: Collection[Expr]) -> Iterator[tuple[Expr, Expr, Expr]]:
        """(station, source, derivative) for each derivative with a branch that the primal lacks."""
        branching: set[Expr] = set()
        for node in postorder(self.derivatives(), lambda x: () if x in primal else children(x)):
            if node not in primal and (
                isinstance(node, Phi) or not branching.isdisjoint(children(node))
            ):
                branching.add(node)
        for station, row in self.weights.items():
            for source, weight in row.items():
                if (
                    weight.mask
                    or isinstance(weight.derivative, Phi)
                    or weight.derivative in branching
                ):
                    yield station, source, _inside(self.terms, weight.mask, weight.derivative)

    def tangents(self, of_input: Callable[[Value], Expr]) -> dict[Expr, Expr]:
        """The tangent of every station, given those of the active inputs."""
        found: dict[Expr, Expr] = {}
        for station in self.stations:
            self.terms.work_on(station)
            if station in self.weights:
                found[station] = self._combination(self.weights[station], found)
            elif isinstance(station, Operation):
                found[station] = self._tensor_tangent(station, found)
            else:
                found[station] = of_input(station.value)
        return found

    def _combination(self, row: dict[Expr, Weight], tangents: dict[Expr, Expr]) -> Expr:
        """Sources that share a weight, up to its sign, are added before it is applied."""
        t = self.terms
        groups: dict[Weight, list[Expr]] = defaultdict(list)
        for source, (mask, derivative) in row.items():
            if derivative is not S.Zero and tangents[source] is not S.Zero:
                negated = is_negation(derivative) or derivative is S.NegativeOne
                derivative = (
                    derivative
                    if not negated
                    else S.One
                    if derivative.is_Number
                    else derivative.args[1]
                )
                groups[Weight(mask, derivative)].append(
                    t.neg(tangents[source]) if negated else tangents[source]
                )
        addends = []
        for (mask, derivative), members in groups.items():
            tangent = _inside(t, mask, _total(t, members))
            finite = derivative if derivative.is_Number else _inside(t, mask, derivative)
            addends.append(tangent if derivative is S.One else t.mul(finite, tangent))
        return _total(t, addends)

    def _tensor_tangent(self, y: Operation, tangents: dict[Expr, Expr]) -> Expr:
        t, operands = self.terms, y.operands
        moved = {
            k: tangents[x] for k, x in enumerate(operands) if tangents.get(x, S.Zero) is not S.Zero
        }
        if not moved:
            return S.Zero
        if TABLE[y.kind].scales:
            sides = (
                [d if k == side else x for k, x in enumerate(operands)] for side, d in moved.items()
            )
            return _total(t, [t.rebuilt(y, side) for side in sides])
        if y.kind == "sum" and operands[0] in self.weights:
            return self._sum_tangent(y, self.weights[operands[0]], tangents)
        zeros = positions(TABLE[y.kind].linear, len(operands))
        return t.rebuilt(
            y, [moved.get(k, S.Zero if k in zeros else x) for k, x in enumerate(operands)]
        )

    def _sum_tangent(
        self, y: Operation, row: dict[Expr, Weight], tangents: dict[Expr, Expr]
    ) -> Expr:
        """Σ(w·∂s) = Σ(w)·∂s for a scalar s, which leaves a sum to keep in place of its terms."""
        t = self.terms
        scalars = {x: w for x, w in row.items() if not t.facts(x).shape and not w.mask}
        rest = self._combination({x: w for x, w in row.items() if x not in scalars}, tangents)
        sums = {x: Weight((), t.rebuilt(y, [w.derivative])) for x, w in scalars.items()}
        parts = [
            self._combination(sums, tangents),
            rest if rest is S.Zero else t.rebuilt(y, [rest]),
        ]
        return _total(t, [part for part in parts if part is not S.Zero])


def differentiate(t: Terms, outputs: Sequence[Expr]) -> Differential:
    """Accumulate weights from the outputs back towards the inputs."""
    outputs = [y for y in outputs if t.facts(y).active]
    local: dict[Expr, list[Partial] | None] = {}

    def below(y: Expr) -> list[Expr]:
        t.work_on(y)
        found = local[y] = partials(t, y)
        if found is not None:
            return [partial.operand for partial in found]
        return [x for x in y.operands if t.facts(x).active] if isinstance(y, Operation) else []

    order = list(postorder(outputs, below))
    stations = set(outputs)
    arriving: dict[Expr, dict[Expr, list[Weight]]] = defaultdict(lambda: defaultdict(list))
    weights: dict[Expr, dict[Expr, Weight]] = defaultdict(dict)
    for y in reversed(order):
        t.work_on(y)
        found = local[y]
        through = {station: _merged(t, ws) for station, ws in arriving.pop(y, {}).items()}
        widened = any(t.size(station) > t.size(y) for station in through)
        if y in stations or found is None or widened or (len(through) > 1 and len(found) > 1):
            stations.add(y)
            for station, weight in through.items():
                weights[station][y] = weight
            through = {y: Weight((), S.One)}
        if found is None:
            stations.update(below(y))
            continue
        for station, weight in through.items():
            weights.setdefault(station, {})
            for partial in found:
                arriving[partial.operand][station].append(_chained(t, weight, partial))
    factors = [f for found in local.values() for partial in found or () for f in partial.factors]
    ordered = {y: dict(reversed(weights[y].items())) for y in order if y in weights}
    return Differential(t, [y for y in order if y in stations], ordered, factors)


def _chained(t: Terms, weight: Weight, partial: Partial) -> Weight:
    mask, derivative = weight
    for factor in partial.factors:
        derivative = factor if derivative is S.One else t.mul(derivative, factor)
    if partial.test is not None:
        condition, wanted = partial.test
        if is_operation(condition, "not"):
            condition, wanted = condition.operands[0], not wanted
        mask = mask if (condition, wanted) in mask else (*mask, (condition, wanted))
    return Weight(mask, derivative)


def _merged(t: Terms, weights: Sequence[Weight]) -> Weight:
    """The sum of weights. Those from the two arms of one branch join into a phi."""
    by_mask: dict[Mask, Expr] = {}
    for mask, derivative in weights:
        while (
            mask
            and (other := by_mask.pop((*mask[:-1], (mask[-1][0], not mask[-1][1])), None))
            is not None
        ):
            (condition, wanted), mask = mask[-1], mask[:-1]
            derivative = (
                t.phi(condition, derivative, other)
                if wanted
                else t.phi(condition, other, derivative)
            )
        by_mask[mask] = t.add(by_mask[mask], derivative) if mask in by_mask else derivative
    if len(by_mask) == 1:
        return Weight(*by_mask.popitem())
    common = tuple(test for test in next(iter(by_mask)) if all(test in mask for mask in by_mask))
    own = [tuple(test for test in mask if test not in common) for mask in by_mask]
    derivative = _total(
        t, [_inside(t, mask, s) for mask, s in zip(own, by_mask.values(), strict=True)]
    )
    if all(own):
        either = reduce(lambda a, b: t.call("or", a, b), (_condition(t, mask) for mask in own))
        common += ((either, True),)
    return Weight(common, derivative)


def _condition(t: Terms, mask: Mask) -> Expr:
    tests = (condition if wanted else t.call("not", condition) for condition, wanted in mask)
    return reduce(lambda a, b: t.call("and", a, b), tests)


def _inside(t: Terms, mask: Mask, x: Expr) -> Expr:
    """`x` where the mask holds, and zero elsewhere."""
    if len(mask) == 1 and not mask[0][1]:
        return t.phi(mask[0][0], S.Zero, x)
    return t.phi(_condition(t, mask), x, S.Zero) if mask else x


def _total(t: Terms, addends: Sequence[Expr]) -> Expr:
    return reduce(t.add, addends) if addends else S.Zero
