"""Measuring expression swell."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from sympy import Expr

from workbench.compiler.calculus.elevation import machine_operands
from workbench.compiler.calculus.sides import Side
from workbench.compiler.calculus.terms import postorder
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Value


class Size(NamedTuple):
    """An expression written out as a tree, held as a DAG, and computed."""

    tree: int
    dag: int
    operations: int


class Swell(NamedTuple):
    primal_before: Size
    primal_after: Size
    derivative_before: Size
    derivative_after: Size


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


def measure_side(side: Side) -> Size:
    """The size of one side of a rewrite. Its expression stops at the user's variables."""
    roots = side.measured

    def below(node: Any) -> Sequence[Any]:
        if not isinstance(node, Value):
            return machine_operands(node)
        is_leaf = node.op is None or node.op.regions or (is_users(node.name) and node not in roots)
        return () if node.op is None or is_leaf else node.op.args

    return measure(roots, operands=below)
