"""Measuring expression swell."""

from collections.abc import Collection, Sequence

from sympy import Expr

from workbench.calculus.elevation import machine_operands
from workbench.calculus.terms import postorder
from workbench.passes.records import Size


def measure(roots: Sequence[Expr], given: Collection[Expr] = ()) -> Size:
    """The size of some expressions. Nodes in `given` are computed anyway, and cost no operation."""
    trees: dict[Expr, int] = {}
    operations = 0
    for node in postorder(roots, machine_operands):
        below = machine_operands(node)
        trees[node] = 1 + sum(trees[child] for child in below)
        operations += bool(below) and node not in given
    return Size(sum(trees[root] for root in roots), len(trees), operations)
