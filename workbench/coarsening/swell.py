"""Measuring expression swell."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from sympy import Expr

from workbench.calculus.elevation import machine_operands
from workbench.calculus.render import Spelled
from workbench.calculus.terms import postorder
from workbench.ir.names import is_users
from workbench.ir.nodes import Value
from workbench.ir.ops import SPECS
from workbench.passes.records import Size


def measure(
    roots: Sequence[Expr],
    given: Collection[Expr] = (),
    operands: Callable[[Expr], Sequence[Expr]] = machine_operands,
) -> Size:
    """The size of some expressions. Nodes in `given` are computed anyway, and cost no operation."""
    trees: dict[Expr, int] = {}
    operations = 0
    for node in postorder(roots, operands):
        below = operands(node)
        trees[node] = 1 + sum(trees[child] for child in below)
        operations += bool(below) and node not in given
    return Size(sum(trees[root] for root in roots), len(trees), operations)


def measure_side(side: Expr) -> Size:
    """The size of one side of a rewrite. What is spelled out stops at the user's variables."""

    def below(node: Any) -> Sequence[Any]:
        if isinstance(node, Spelled):
            return below_value(node.value)
        if isinstance(node, Value):
            return () if is_users(node.name) else below_value(node)
        return machine_operands(node)

    def below_value(value: Value) -> Sequence[Value]:
        return value.op.args if value.op is not None and value.op.kind in SPECS else ()

    return measure([side], operands=below)
