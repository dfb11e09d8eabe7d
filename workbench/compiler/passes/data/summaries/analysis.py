"""What the rules for sums and for affine forms both ask of a term."""

from typing import NamedTuple

from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Applied, Pick
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.separation import separated

#: Each visit to an operation may read all the rows.
_MOST_VISITS = 2000
#: A value with data in it is looked into if it has more elements than this.
_LARGEST_TABLE = 4096


class Scaled(NamedTuple):
    """A product as `inner`, times a `ratio` of data, through a `step` that has about `groups`."""

    inner: Pick
    ratio: Array | None
    step: Applied | None
    groups: float = 1


class Analysis:
    """That of one sum, which has this many `terms`."""

    def __init__(self, equality: Equality, terms: int) -> None:
        self.equality, self.elements, self.terms = equality, equality.elements, terms
        self.budget, self._visits = self.elements.known.budget, 0

    def visit(self, pick: Pick) -> None:
        self.budget.read(len(pick.at))
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise Declined(f"its terms take more than {_MOST_VISITS:,} steps to follow")

    def is_table(self, x: Value) -> bool:
        """Whether it is small beside the sum, so that nothing is gained by looking into it."""
        is_plain = x.size <= _LARGEST_TABLE or not self.elements.known.has_data(x)
        return x.op is None or (4 * x.size <= self.terms and is_plain)

    def scaled(self, op: Op | str, sides: list[Pick]) -> Scaled:
        """A product or a quotient, with its plainer side as the factor."""
        elements, is_product = self.elements, getattr(op, "kind", op) != "div"
        choices = []
        for k in (1, 0) if is_product else (1,):
            factor, inner = elements.resolved(sides[k])[0], sides[1 - k]
            if is_product and elements.is_known(factor):
                return Scaled(inner, elements.numbers(factor), None)
            choices.append((k, factor, inner))
        found = []
        for k, factor, inner in choices:
            ratio, term = separated(self.equality, factor, is_divisor=not is_product)
            if ratio is not None and not is_product:
                ratio, term = (1 / ratio, term) if ratio.all() else (None, factor)
            step = Applied("mul" if is_product else "div", [None, term] if k else [term, None])
            count = self.equality.likely_groups([term], len(inner.at))
            found.append(Scaled(inner, ratio, step, count))
        return min(found, key=lambda each: each.groups)
