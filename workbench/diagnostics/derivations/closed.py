"""A closed loop's formula, as the table of operations states it, in SymPy."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr, S, Symbol

from workbench.compiler.calculus.formula import Formula
from workbench.compiler.calculus.ordinary import MEANINGS
from workbench.compiler.ir.nodes import Op, Shape
from workbench.compiler.ir.table import definition
from workbench.diagnostics.derivations.symbols import Symbols, shaped


class Product(sympy.Product):
    """SymPy's own cannot go through `lambdify`."""

    def _pythoncode(self, printer: Any) -> str:
        (index, first, last), reduce = self.limits[0], printer._module_format("functools.reduce")
        term, first, last = map(printer._print, (self.function, first, last))
        terms = f"({term} for {index} in range({first}, {last} + 1))"
        return f"{reduce}(lambda a, b: a * b, {terms}, 1)"

    _numpycode = _jaxcode = _pythoncode


class Stating:
    """Reads the formulas of one call of the runtime. A name is looked up in the `scope`."""

    def __init__(self, op: Op, symbols: Symbols, constants: dict[Symbol, np.ndarray]) -> None:
        self._op, self._symbols, self._constants = op, symbols, constants
        self._shapes = dict(zip(definition(op).operands, (x.shape for x in op.args), strict=True))

    def __call__(self, formula: Formula, scope: Mapping[str, Any]) -> Any:
        head, args, data = formula
        if head in ("name", "number"):
            return scope[data] if head == "name" else S(data)
        if head == "where":
            for name, body in (x.args for x in args[1:]):
                scope = {**scope, name.data: self(body, scope)}
            return self(args[0], scope)
        if head == "len":
            return S(self._shapes[args[0].data][0])
        if head.endswith("_over"):
            return self._over(head, args, scope)
        operands = [self(x, scope) for x in args]
        if head == "element":
            return self._row(self._shapes[args[0].data.removeprefix("d_")], *operands)
        return (
            self._of_matrix(head, *operands)
            if head in ("times", "power")
            else MEANINGS[head](*operands)
        )

    def _over(self, head: str, args: tuple[Formula, ...], scope: Mapping[str, Any]) -> Any:
        name, first, limit = args[0].data, self(args[1], scope), self(args[2], scope)
        index = self._symbols.named((head == "list_over" and self._op, name), name)
        term = self(args[3], {**scope, name: index})
        if head == "list_over":
            others = (1,) * (len(self._op.results[0].shape) - 1)
            self._constants[index] = np.arange(int(first), int(limit)).reshape(-1, *others)
            return term
        if head == "prod_over":
            return Product(term, (index, first, limit - 1))
        return sympy.Sum(term, (index, first, limit - 1)) if term != 0 else term

    def _row(self, shape: Shape, array: Expr, index: Expr) -> Any:
        def row(x: Any, k: int) -> Any:
            return shaped(x, shape)[k]

        own = self._symbols.function(
            ("row", shape), "row", r"\operatorname{row}\left(#all\right)", row
        )
        return array if array.is_number else own(array, index)

    def _of_matrix(self, head: str, a: Expr, b: Expr) -> Any:
        size = self._shapes["p"][-1]
        if head == "power":
            latex = r"\operatorname{matrix\_power}\left(#all\right)"
            return self._symbols.function((head, size), head, latex, partial(_power, size))(a, b)
        own = self._symbols.function((head, size), head, r"#1 \, #2", partial(_times, size))
        return S.Zero if 0 in (a, b) else own(a, b)


def _ending_in(x: Any, *sizes: int) -> np.ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(np.shape(x), sizes))


def _power(size: int, a: Any, n: Any) -> Any:
    return np.linalg.matrix_power(_ending_in(a, size, size), int(n))


def _times(size: int, a: Any, x: Any) -> Any:
    return np.einsum("...ij,...j->...i", _ending_in(a, size, size), _ending_in(x, size))
