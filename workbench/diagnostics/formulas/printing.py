"""A derivation's formulas as LaTeX, and as text that is Python."""

import re
from collections.abc import Mapping
from typing import Any

import sympy
from sympy import Expr, S, Symbol
from sympy.printing.latex import LatexPrinter, translate
from sympy.printing.str import StrPrinter

from workbench.diagnostics.formulas import terms
from workbench.diagnostics.formulas.terms import Binder, Where, element, parts_of

_WORDS = {terms.Total: "sum", terms.Factors: "prod", terms.Largest: "max"}


def _in_order(x: Expr) -> list[Expr]:
    """As in 1 + r, q - 1 and i + 1."""

    def rank(term: Expr) -> tuple[bool, bool]:
        is_negative = term.could_extract_minus_sign()
        return is_negative, term.is_number == bool(is_negative or x.is_integer)

    return sorted(x.as_ordered_terms(), key=rank)


def _digits(x: Any) -> str:
    return f"{float(x):.12g}"


class Text(StrPrinter):
    def _as_ordered_terms(self, x: Expr, order: Any = None) -> list[Expr]:
        return _in_order(x)

    def _print_Float(self, x: Any) -> str:
        return _digits(x)

    def _print_Binder(self, x: Binder) -> str:
        term, index, start, stop = map(self._print, x.args)
        values = f"range({f'{start}, ' * (start != '0')}{stop})"
        if not isinstance(x, terms.First):
            return f"{_WORDS[type(x)]}({term} for {index} in {values})"
        if x.args[3] is S.Infinity:
            return f"next({index} for {index} in count() if {term})"
        return f"next(({index} for {index} in {values} if {term}), {stop})"

    def _print_Where(self, x: Where) -> str:
        return "({1} if {0} else {2})".format(*map(self._print, x.args))

    def _print_Larger(self, x: Any) -> str:
        return f"{x.picks.__name__.lower()}({self.stringify(x.args, ', ')})"

    _print_Smaller = _print_Larger

    def _print_Held(self, x: Expr) -> str:
        return f"stop_gradient({self._print(x.args[0])})"

    def _print_KroneckerDelta(self, x: Expr) -> str:
        return "({} == {})".format(*map(self._print, x.args))

    def _print_Iterated(self, x: Expr) -> str:
        return "(matrix_power({}, {}) @ {})[{}]".format(*map(self._print, x.args))

    def _print_Relational(self, x: Any) -> str:
        x = x.reversed if x.lhs.is_number else x
        return f"{self._print(x.lhs)} {x.rel_op} {self._print(x.rhs)}"

    def _print_And(self, x: Any) -> str:
        return f"({f' {type(x).__name__.lower()} '.join(map(self._print, x.args))})"

    _print_Or = _print_And

    def _print_Not(self, x: Any) -> str:
        return f"(not {self._print(x.args[0])})"


class Latex(LatexPrinter):
    """`changes` has the symbol that each derivative is of. `versions` is as in `Steps`."""

    def __init__(
        self,
        versions: Mapping[str, tuple[str, int]],
        changes: Mapping[Symbol, Symbol] = {},
        by: Expr = S.Zero,
    ) -> None:
        super().__init__({"mul_symbol": r" \cdot "})
        self._versions, self._changes, self._by = versions, changes, by

    def _as_ordered_terms(self, x: Expr, order: Any = None) -> list[Expr]:
        return _in_order(x)

    def _print_Float(self, x: Any) -> str:
        digits, _, exponent = _digits(x).partition("e")
        return rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits

    def _print_Symbol(self, x: Expr, style: str = "plain") -> str:
        symbol, indices = parts_of(x)
        if symbol in self._changes:
            extra = sum(k.is_Symbol for k in parts_of(self._by)[1])
            own, by = indices[: len(indices) - extra], self._by
            by = element(parts_of(by)[0], indices[len(own) :]) if extra else by
            over = map(self._print, (element(self._changes[symbol], own), by))
            return r"\frac{{\partial {}}}{{\partial {}}}".format(*over)
        name, version = self._versions.get(symbol.name, (symbol.name, 0))
        stem = re.sub(r"(_\d+)+$", "", name) or name
        below = [*name[len(stem) :].split("_")[1:], *map(self._print, indices)]
        if len(stem) > 1:
            is_greek = stem.isalpha() and translate(stem) == f"\\{stem}"
            stem = f"\\{stem}" if is_greek else r"\mathit{" + stem.replace("_", r"\_") + "}"
        stem += "'" * version if version <= 2 else f"^{{({version + 1})}}"
        text = stem + f"_{{{','.join(below)}}}" * bool(below)
        return f"{{{text}}}" if version else text

    _print_Element = _print_Symbol

    def _print_Binder(self, x: Binder) -> str:
        term, index, start, stop = map(self._print, x.args)
        if isinstance(x, terms.First):
            last = rf"{index} = {stop} \text{{ or }} " * (x.args[3] is not S.Infinity)
            return rf"\min \left\{{{index} : {last}{term}\right\}}"
        term = rf"\left({term}\right)" if x.args[0].is_Add else term
        values = rf"{start} \le " * (start != "0") + f"{index} < {stop}"
        return rf"\{_WORDS[type(x)]}_{{{values}}} {term}"

    def _needs_mul_brackets(self, x: Expr, first: bool = False, last: bool = False) -> bool:
        if isinstance(x, Binder | Where):
            return isinstance(x, Binder) and not last
        return bool(super()._needs_mul_brackets(x, first, last))

    def _print_Pow(self, x: Any) -> str:
        if isinstance(x.base, Binder) and not x.exp.could_extract_minus_sign():
            return rf"\left({self._print(x.base)}\right)^{{{self._print(x.exp)}}}"
        return str(super()._print_Pow(x))

    def _print_Where(self, x: Any, exp: str | None = None) -> str:
        rows = []
        while isinstance(x, Where):
            rows.append(rf"{self._print(x.args[1])} & \text{{if }} {self._print(x.args[0])}")
            x = x.args[2]
        cases = r" \\ ".join([*rows, rf"{self._print(x)} & \text{{otherwise}}"])
        text = rf"\left\{{\begin{{array}}{{ll}} {cases} \end{{array}}\right\}}"
        return text if exp is None else f"{text}^{{{exp}}}"

    def _print_ExpBase(self, x: Expr, exp: str | None = None) -> str:
        """A variable may have the name e."""
        text = rf"\exp\left({self._print(x.args[0])}\right)"
        return text if exp is None else f"{text}^{{{exp}}}"

    def _print_Exp1(self, x: Expr) -> str:
        return r"\exp(1)"

    def _print_Iterated(self, x: Any) -> str:
        matrix, vector = (self._print(sympy.Matrix(own)) for own in x.args[::2])
        return rf"\left({matrix}^{{{self._print(x.args[1])}}} {vector}\right)_{{{x.args[3]}}}"

    def _print_Relational(self, x: Any) -> str:
        return str(super()._print_Relational(x.reversed if x.lhs.is_number else x))

    def _print_Larger(self, x: Any, exp: str | None = None) -> str:
        text = r"\{}\left({}, {}\right)".format(x.picks.__name__.lower(), *map(self._print, x.args))
        return text if exp is None else f"{text}^{{{exp}}}"

    _print_Smaller = _print_Larger

    def _print_Held(self, x: Expr, exp: str | None = None) -> str:
        text = rf"\operatorname{{stop\_gradient}}\left({self._print(x.args[0])}\right)"
        return text if exp is None else f"{text}^{{{exp}}}"

    def _print_KroneckerDelta(self, x: Expr, exp: str | None = None) -> str:
        return r"\left[{} = {}\right]".format(*map(self._print, x.args))
