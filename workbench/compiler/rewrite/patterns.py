"""Patterns over the IR, and the one matcher that finds them.

A pattern is written as a formula, such as `log(1 + exp(x))`. It may call any operation by its kind.
A name stands for any value, `|` separates alternatives, and `(name := ...)` names a part.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.compiler.ir.builder import Builder, unbroadcast
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import Value
from workbench.compiler.ir.table import TABLE, is_elementwise


class Form(NamedTuple):
    """An operation of this kind, which has at least these parameters."""

    kind: str
    operands: tuple["Pattern", ...]
    params: Mapping[str, Any] = {}
    #: The name that its result is bound to.
    name: str | None = None


#: A variable, a number, or the forms of which a value may have any. The first is the one to build.
Pattern = str | float | Iterable[Form]
Bindings = Mapping[str, Value]

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


def parsed(formula: str) -> Pattern:
    return _pattern(ast.parse(formula.strip(), mode="eval").body)


def _pattern(node: ast.expr) -> Pattern:
    match node:
        case ast.Name(name):
            return name
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -float(number)
    return _forms(node)


def _forms(node: ast.expr) -> list[Form]:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return [*_forms(left), *_forms(right)]
        case ast.NamedExpr(ast.Name(name), part):
            return [form._replace(name=name) for form in _forms(part)]
        case ast.UnaryOp(ast.USub(), operand):
            return [Form("neg", (_pattern(operand),))]
        case ast.BinOp(left, ast.Pow(), ast.Constant(int() as power)):
            base = _pattern(left)
            return [Form("integer_pow", (base,), {"y": power}), Form("pow", (base, float(power)))]
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            kind, both = _OPERATORS[type(operator)], (_pattern(left), _pattern(right))
            return [Form(kind, both), *[Form(kind, both[::-1])] * TABLE[kind].commutes]
        case ast.Call(ast.Name(kind), operands) if kind in TABLE:
            return [Form(kind, tuple(map(_pattern, operands)))]
    raise ValueError(f"a pattern cannot hold {ast.unparse(node)}, which is not an operation")


def matches(pattern: Pattern, value: Value, bound: Bindings) -> Iterator[Bindings]:
    """Each way to add to `bound` so that the pattern stands for `value`."""
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value:
            yield {**bound, pattern: value}
    elif isinstance(pattern, float):
        if (number := uniform(value)) is not None and number == number.dtype.type(pattern):
            yield bound
    elif (op := value.op) is not None:
        for form in pattern:
            if form.kind == op.kind and form.params.items() <= op.params.items():
                named = {**bound, form.name: value} if form.name else bound
                # A broadcast makes no difference to an elementwise operation.
                args = list(map(unbroadcast, op.args)) if is_elementwise(op) else op.args
                yield from _all_match(form.operands, args, named)


def _all_match(
    patterns: Sequence[Pattern], values: Sequence[Value], bound: Bindings
) -> Iterator[Bindings]:
    if patterns and values:
        for first in matches(patterns[0], values[0], bound):
            yield from _all_match(patterns[1:], values[1:], first)
    elif not patterns and not values:
        yield bound


def built(b: Builder, pattern: Pattern, bound: Bindings, dtype: Any) -> Value:
    """Append the operations of a pattern. Its numbers have this dtype."""
    if isinstance(pattern, str):
        return bound[pattern]
    if isinstance(pattern, float):
        return constant(pattern, dtype)
    kind, operands, params, _ = next(iter(pattern))
    return b.emit(kind, *(built(b, x, bound, dtype) for x in operands), **params)
