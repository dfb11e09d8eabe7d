"""Each piece's derivative as ordinary SymPy, read off the code that runs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy import Expr, Symbol

from workbench.compiler.calculus.formula import parsed
from workbench.compiler.calculus.ordinary import STABLE_MEANINGS
from workbench.compiler.calculus.sides import Pushed, Stated
from workbench.compiler.calculus.terms import postorder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Branch, Op, Value
from workbench.compiler.ir.table import definition, is_native
from workbench.compiler.rewrite.records import Record
from workbench.diagnostics.derivations.closed import Stating
from workbench.diagnostics.derivations.symbols import Symbols, number

#: SymPy walks an expression as a tree, so a part that is larger than this gets a name. For a
#: reader, one that is used twice gets a name from the second size.
_LARGEST, _LARGEST_SHOWN, _LARGEST_REPEATED = 3000, 40, 6


@dataclass(frozen=True)
class _Formulas:
    where: dict[Symbol, Expr]
    values: dict[Symbol, Expr]
    tangents: dict[Symbol, Expr]
    constants: dict[Symbol, np.ndarray]


class Derivative:
    """The derivative of a segment or of a closed loop. `d_x` is a small change in `x`.

    A symbol may be an array, and then arithmetic is elementwise. An operation that SymPy lacks,
    such as a sum along an axis, is a function that `sympy.lambdify` can run.
    """

    def __init__(self, side: Pushed | Stated, line: int | None, symbols: Symbols) -> None:
        self._side, self._symbols = side, symbols
        self.kind = "segment" if isinstance(side, Pushed) else "closed loop"
        #: The source line on which it ends.
        self.line = line
        if isinstance(side, Pushed):
            given, results = side.push.inputs, side.push.outputs
        else:
            given, results = side.op.args, side.op.results[:1]
        self._ahead, given = _on_data_alone(given)
        #: Each symbol that it starts from, with the symbol of its change if it is differentiated.
        self.inputs = {symbols.of(x): symbols.tangent(x) if x.active else None for x in given}
        self._changes = {symbols.of(x): symbols.tangent(x) for x in results if x.active}

    @property
    def values(self) -> dict[Symbol, Expr]:
        """What it computes."""
        return self._whole.values

    @property
    def tangents(self) -> dict[Symbol, Expr]:
        """The change in each result."""
        return self._whole.tangents

    @property
    def where(self) -> dict[Symbol, Expr]:
        """In order, the parts that are too large to be written out in those. It is seldom used."""
        return self._whole.where

    @property
    def constants(self) -> dict[Symbol, np.ndarray]:
        return self._whole.constants

    def slope(self, result: Symbol | str, by: Symbol | str) -> Expr:
        """The partial derivative, where each element of `result` depends on one of `by`."""
        change, seed = self._changes.get(Symbol(str(result))), self.inputs.get(Symbol(str(by)))
        if change is None or seed is None:
            varied = [x for x, own in self.inputs.items() if own is not None]
            raise ValueError(
                f"it has the slopes of {list(self._changes)} by {varied}, and no others"
            )
        slope = self.tangents[change].diff(seed)
        if self.where or slope.has(sympy.Derivative, sympy.Subs):
            raise ValueError(
                f"{result} is no elementwise formula in {by}, so use tangents[{change}]"
            )
        return slope

    @cached_property
    def latex(self) -> str:
        """An `aligned` environment, in which long and repeated parts have names."""
        shown = self._formulas(is_shown=True)
        lines = (
            f"{sympy.latex(name)} &= {sympy.latex(expr, mul_symbol='dot')}"
            for name, expr in (shown.where | shown.values | shown.tangents).items()
        )
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"

    def __repr__(self) -> str:
        shown = self._formulas(is_shown=True)
        lines = (f"  {x} = {y}" for x, y in (shown.where | shown.values | shown.tangents).items())
        return "\n".join([f"The {self.kind} that ends on line {self.line}:", *lines])

    @cached_property
    def _whole(self) -> _Formulas:
        return self._formulas(is_shown=False)

    def _formulas(self, *, is_shown: bool) -> _Formulas:
        reader = _Reader(self._symbols, is_shown=is_shown)
        reader.read(self._ahead, {}, ())
        side = self._side
        return reader.closed(side.op) if isinstance(side, Stated) else reader.segment(side)


def _is_check(value: Value) -> bool:
    """Whether it says that a closed form can be trusted. A formula is for when it can."""
    is_runtime = value.op is not None and (definition(value.op).code or "").startswith("rt.")
    return is_runtime and value.dtype == bool


def _on_data_alone(values: Sequence[Value]) -> tuple[list[Op], list[Value]]:
    """What leads to these with no derivative, and so is in no piece; and what that starts from."""

    def below(x: Any) -> Sequence[Any]:
        return x.op.args if x.op and is_native(x.op) and not (x.active or _is_check(x)) else ()

    reached: list[Any] = list(postorder(values, below))
    leaves = [x for x in reached if not (below(x) or x.is_const or _is_check(x))]
    return [x.op for x in reached if below(x)], leaves


class _Reader:
    def __init__(self, symbols: Symbols, *, is_shown: bool) -> None:
        self._symbols, self._found, self._is_shown = symbols, _Formulas({}, {}, {}, {}), is_shown
        self._exprs: dict[Value, Any] = {}

    def _leaf(self, value: Value) -> Any:
        if value in self._exprs:
            return self._exprs[value]
        if (same := uniform(value)) is not None:
            return number(same)
        if _is_check(value):
            return sympy.true
        if value.is_const:
            self._found.constants[self._symbols.of(value)] = np.asarray(value.const)
        return self._symbols.of(value)

    def _seed(self, value: Value) -> Expr:
        return self._symbols.tangent(value) if value.active else sympy.S.Zero

    def read(
        self, ops: Sequence[Op], names: Mapping[Value, Symbol], last: Collection[Value]
    ) -> None:
        """A part that is named has its name from `names`, if it is there. The `last` get none."""
        uses, sizes = Counter(x for op in ops for x in op.args), Counter[Value]()
        for op in ops:
            value, expr = op.result, self._applied(op)
            size = 1 + sum(sizes[x] or 1 for x in op.args)
            is_repeated = uses[value] + (value in names) > 1 and size > _LARGEST_REPEATED
            is_named = size > _LARGEST_SHOWN or is_repeated or is_users(value.name)
            is_named = size > _LARGEST or (self._is_shown and is_named)
            if is_named and not expr.is_Atom and (value not in last or value in names):
                wanted = value.name if is_users(value.name) else None
                name = names.get(value) or self._symbols.named(value, wanted or "t")
                self._found.where[name], expr, size = expr, name, 1
            self._exprs[value], sizes[value] = expr, size

    def segment(self, side: Pushed) -> _Formulas:
        push, symbols, found = side.push, self._symbols, self._found
        region, inputs = push.region, dict(zip(push.region.params, push.inputs, strict=False))
        self._exprs |= {param: self._leaf(value) for param, value in inputs.items()}
        self._exprs |= {seed: self._seed(inputs[param]) for param, seed in push.seeds.items()}
        results = {x: symbols.of(own) for own, x in zip(push.outputs, region.results, strict=False)}
        self.read(region.ops, results, set(region.results))
        for own, x in zip(push.outputs, region.results, strict=False):
            found.values[symbols.of(own)] = found.where.get(symbols.of(own), self._leaf(x))
        found.tangents.update({symbols.tangent(own): self._leaf(x) for own, _, x in push.results})
        return found

    def _applied(self, op: Op) -> Any:
        args, entry = list(map(self._leaf, op.args)), definition(op)
        if op.kind in STABLE_MEANINGS and all(x.dtype != bool for x in op.args):
            # SymPy would try to prove which is the larger.
            lazily = {"evaluate": False} if op.kind in ("max", "min") else {}
            return STABLE_MEANINGS[op.kind](*args, **op.params, **lazily)
        if op.kind == "and" and sympy.true in args:
            return args[args[0] is sympy.true]
        if op.kind == "select" and op.result.type.is_float and not args[0].has(sympy.Piecewise):
            return sympy.Piecewise((args[1], args[0]), (args[2], True))
        if entry.is_transparent and _keeps_its_places(op):
            return args[-1]
        return self._symbols.operation(op)(*args)

    def closed(self, op: Op) -> _Formulas:
        entry, result, found = definition(op), op.results[0], self._found
        scope = {key: sympy.S(x) for key, x in op.params.items()}
        for name, x in zip(entry.operands, op.args, strict=True):
            scope |= {name: self._leaf(x), f"d_{name}": self._seed(x)}
        read = Stating(op, self._symbols, found.constants)
        found.values[self._symbols.of(result)] = read(parsed(entry.meaning or ""), scope)
        found.tangents[self._symbols.tangent(result)] = read(parsed(entry.tangent or ""), scope)
        return found


def _keeps_its_places(op: Op) -> bool:
    """Whether broadcasting would make its operand its result."""
    old, new = op.args[-1].type, op.result.type
    if op.kind == "reshape":
        return np.trim_zeros([n - 1 for n in old.shape], "f") == np.trim_zeros(
            [n - 1 for n in new.shape], "f"
        )
    return op.kind != "convert" or (old.is_float and new.is_float)


def derivatives_in(record: Record) -> list[Derivative]:
    """In the order that they run. A closed form goes by the names of the loop that it replaces."""
    guards = (op for _, body in record.regions for op in body.walk() if isinstance(op, Branch))
    same = {
        own: result
        for guard in guards
        if guard.is_guard
        for own, result in zip(guard.regions[-1].results, guard.results, strict=True)
    }
    symbols = Symbols(same)
    return [
        Derivative(step.after, step.source and step.source.line, symbols)
        for step in record.derivatives
        if isinstance(step.after, Pushed | Stated)
    ]
