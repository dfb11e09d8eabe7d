"""A function's equations, their derivatives by the chain rule, and one formula for the whole."""

from contextlib import suppress

import numpy as np
import sympy
from sympy import Expr, KroneckerDelta, Mul, S, Symbol

from workbench.compiler.ir.nodes import Region, Value
from workbench.diagnostics.formulas.arrays import SMALL
from workbench.diagnostics.formulas.finishing import finished, unrolled
from workbench.diagnostics.formulas.reading import Reader
from workbench.diagnostics.formulas.steps import Step, TooLarge
from workbench.diagnostics.formulas.terms import (
    Index,
    affine_in,
    at,
    element,
    letters,
    parts_of,
    size,
    tangent,
)

#: The last step has the earlier ones put in, as far as it then stays within this many nodes.
_LARGEST_SHOWN = 60


class Equations:
    """Those of a program's first result, which is one number."""

    def __init__(
        self, name: str, region: Region, counts: dict[Value, int], reserved: list[str]
    ) -> None:
        reader = Reader(region, counts, reserved)
        reader.read(region.ops)
        self.symbols, self.all = reader.symbols, reader.steps
        (result,) = region.results
        symbol = self.all.symbol(name if name.isidentifier() else "f")
        right = reader[result](*[S.Zero] * len(result.shape))
        self.all.define(symbol, right, "This is the function's value.", None)
        self.result, needed = self.all[-1], self.all.behind([symbol])
        self.steps = [x for x in self.all if x.symbol in needed]

    def variables(self, x: Value) -> list[Expr]:
        """What to differentiate by: each element of a small argument, or any one of a large one."""
        if x.size <= SMALL:
            return [element(self.symbols[x], place) for place in np.ndindex(x.shape)]
        free = letters("kh")
        return [element(self.symbols[x], tuple(Index(self.all.letter(free), n) for n in x.shape))]


def _in_order(steps: list[Step]) -> list[Step]:
    """Each after those that it uses. A closed form may be later than a step that uses it."""
    firsts, ordered = {x.symbol: x for x in steps[::-1]}, dict[Step, None]()

    def add(step: Step) -> None:
        if step not in ordered:
            for symbol in sorted(step.right.free_symbols & firsts.keys(), key=str):
                add(firsts[symbol])
            ordered[step] = None

    for step in steps:
        add(step)
    return list(ordered)


class Gradient:
    """The steps from the `equations` to the derivative of their result `by` one number."""

    def __init__(self, equations: Equations, by: Expr) -> None:
        self.by, self._equations, value = by, equations, equations.all
        self._extra = tuple(k for k in parts_of(by)[1] if k.is_Symbol)
        explicit, variable = value.explicit, parts_of(by)[0]
        needed = value.behind([equations.result.symbol], is_closed=True)
        used = [x for x in value if x.symbol in needed and explicit.get(x.symbol, x) is x]
        self.all = value.copy()
        moving = [
            x.symbol
            for x in used
            if not x.symbol.is_integer and variable in value.behind([x.symbol], is_closed=True)
        ]
        suffix = "_".join([variable.name, *(str(k) for k in parts_of(by)[1] if k.is_number)])
        #: For each symbol that has one, that of its derivative.
        self.changes = {
            x: self.all.symbol(f"d{x}_d{suffix}")
            for x in dict.fromkeys([*moving, equations.result.symbol])
        }
        #: The derivatives that are written out where they are used, so that a sum picks their term.
        self._inline: set[Symbol] = set()
        #: Those of arrays in which each element depends only on that element of the argument.
        self._diagonal: set[Symbol] = set()
        for step in _in_order(used):
            if step.symbol in self.changes:
                self._differentiate(step)
        self.result = self.all[-1]
        self._gather()
        shown = self.all.behind([self.result.symbol])
        self.steps = [x for x in self.all[len(value) :] if x.symbol in shown]

    def _of_leaf(self, x: Expr) -> Expr:
        (symbol, indices), (variable, place) = parts_of(x), parts_of(self.by)
        if symbol == variable:
            return Mul(*map(KroneckerDelta, indices, place))
        if symbol not in self.changes:
            return S.Zero
        if (own := self.changes[symbol]) in self._diagonal:
            outer = indices[: -len(self._extra)]
            deltas = map(KroneckerDelta, indices[len(outer) :], self._extra)
            return Mul(*deltas, element(own, (*outer, *self._extra * 2)))
        change = element(own, (*indices, *self._extra))
        return self.all.expanded(change, self._inline) if self._inline else change

    def _differentiate(self, step: Step) -> None:
        name, right = step.symbol.name, tangent(step.right, self._of_leaf)
        words = {
            "start": f"The derivative of {name} starts from that of its first value.",
            "next": f"The derivative of {name} has a recurrence of its own, by the chain rule.",
            "closed": f"The closed form of {name} is differentiated, and not each iteration.",
        }.get(step.role, f"The formula for {name} is differentiated.")
        left = element(self.changes[step.symbol], (*step.indices, *self._extra))
        if step.role == "next":
            (i,) = (k - 1 for k in step.indices if not k.is_Symbol)
            parts = affine_in(right, entry := at(left, {i: i - 1}))
            right = parts[0] * entry + parts[1] if parts and size(parts[0]) < size(right) else right
        role = "definition" if step.role == "closed" else step.role
        if role == "definition" and (factor := self._on_diagonal(step, right)) is not None:
            same = dict(zip(step.indices[::-1], self._extra[::-1], strict=False))
            left, right = at(left, same), at(factor, same)
            words += f" Its other elements do not depend on {self.by}."
            self._diagonal.add(self.changes[step.symbol])
        self.all.add(role, left, right, words, step.source)
        if role == "definition" and (right == 0 or right.has(KroneckerDelta)):
            self._inline.add(self.changes[step.symbol])

    def _on_diagonal(self, step: Step, x: Expr) -> Expr | None:
        """What `x` is where the step's last indices are those of `by`, if it is 0 elsewhere."""
        own = step.indices[len(step.indices) - len(self._extra) :]
        if not 0 < len(self._extra) <= len(step.indices) or not all(k.is_Symbol for k in own):
            return None
        for delta in map(KroneckerDelta, own, self._extra):
            if (parts := affine_in(x, delta)) is None or parts[1] != 0:
                return None
            x = parts[0]
        return None if x == 0 or x.has(KroneckerDelta) else x

    def _gather(self) -> None:
        value = self._equations.all
        counts = {x.symbol for x in value if x.symbol.is_integer and x.role == "definition"}
        choices = {
            "with every formula above put in": self.all.explicit.keys() - counts,
            "with the derivatives above put in": set(self.changes.values()),
        }
        for how, which in choices.items():
            with suppress(TooLarge):
                if size(whole := self.all.expanded(self.result.right, which)) <= _LARGEST_SHOWN:
                    if whole != self.result.right:
                        words = f"This is the whole derivative, {how}."
                        self.all.add("restated", self.result.left, whole, words, None)
                    return

    def formula(self, counts: dict[Symbol, int]) -> Expr:
        """A loop with no closed form is unrolled, at the `counts` that the arguments give."""
        whole = unrolled(self.all, self.result.right, counts)
        return finished(sympy.Lambda(self._extra, whole) if self._extra else whole)
