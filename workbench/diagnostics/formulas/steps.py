"""The equations of a derivation, in order. A symbol has one meaning in all of them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from sympy import Expr, Symbol

from workbench.compiler.ir.nodes import Source
from workbench.diagnostics.formulas.terms import (
    Binder,
    Element,
    Index,
    NoFormula,
    at,
    element,
    parts_of,
    rebuilt,
    size,
)

#: No formula is written out past this many nodes.
LARGEST = 20_000
_MOST_STEPS, _LARGEST_STEP = 400, 1000

#: A "start" and a "next" make a recurrence. A "restated" or "closed" one follows from earlier ones.
Role = Literal["definition", "start", "next", "restated", "closed"]


class TooLarge(NoFormula):
    def __init__(self) -> None:
        super().__init__(f"written out, it would have more than {LARGEST:,} nodes")


@dataclass(eq=False)
class Step:
    role: Role
    left: Expr
    right: Expr
    #: What it says, as a sentence.
    words: str
    source: Source | None

    @property
    def symbol(self) -> Symbol:
        return parts_of(self.left)[0]

    @property
    def indices(self) -> tuple[Any, ...]:
        return parts_of(self.left)[1]


class Steps(list[Step]):
    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__()
        #: The user's own names, which no helper and no index may take.
        self._reserved, self._given = set(reserved), set[str]()
        self._letters = set[str]()
        #: For the later values of a variable, its name and how many came before.
        self.versions: dict[str, tuple[str, int]] = {}

    def copy(self) -> "Steps":
        other = Steps(self._reserved)
        other += self
        other._given, other._letters = set(self._given), self._letters
        other.versions = self.versions
        return other

    def symbol(self, name: str, *, is_users: bool = False, **assumptions: bool) -> Symbol:
        """A new one."""
        taken = self._given | self._letters
        options = (name + f"_{k + 1}" * (k > 0) for k in count())
        number, own = next(
            (k, x)
            for k, x in enumerate(options)
            if x not in taken and (x not in self._reserved or (is_users and not k))
        )
        self._given.add(own)
        if is_users and number:
            self.versions[own] = name, number
        return Symbol(own, **assumptions or {"real": True})

    def letter(self, options: Iterable[str]) -> str:
        """The first that names no symbol. No later symbol will have it."""
        self._letters.add(found := next(x for x in options if x not in self.names))
        return found

    @property
    def names(self) -> set[str]:
        return self._reserved | self._given

    def add(self, role: Role, left: Expr, right: Expr, words: str, source: Source | None) -> Step:
        if len(self) >= _MOST_STEPS:
            raise NoFormula(f"it would take more than {_MOST_STEPS} steps")
        if size(right) > _LARGEST_STEP:
            raise NoFormula(f"one of its steps would have more than {_LARGEST_STEP:,} nodes")
        self.append(step := Step(role, left, right, words, source))
        return step

    def define(self, symbol: Symbol, right: Expr, words: str, source: Source | None) -> Expr:
        """It has the indices that are free in `right`, the outermost first."""
        free = (x for x in right.free_symbols if isinstance(x, Index))
        left = element(symbol, tuple(sorted(free, key=lambda x: x.serial)))
        return self.add("definition", left, right, words, source).left

    @property
    def explicit(self) -> dict[Symbol, Step]:
        """For each symbol that has a formula, the step that gives it."""
        return {x.symbol: x for x in self if x.role in ("definition", "closed")}

    def behind(self, symbols: Iterable[Symbol], *, is_closed: bool = False) -> set[Symbol]:
        """These and all that they depend on. If it `is_closed`, by way of closed forms only."""
        explicit, uses = self.explicit if is_closed else {}, dict[Symbol, set[Symbol]]()
        for step in self:
            if explicit.get(step.symbol, step) is step:
                uses.setdefault(step.symbol, set()).update(step.right.free_symbols)
        due = list(found := set(symbols))
        for symbol in due:
            due += uses.get(symbol, set()) - found
            found |= uses.get(symbol, set())
        return found

    def expanded(self, x: Any, which: Collection[Symbol] | None = None) -> Any:
        """`x`, with the formulas of these symbols put in; or those of all that have one."""
        steps = {k: own for k, own in self.explicit.items() if which is None or k in which}
        return substituted(x, lambda leaf: instance(steps.get(parts_of(leaf)[0]), leaf))


def instance(step: Step | None, leaf: Expr) -> Expr | None:
    """The step's right side, at the indices that `leaf` has."""
    if step is None:
        return None
    pairs = zip(step.indices, parts_of(leaf)[1], strict=True)
    values = {own: x for own, x in pairs if isinstance(own, Index)}
    return at(step.right, values)


def substituted(x: Any, meaning: Callable[[Expr], Expr | None]) -> Any:
    """`x`, with each symbol or sum that has a `meaning` replaced, and those in that too."""
    memo: dict[Any, Any] = {}

    def rule(node: Any) -> Any:
        found = meaning(node) if isinstance(node, Symbol | Element | Binder) else None
        node = node if found is None else rebuilt(found, rule, memo)
        if size(node) > LARGEST:
            raise TooLarge
        return node

    return rebuilt(x, rule, memo)
