"""Between IR operations and SymPy expressions, in both directions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
from sympy import Expr, Pow, S

from workbench.compiler.calculus.forms import Operation, Phi, Signature, Variable, children
from workbench.compiler.calculus.terms import Terms, is_inverse, is_negation, postorder
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, foldable
from workbench.compiler.ir.expressions import literal
from workbench.compiler.ir.nodes import Op, Type, Value
from workbench.compiler.ir.table import TABLE, is_elementwise

_ROOTS = {"sqrt": S.Half, "rsqrt": -S.Half}
_LARGEST_INTEGER_POWER = 64


def leaf(terms: Terms, value: Value) -> Expr:
    """An ordinary number as one, and all else as a variable. SymPy has no -0.0, nor IEEE's inf."""
    if foldable(value) and not value.shape and value.type.is_float:
        x = float(value.const)
        if math.isfinite(x) and (x or math.copysign(1, x) > 0):
            return terms.number(float(literal(value.const[()])))
    return terms.variable(value)


def elevate(terms: Terms, ops: Iterable[Op]) -> dict[Value, Expr]:
    """The expression for the result of each operation, in the values that none of them defines."""
    found: dict[Value, Expr] = {}
    for op in ops:
        terms.source = op.source
        args = [found[arg] if arg in found else leaf(terms, arg) for arg in op.args]
        found[op.result] = elevated(terms, op, args)
        terms.origins.setdefault(found[op.result], op.result)
    return found


def elevated(terms: Terms, op: Op, args: Sequence[Expr]) -> Expr:
    if (
        op.result.type.is_float
        and (term := _in_algebra(terms, op.kind, args, op.params)) is not None
    ):
        return term
    types = [x.type.with_shape(()) if is_elementwise(op) else x.type for x in (*op.args, op.result)]
    signature = Signature(op.kind, tuple(sorted(op.params.items())), tuple(types[:-1]), types[-1])
    return terms.operation(signature, *args)


def applied(terms: Terms, kind: str, args: Sequence[Expr], dtype: Any) -> Expr:
    """An elementwise operation on floats of this dtype."""
    term = _in_algebra(terms, kind, args, {})
    return terms.call(kind, *args, dtype=dtype) if term is None else term


def _in_algebra(
    terms: Terms, kind: str, args: Sequence[Expr], params: Mapping[str, Any]
) -> Expr | None:
    """The operation as a sum, product, power or phi, which are what the rules rewrite."""
    match kind, *args:
        case "add", a, b:
            return terms.add(a, b)
        case "sub", a, b:
            return terms.add(a, terms.neg(b))
        case "neg", x:
            return terms.neg(x)
        case "mul", a, b:
            return terms.mul(b, a) if args[1].is_Number else terms.mul(a, b)
        case "div", a, b:
            return terms.inverse(b) if a is S.One else terms.mul(a, terms.inverse(b))
        case "integer_pow", x:
            return terms.make(Pow, x, sympy.Integer(params["y"]))
        case "pow", a, b:
            return terms.make(Pow, a, S.Half if b == terms.number(0.5) else b)
        case "sqrt" | "rsqrt", x:
            return terms.make(Pow, x, _ROOTS[kind])
        case "select", taken, a, b:
            return terms.phi(taken, a, b)
    return None


def as_operation(expr: Expr) -> tuple[str, tuple[Expr, ...], dict[str, Any]]:
    """The kind, operands and parameters of the one operation that computes a term."""
    if isinstance(expr, Operation):
        return expr.kind, expr.operands, dict(expr.signature.params)
    operands = machine_operands(expr)
    if isinstance(expr, Phi):
        return "select", operands, {}
    if expr.is_Add:
        return "sub" if is_negation(expr.args[1]) else "add", operands, {}
    if expr.is_Mul and is_inverse(expr.args[1]):
        return "div", operands, {}
    if expr.is_Mul:
        return ("neg", operands[1:], {}) if is_negation(expr) else ("mul", operands, {})
    base, exponent = operands
    for kind, root in _ROOTS.items():
        if exponent == root:
            return kind, (base,), {}
    if exponent is S.NegativeOne:
        return "div", (S.One, base), {}
    if exponent.is_Integer and abs(exponent) <= _LARGEST_INTEGER_POWER:
        return "integer_pow", (base,), {"y": int(exponent)}
    return "pow", operands, {}


class Lowering:
    """Appends the operations for expressions to a builder, each shared node once."""

    def __init__(self, terms: Terms, builder: Builder, leaves: dict[Expr, Value]) -> None:
        self.terms, self.b = terms, builder
        self._values = dict(leaves)

    def __call__(self, expr: Expr, type: Type) -> Value:
        for node in postorder([expr], lambda e: () if e in self._values else machine_operands(e)):
            dtype = self.terms.facts(node).dtype
            if node not in self._values and dtype is not None:
                origin = self.terms.origins.get(node)
                self.b.source = self.terms.sources.get(node) or self.b.source
                value = self._values[node] = self._lowered(node, dtype)
                if origin:
                    value.adopt_name(origin.name)
        return self.b.broadcast(self._value(expr, type.dtype), type.shape)

    def _value(self, expr: Expr, dtype: Any) -> Value:
        """What is made of numbers alone takes its dtype from where it is used."""
        return self._values.get(expr) or self._lowered(expr, dtype)

    def _lowered(self, expr: Expr, dtype: Any) -> Value:
        b = self.b
        if expr.is_Number:
            return constant(float(expr), dtype)
        if isinstance(expr, Variable):
            return expr.value
        if isinstance(expr, Operation):
            kind, params, types, _ = expr.signature
            pairs = list(zip(expr.operands, types, strict=True))
            args = [self._value(operand, type.dtype) for operand, type in pairs]
            if not TABLE[kind].elementwise:
                args = [b.broadcast(arg, type.shape) for arg, type in zip(args, types, strict=True)]
            return b.emit(kind, *args, **dict(params))
        kind, operands, own = as_operation(expr)
        return b.emit(kind, *(self._value(operand, dtype) for operand in operands), **own)


def machine_operands(expr: Expr) -> tuple[Expr, ...]:
    """The children, with a - b and a / b as one operation each."""
    if expr.is_Add and is_negation(expr.args[1]):
        return expr.args[0], expr.args[1].args[1]
    if expr.is_Mul and is_inverse(expr.args[1]):
        return expr.args[0], expr.args[1].args[0]
    return children(expr)
