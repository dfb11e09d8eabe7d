"""A loop's variables in the notation of phi-calculus, for the trace."""

from collections.abc import Sequence

import sympy
from sympy import Expr

from workbench.calculus.forms import Definition, Element, LoopEntry, LoopExit, Recurrence
from workbench.calculus.render import Spelled, symbol
from workbench.calculus.rules import F5
from workbench.ir.nodes import Carry, Loop, Value
from workbench.passes import Context

INDEX = sympy.Symbol("i")


def count(loop: Loop) -> Expr:
    return sympy.Symbol("n") if loop.length is None else sympy.Integer(loop.length)


def together(items: Sequence[Expr]) -> Expr:
    return items[0] if len(items) == 1 else sympy.Tuple(*items)


def variable(carries: Sequence[Carry]) -> Expr:
    return together([symbol(carry.entry) for carry in carries])


def in_body(loop: Loop, value: Value, given: dict[Value, Expr] | None = None) -> Expr:
    """A value of the body, with each carry as its entry phi and each row as an element."""
    entries = {c.entry: LoopEntry(symbol(c.init), symbol(c.entry)) for c in loop.carries}
    rows = {row: Element(symbol(array if array.name else row), INDEX) for array, row in loop.reads}
    return Spelled.out(value, {**entries, **rows, **(given or {})})


def recurrence(loop: Loop, carries: Sequence[Carry], trips: Expr | None = None) -> Expr:
    steps = together([in_body(loop, carry.next) for carry in carries])
    return Recurrence(count(loop) if trips is None else trips, variable(carries), steps)


def record_exit(context: Context, loop: Loop, carries: Sequence[Carry], closed: Expr) -> None:
    """The closed form gives the initial value after no trips, so it can stand for the exit phi."""
    inits = together([symbol(carry.init) for carry in carries])
    before = Definition(variable(carries), LoopExit(inits, closed))
    context.rewrote(F5, loop, before, Definition(variable(carries), closed))
