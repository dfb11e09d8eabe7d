"""Building SymPy expressions as typed DAGs, exactly as given.

SymPy's constructors reorder sums, distribute factors and split exponentials. In floating point
that loses digits and can overflow, so nothing here is evaluated: every change is a named rule.
Equal expressions are one object, which keeps comparing and hashing them constant-time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Add, Expr, Mul, Pow, S

from workbench.compiler.calculus.forms import Operation, Phi, Signature, Tag, Variable, children
from workbench.compiler.ir.nodes import Shape, Source, Type, Value
from workbench.compiler.ir.table import TABLE, Derivative


class Facts(NamedTuple):
    """What is known of an expression. One made of numbers alone has no dtype of its own."""

    shape: Shape
    dtype: Any
    active: bool


_NUMBER = Facts((), None, False)


class Terms:
    """The expressions of one segment."""

    def __init__(self) -> None:
        self._shared: dict[tuple[Any, ...], Expr] = {}
        self._facts: dict[Expr, Facts] = {}
        #: The IR value that an expression was elevated from, for printing.
        self.origins: dict[Expr, Value] = {}
        #: The user's line for each expression: the `source` at the time that it was first made.
        self.sources: dict[Expr, Source | None] = {}
        self.source: Source | None = None

    def work_on(self, expr: Expr) -> None:
        """Give what is built next, such as a derivative, the source line of `expr`."""
        self.source = self.sources.get(expr, self.source)

    def facts(self, expr: Expr) -> Facts:
        return _NUMBER if expr.is_Number else self._facts[expr]

    def size(self, expr: Expr) -> int:
        return math.prod(self.facts(expr).shape)

    def variable(self, value: Value) -> Expr:
        if (Variable, value) not in self._shared:
            leaf = self._shared[Variable, value] = Variable.of(value)
            self._facts[leaf] = Facts(value.shape, value.dtype, value.active)
        return self._shared[Variable, value]

    def number(self, x: float) -> Expr:
        exact = sympy.Integer(int(x)) if x == int(x) and abs(x) < 2**24 else sympy.Float(x)
        return self._shared.setdefault((float, x), exact)

    def make(self, head: Any, *args: Expr) -> Expr:
        """`head(*args)`, for Add, Mul, Pow or Phi."""
        key = (head, *args)
        if key not in self._shared:
            expr = self._shared[key] = Phi(*args) if head is Phi else head(*args, evaluate=False)
            values = [self.facts(arg) for arg in (args[1:] if head is Phi else args)]
            dtype = next((f.dtype for f in values if f.dtype is not None), None)
            self._facts[expr] = Facts(self._joint_shape(args), dtype, any(f.active for f in values))
            self.sources[expr] = self.source
        return self._shared[key]

    def operation(self, signature: Signature, *operands: Expr) -> Expr:
        key = (signature, *operands)
        if key not in self._shared:
            expr = self._shared[key] = Operation(Tag(signature), *operands)
            self.sources[expr] = self.source
            entry, result = TABLE[signature.kind], signature.result
            active = any(self.facts(operand).active for operand in operands)
            shape = self._joint_shape(operands) if entry.elementwise else result.shape
            self._facts[expr] = Facts(
                shape,
                result.dtype,
                active and entry.partials is not Derivative.ZERO and result.is_float,
            )
        return self._shared[key]

    def call(self, kind: str, *operands: Expr, dtype: Any = None) -> Expr:
        """An elementwise IR operation on operands of one dtype. `dtype` is that of bare numbers."""
        dtype = next((f.dtype for f in map(self.facts, operands) if f.dtype is not None), dtype)
        types, infer = (Type((), dtype),) * len(operands), TABLE[kind].infer
        assert infer is not None
        return self.operation(Signature(kind, (), types, infer(*types)), *operands)

    def rebuilt(self, expr: Expr, operands: Sequence[Expr]) -> Expr:
        """The same node over other children."""
        if isinstance(expr, Operation):
            return self.operation(expr.signature, *operands)
        return self.make(expr.func, *operands)

    def add(self, a: Expr, b: Expr) -> Expr:
        return self.make(Add, a, b)

    def mul(self, a: Expr, b: Expr) -> Expr:
        return self.make(Mul, a, b)

    def neg(self, a: Expr) -> Expr:
        return self.mul(S.NegativeOne, a)

    def inverse(self, a: Expr) -> Expr:
        return self.make(Pow, a, S.NegativeOne)

    def phi(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return self.make(Phi, condition, a, b)

    def _joint_shape(self, args: Sequence[Expr]) -> Shape:
        shapes = {self.facts(arg).shape for arg in args} - {()}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def is_inverse(expr: Expr) -> bool:
    return bool(expr.is_Pow and expr.args[1] is S.NegativeOne)


def is_negation(expr: Expr) -> bool:
    return bool(expr.is_Mul and expr.args[0] is S.NegativeOne)


def postorder(
    roots: Iterable[Expr], below: Callable[[Expr], Iterable[Expr]] = children
) -> Iterator[Expr]:
    """Each node of a DAG once, after all that is `below` it. Depth costs no recursion."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(list(below(expr))))
