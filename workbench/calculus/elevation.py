"""Between IR operations and SymPy expressions, in both directions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
from sympy import Expr, Pow, S

from workbench.calculus.forms import Operation, Phi, Signature, Variable, children
from workbench.calculus.terms import Terms, is_inverse, is_negation, postorder
from workbench.ir.builder import Builder
from workbench.ir.constants import constant, foldable
from workbench.ir.expressions import literal
from workbench.ir.nodes import Op, Type, Value
from workbench.ir.ops import SPECS

FUNCTIONS = {
    **{
        kind: getattr(sympy, kind)
        for kind in "exp log sin cos tan sinh cosh tanh atan erf erfc".split()
    },
    "abs": sympy.Abs,
}
_KINDS = {function: kind for kind, function in FUNCTIONS.items()}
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
        args = [found[arg] if arg in found else leaf(terms, arg) for arg in op.args]
        found[op.result] = elevated(terms, op, args)
        terms.origins.setdefault(found[op.result], op.result)
    return found


def elevated(terms: Terms, op: Op, args: Sequence[Expr]) -> Expr:
    kind, x = op.kind, args[0] if args else None
    if op.result.type.is_float:
        if kind in FUNCTIONS:
            return terms.make(FUNCTIONS[kind], x)
        if kind in _ROOTS:
            return terms.make(Pow, x, _ROOTS[kind])
        match kind:
            case "add":
                return terms.add(x, args[1])
            case "sub":
                return terms.add(x, terms.neg(args[1]))
            case "neg":
                return terms.neg(x)
            case "mul":
                return terms.mul(*(args[::-1] if args[1].is_Number else args))
            case "div":
                return (
                    terms.inverse(args[1]) if x is S.One else terms.mul(x, terms.inverse(args[1]))
                )
            case "integer_pow":
                return terms.make(Pow, x, sympy.Integer(op.params["y"]))
            case "pow":
                return terms.make(Pow, x, S.Half if args[1] == terms.number(0.5) else args[1])
            case "select":
                return terms.phi(*args)
    params = tuple(sorted(op.params.items()))
    signature = Signature(kind, params, tuple(arg.type for arg in op.args), op.result.type)
    return terms.operation(signature, *args)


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
                self.b.source = origin.op.source if origin and origin.op else self.b.source
                value = self._values[node] = self._lowered(node, dtype)
                if origin and value.name is None and not value.is_const:
                    value.name = origin.name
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
            if not SPECS[kind].elementwise:
                args = [b.broadcast(arg, type.shape) for arg, type in zip(args, types, strict=True)]
            return b.emit(kind, *args, **dict(params))
        args = [self._value(operand, dtype) for operand in machine_operands(expr)]
        if isinstance(expr, Phi):
            return b.emit("select", *args)
        if expr.is_Add:
            return b.emit("sub" if is_negation(expr.args[1]) else "add", *args)
        if expr.is_Mul:
            return b.emit("div" if is_inverse(expr.args[1]) else "mul", *args)
        if expr.is_Pow:
            return self._power(args[0], args[1], expr.args[1])
        return b.emit(_KINDS[expr.func], *args)

    def _power(self, base: Value, exponent: Value, exact: Expr) -> Value:
        for kind, root in _ROOTS.items():
            if exact == root:
                return self.b.emit(kind, base)
        if exact is S.NegativeOne:
            return self.b.emit("div", 1, base)
        if exact.is_Integer and abs(exact) <= _LARGEST_INTEGER_POWER:
            return self.b.emit("integer_pow", base, y=int(exact))
        return self.b.emit("pow", base, exponent)


def machine_operands(expr: Expr) -> tuple[Expr, ...]:
    """The children, with a - b and a / b as one operation each."""
    if expr.is_Add and is_negation(expr.args[1]):
        return expr.args[0], expr.args[1].args[1]
    if expr.is_Mul and is_inverse(expr.args[1]):
        return expr.args[0], expr.args[1].args[0]
    return children(expr)
