"""SymPy forms for what SymPy lacks: phi nodes, and the IR's values and operations."""

from typing import Any, NamedTuple

import sympy

from workbench.compiler.ir.nodes import Type, Value


class Variable(sympy.Dummy):
    """An IR value as a leaf. It prints under the name that the value has by then."""

    value: Value

    @classmethod
    def of(cls, value: Value) -> "Variable":
        variable: Variable = cls("v")
        variable.value = value
        return variable


class Form(sympy.Expr):
    """A node that SymPy leaves as it is."""

    is_commutative = True
    is_number = False


class Phi(Form):
    """Phi(condition, a, b): a where the condition holds, and b elsewhere."""


class Signature(NamedTuple):
    kind: str
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Type, ...]
    result: Type


class Tag(sympy.Atom):
    """Says which IR operation an `Operation` is."""

    signature: Signature

    def __new__(cls, signature: Signature) -> "Tag":
        tag: Tag = super().__new__(cls)
        tag.signature = signature
        return tag

    def _hashable_content(self) -> tuple[Signature]:
        return (self.signature,)


class Operation(Form):
    """Operation(tag, *operands): any IR operation but a sum, a product, a power or a phi."""

    @property
    def signature(self) -> Signature:
        signature: Signature = self.args[0].signature
        return signature

    @property
    def kind(self) -> str:
        return self.signature.kind

    @property
    def operands(self) -> tuple[sympy.Expr, ...]:
        return tuple(self.args[1:])

    def _sympystr(self, printer: Any) -> str:
        return f"{self.kind}({', '.join(map(printer._print, self.operands))})"


def children(expr: sympy.Expr) -> tuple[sympy.Expr, ...]:
    return expr.operands if isinstance(expr, Operation) else tuple(expr.args)


def is_operation(expr: sympy.Expr, kind: str) -> bool:
    return isinstance(expr, Operation) and expr.kind == kind
