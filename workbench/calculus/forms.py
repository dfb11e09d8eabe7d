"""SymPy forms for what SymPy lacks: phi nodes, loops, and tensor operations."""

from typing import Any, ClassVar, NamedTuple

import sympy

from workbench.ir.nodes import Type, Value


class Variable(sympy.Dummy):
    """An IR value as a leaf. It prints under the name that the value has by then."""

    value: Value

    @classmethod
    def of(cls, value: Value) -> "Variable":
        variable: Variable = cls("v")
        variable.value = value
        return variable


class Form(sympy.Expr):
    """A node that SymPy leaves as it is. `text` and `tex` are format strings over its arguments."""

    is_commutative = True
    is_number = False
    text: ClassVar[str]
    tex: ClassVar[str]

    def _sympystr(self, printer: Any) -> str:
        return self.text.format(*map(printer._print, self.args))


class Phi(Form):
    """Phi(condition, a, b): a where the condition holds, and b elsewhere."""

    text = "φ[{0}]({1}, {2})"
    tex = r"\phi_{{{0}}}\left({1}, {2}\right)"


class LoopEntry(Form):
    text = "φL({0}, {1})"
    tex = r"\phi_L\left({0}, {1}\right)"


class LoopExit(Form):
    text = "φL'({0}, {1})"
    tex = r"\phi_{{L'}}\left({0}, {1}\right)"


class Recurrence(Form):
    """Recurrence(n, d, f): the statement d = f, inside a loop of n trips."""

    text = "{0} times: {1} = {2}"
    tex = r"\mathfrak{{L}}^{{{0}}}\; {1} = {2}"


class Definition(Form):
    text = "{0} = {1}"
    tex = "{0} = {1}"


class Iterated(Form):
    """Iterated(n, p): the loop's step, applied n times to p."""

    text = "step^[{0}]({1})"
    tex = r"\mathrm{{step}}^{{[{0}]}}\left({1}\right)"


class SumOver(Form):
    """SumOver(range, term)."""

    text = "Σ[{0}]({1})"
    tex = r"\sum_{{{0}}}\left({1}\right)"


class ProductOver(Form):
    text = "Π[{0}]({1})"
    tex = r"\prod_{{{0}}}\left({1}\right)"


class TripsBefore(Form):
    text = "trips({0})"
    tex = r"\operatorname{{trips}}\left({0}\right)"


class Below(Form):
    text = "{0} < {1}"
    tex = "{0} < {1}"


class Element(Form):
    text = "{0}[{1}]"
    tex = r"{{{0}}}\left[{1}\right]"


class Slope(Form):
    text = "∂[{1}] {0}"
    tex = r"\partial_{{{1}}}\, {0}"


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
    """Operation(tag, *operands): any IR operation that is not one of SymPy's own functions."""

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
