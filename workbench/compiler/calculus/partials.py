"""The partial derivatives of elementwise terms, from the formulas in the table of operations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr, S

from workbench.compiler.calculus.elevation import applied, as_operation
from workbench.compiler.calculus.formula import Formula, parsed
from workbench.compiler.calculus.terms import Terms
from workbench.compiler.ir.nodes import Op
from workbench.compiler.ir.table import TABLE, Derivative, is_native

#: A condition, and the value that it must have.
Test = tuple[Expr, bool]


class Partial(NamedTuple):
    """The derivative in `operand`: the product of `factors` where `test` holds, or else none."""

    operand: Expr
    factors: Sequence[Expr] = ()
    test: Test | None = None


def is_differentiable(op: Op) -> bool:
    """Whether the calculus can take this operation into a segment."""
    return is_native(op) and not (op.result.active and TABLE[op.kind].partials is Derivative.BY_JAX)


def partials(t: Terms, y: Expr) -> list[Partial] | None:
    """The partials of `y` in its active operands; None for a leaf or a tensor operation."""
    if y.is_Atom:
        return None
    kind, operands, params = as_operation(y)
    entry = TABLE[kind]
    if isinstance(entry.partials, Derivative):
        return None
    numbers = {key: t.number(x) for key, x in params.items()}
    scope = _Scope(t, t.facts(y).dtype, dict(zip(entry.operands, operands, strict=True)) | numbers)
    scope.names["out"] = y
    return [
        scope.partial(x, parsed(derivative))
        for x, derivative in zip(operands, entry.partials, strict=True)
        if derivative is not None and t.facts(x).active
    ]


class _Scope(NamedTuple):
    terms: Terms
    dtype: Any
    names: dict[str, Expr]

    def partial(self, operand: Expr, derivative: Formula) -> Partial:
        test = None
        if derivative.head == "select" and "none" in (arm.head for arm in derivative.args):
            wanted = derivative.args[2].head == "none"
            test, derivative = (
                (self.term(derivative.args[0]), wanted),
                derivative.args[1 if wanted else 2],
            )
        return Partial(operand, [x for x in self.factors(derivative) if x is not S.One], test)

    def factors(self, formula: Formula) -> Iterator[Expr]:
        """They stay apart, so that constants can merge and a factor can cancel."""
        formula = self.chosen(formula)
        if formula.head == "mul":
            yield from self.factors(formula.args[0])
            formula = formula.args[1]
        yield self.term(formula)

    def chosen(self, formula: Formula) -> Formula:
        if formula.head == "select" and (test := self.term(formula.args[0])).is_Number:
            return self.chosen(formula.args[2 if test is S.Zero else 1])
        return formula

    def term(self, formula: Formula) -> Expr:
        head, args, data = self.chosen(formula)
        if head in ("number", "name"):
            return self.terms.number(data) if head == "number" else self.names[data]
        operands = list(map(self.term, args))
        if (folded := _folded(head, operands, data)) is not None:
            return self.terms.number(folded)
        if head == "pow" and operands[1] is S.One:
            return operands[0]
        return applied(self.terms, head, operands, self.dtype)


def _folded(kind: str, operands: Sequence[Expr], params: Mapping[str, Any]) -> float | None:
    if (fold := TABLE[kind].fold) is None or not all(x.is_Number for x in operands):
        return None
    with np.errstate(all="ignore"):
        result = float(fold(*(np.float64(x) for x in operands), **params))
    return result if math.isfinite(result) else None
