"""Formulas as trees: those that the table of operations states, and those that a trace shows."""

import ast
import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from workbench.compiler.frontend import syntax


class Formula(NamedTuple):
    """`head` is the kind of an operation, whose parameters are the `data`, or one of these.

    | Head | Arguments | Data |
    | --- | --- | --- |
    | number, array | | The constant |
    | name | | A `Name`; or in the table, a string |
    | none | | |
    | tuple | Its items | |
    | is | A name or a tuple of them, and what that is | |
    | where | A formula, and then an "is" for each name that it introduces | |
    | element | An array and an index | |
    | sum_over, prod_over, list_over | An index, its first value, its limit, and a term | |
    | times, power, len | As in `ops.closed_forms` | |
    | entry | A loop variable's initial value, and its name | |
    | loop, exit | The index, the variables, their next and first values, any count | The `Loop` |
    | stacked | The iteration's index, an array, and its row in that iteration | The `Loop` |
    | iterated | The initial values | The `Loop` |
    | derivative | A term, what it is differentiated by, and what is held fixed | |
    | unshown | A formula, to which an operation is done that keeps its numbers | Its `Type` after |
    """

    head: str
    args: tuple["Formula", ...] = ()
    data: Any = None

    def walk(self) -> Iterator["Formula"]:
        yield self
        for arg in self.args:
            yield from arg.walk()


class Name(NamedTuple):
    """`of` is the value, term or index that it stands for. With none, it is dots."""

    wanted: str | None
    of: Any
    is_tangent: bool = False


def number(x: float) -> Formula:
    return Formula("number", data=x)


_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


@cache
def parsed(text: str) -> Formula:
    """A formula of the table. It may start with definitions, as in "a = x + y; a * a"."""
    *definitions, last = syntax.parse(" ".join(text.split())).body
    assert isinstance(last, ast.Expr)
    named = [
        Formula("is", (_read(each.targets[0]), _read(each.value)))
        for each in definitions
        if isinstance(each, ast.Assign)
    ]
    return Formula("where", (_read(last.value), *named)) if named else _read(last.value)


def _read(node: ast.expr) -> Formula:
    def applied(head: str, *args: ast.expr) -> Formula:
        return Formula(head, tuple(map(_read, args)), {})

    match node:
        case ast.Constant(None):
            return Formula("none")
        case ast.Constant(int() | float() as value):
            return number(value)
        case ast.Name(name):
            return number(math.pi) if name == "pi" else Formula("name", data=name)
        case ast.UnaryOp(operator, x):
            return applied(_OPERATORS[type(operator)], x)
        case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]):
            return applied(_OPERATORS[type(operator)], a, b)
        case ast.IfExp(test, a, b):
            return applied("select", test, a, b)
        case ast.Subscript(array, index):
            return applied("element", array, index)
        case ast.ListComp(term, [over]):
            return _over("list", term, over)
        case ast.Call(ast.Name(name), [ast.GeneratorExp(term, [over])]):
            return _over(name, term, over)
        case ast.Call(ast.Name(name), args):
            return applied(name, *args)
    raise ValueError(f"a formula cannot hold {ast.unparse(node)}")


def _over(kind: str, term: ast.expr, over: ast.comprehension) -> Formula:
    assert isinstance(over.iter, ast.Call)
    first, limit = [number(0), *map(_read, over.iter.args)][-2:]
    return Formula(f"{kind}_over", (_read(over.target), first, limit, _read(term)))
