"""SymPy's symbols for a program's values, and its functions for the operations that SymPy lacks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import sympy
from sympy import Symbol
from sympy.logic.boolalg import Boolean
from sympy.printing.precedence import PRECEDENCE

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.expressions import literal
from workbench.compiler.ir.names import Names, spoken
from workbench.compiler.ir.nodes import Op, Shape, Value

_PRODUCT = PRECEDENCE["Mul"]


class Symbols:
    """One program's symbols, so that the result of one piece is the input of another."""

    def __init__(self, same: Mapping[Value, Value]) -> None:
        self._names, self._same, self._x64 = Names(), same, jax.enable_x64.value
        self._given: dict[Any, Symbol] = {}
        self._functions: dict[Any, Any] = {}

    def of(self, value: Value) -> Symbol:
        while value in self._same:
            value = self._same[value]
        return self.named(value, "const" if value.is_const else value.name or "t")

    def tangent(self, value: Value) -> Symbol:
        return self.named(own := self.of(value), f"d_{own}")

    def named(self, key: Any, wanted: str) -> Symbol:
        if key not in self._given:
            self._given[key] = Symbol(self._names.fresh(wanted))
        return self._given[key]

    def function(
        self, key: Any, name: str, latex: str, run: Callable[..., Any], *, is_test: bool = False
    ) -> Any:
        """One that `lambdify` can run. `latex` has `#1`, `#2` or `#all` for its arguments."""

        def shown(call: Any, printer: Any, exp: str | None = None) -> str:
            args = [printer._print(x) for x in call.args]
            text = latex.replace("#all", ", ".join(args))
            for k, x in enumerate(call.args[:2], 1):
                text = text.replace(f"#{k}", printer.parenthesize(x, _PRODUCT, strict=k == 2))
            return text if exp is None else rf"\left({text}\right)^{{{exp}}}"

        if key not in self._functions:
            bases = (sympy.Function, Boolean) if is_test else (sympy.Function,)
            own = {"_imp_": staticmethod(run), "_latex": shown}
            self._functions[key] = type(self._names.fresh(f"array_{name}"), bases, own)
        return self._functions[key]

    def operation(self, op: Op) -> Any:
        key = op.kind, repr(op.params), tuple(x.type for x in op.args)
        run = partial(_run, op, self._x64)
        return self.function(key, spoken(op), _latex(op), run, is_test=op.result.dtype == bool)


def number(x: Any) -> Any:
    if x.dtype == bool:
        return sympy.S(bool(x))
    if not np.isfinite(value := float(x)):
        return sympy.S(value)
    return (
        sympy.Integer(int(x)) if value == int(x) and abs(value) < 2**53 else sympy.Float(literal(x))
    )


def shaped(x: Any, shape: Shape) -> np.ndarray:
    """A formula leaves out broadcasts, and axes of one element in front."""
    x = np.asarray(x)
    return np.broadcast_to(x.reshape(x.shape[max(0, x.ndim - len(shape)) :]), shape)


def _run(op: Op, x64: bool, *args: Any) -> np.ndarray:
    b, params = Builder(verbatim=True), [Value(x.type) for x in op.args]
    result = b.emit(op.kind, *params, **op.params)
    given = (shaped(x, own.shape).astype(own.dtype) for x, own in zip(args, params, strict=True))
    with jax.enable_x64(x64):
        return np.asarray(as_function(b.ops, params, [result])(*map(jax.numpy.asarray, given))[0])


def _latex(op: Op) -> str:
    if op.kind == "slice":
        spans = zip(*(op.params[key] for key in ("starts", "limits", "strides")), strict=True)
        parts = (str(a) if b == a + 1 else f"{a}:{b}" + f":{k}" * (k > 1) for a, b, k in spans)
        return f"#1[{', '.join(parts)}]"
    if op.kind == "sum" and not op.result.shape:
        return r"\sum\left(#all\right)"
    own = ", ".join(str(x) for key, x in op.params.items() if key != "exact").replace(",)", ")")
    name, own = (x.replace("_", r"\_") for x in (spoken(op), own))
    return (
        rf"\operatorname{{{name}}}" + rf"_{{\mathrm{{{own}}}}}" * bool(own) + r"\left(#all\right)"
    )
