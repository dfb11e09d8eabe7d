"""The textbook's closed forms of recurrences of the first order."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from sympy import Add, Expr, Mul, S, Symbol

from workbench.diagnostics.formulas.steps import Step, Steps, TooLarge
from workbench.diagnostics.formulas.terms import (
    Factors,
    Index,
    Total,
    Where,
    affine_in,
    at,
    bound,
    iterated,
    size,
)

#: A larger coefficient gets a name, and one past the second size is not tidied.
_LONGEST_INLINE, _LARGEST_TIDIED = 7, 60
_MOST_COUPLED = 4


def close(steps: Steps, start: Step, step: Step, i: Index, inside: set[Symbol]) -> None:
    """Add a formula for the sequence, if it has one. The loop's body defines those `inside`."""
    i, (step,) = _with_the_exit(i, [step])
    entry = at(step.left, {i: i - 1})
    moving = {x for x in inside if step.symbol in steps.behind([x], is_closed=True)}
    with suppress(TooLarge):
        following = steps.expanded(step.right, moving)
        closer = _Closer(steps, step, i, inside)
        if parts := affine_in(following, entry):
            if all(moving.isdisjoint(x.free_symbols) for x in parts):
                closer.affine(entry, start.right, *parts)
        elif (power := _power_of(following, entry)) and all(
            {i, *moving}.isdisjoint(x.free_symbols) for x in power
        ):
            closer.power(entry, start.right, *power)


def close_together(
    steps: Steps, pairs: list[tuple[Step, Step]], i: Index, inside: set[Symbol]
) -> None:
    """The same for a few numbers that depend on one another, from their starts and their steps."""
    i, widened = _with_the_exit(i, [step for _, step in pairs])
    pairs = [(start, step) for (start, _), step in zip(pairs, widened, strict=True)]
    entries, rows = [at(step.left, {i: i - 1}) for _, step in pairs], []
    if not 1 < len(pairs) <= _MOST_COUPLED or any(x.indices[-1] != i for x in entries):
        return
    with suppress(TooLarge):
        for _, step in pairs:
            row, rest = list[Expr](), steps.expanded(step.right, inside)
            for entry in entries:
                if (parts := affine_in(rest, entry)) is None:
                    return
                row, rest = [*row, parts[0]], parts[1]
            rows.append([*row, rest])
        if any(i in x.free_symbols for row in rows for x in row):
            return
        closer = _Closer(steps, pairs[0][1], i, inside)
        words = "This is a coefficient of the linear step."
        rows = [[closer.named("a", x, words) for x in row] for row in rows]
        firsts, count = [start.right for start, _ in pairs], len(pairs)
        if any(row[-1] != 0 for row in rows):
            rows, firsts = [*rows, [S.Zero] * count + [S.One]], [*firsts, S.One]
        rows, names = (
            [row[: len(firsts)] for row in rows],
            ", ".join(str(x.symbol) for x, _ in pairs),
        )
        for k, entry in enumerate(entries):
            words = f"Each iteration multiplies the vector of {names} by the same matrix."
            closer.closed(
                entry, iterated(rows, i, firsts, k), f"{words} Its elements count from 0."
            )


def _with_the_exit(i: Index, steps: list[Step]) -> tuple[Index, list[Step]]:
    """A closed form also holds after the last iteration, so its index takes one value more."""
    own = Index(i.name, i.extent and i.extent + 1)
    return own, [replace(x, left=at(x.left, {i: own}), right=at(x.right, {i: own})) for x in steps]


def _power_of(x: Expr, entry: Expr) -> tuple[Expr, Expr] | None:
    """The g and c for which it is g·entry^c."""
    own = [k.as_base_exp() for k in Mul.make_args(x) if k.has(entry)]
    if any(base != entry for base, _ in own):
        return None
    return Mul(*(k for k in Mul.make_args(x) if not k.has(entry))), Add(*(c for _, c in own))


def _geometric(term: Expr, i: Index) -> tuple[Expr, Expr] | None:
    """The c and q for which it is c·q^i."""
    c, q = S.One, S.One
    for factor in Mul.make_args(term):
        base, exponent = factor.as_base_exp()
        if i not in factor.free_symbols:
            c *= factor
        elif i in base.free_symbols or not (parts := affine_in(exponent, i)):
            return None
        else:
            c, q = c * base ** parts[1], q * base ** parts[0]
    return c, q


def _tidied(x: Expr) -> Expr:
    return min(x, sympy.together(x), key=size) if size(x) <= _LARGEST_TIDIED else x


class _Closer:
    def __init__(self, steps: Steps, step: Step, i: Index, inside: set[Symbol]) -> None:
        self._steps, self._step, self._i, self._inside = steps, step, i, inside
        self._name, self._has_proviso = step.symbol.name, False

    def named(self, letter: str, x: Expr, words: str) -> Expr:
        if size(x) <= _LONGEST_INLINE:
            return x
        return self._steps.define(self._steps.symbol(letter), x, words, self._step.source)

    def closed(self, entry: Expr, right: Expr, words: str) -> None:
        proviso = " Where a denominator is zero, it stands for its limit." * self._has_proviso
        self._steps.add("closed", entry, right, words + proviso, self._step.source)

    def _series(self, a: Expr, shown: Expr, c: Expr, q: Expr) -> Expr:
        """Σ a^(i-1-k)·c·q^k over k < i, in which `shown` stands for a."""
        i, gap = self._i, _tidied(a - q)
        if gap == 0:
            return c * i * shown ** (i - 1)
        self._has_proviso |= not gap.is_number
        ratio, powers = _tidied(c / gap), shown**i - q**i
        if ratio.could_extract_minus_sign():
            ratio, powers = -ratio, -powers
        words = f"This names a factor of the formula for {self._name} that follows."
        return self.named("c", ratio, words) * powers

    def affine(self, entry: Expr, first: Expr, a: Expr, b: Expr) -> None:
        steps, i, name = self._steps, self._i, self._name
        whole_a, whole_b = (steps.expanded(x, self._inside) for x in (a, b))
        is_steady, k = i not in whole_a.free_symbols, Index(i.name, i.extent)
        a = whole_a if is_steady else a
        if a == 0:
            right = Where(i > 0, at(b, {i: i - 1}), first)
            return self.closed(entry, right, f"Only the last iteration decides {name}.")
        shown = self.named("a", a, f"This is the factor by which an iteration multiplies {name}.")
        if not is_steady:
            other = Index(i.name, i.extent)

            def growth(since: Any) -> Expr:
                return bound(Factors, at(shown, {i: other}), other, since, i)

            total = bound(Total, at(b, {i: k}) * growth(k + 1), k, 0, i)
            words = f"What {name} gains in an iteration is multiplied by all the later factors."
            return self.closed(entry, first * growth(0) + total, words)
        terms = [whole_b]
        if i in whole_b.free_symbols and size(whole_b) <= _LARGEST_TIDIED:
            terms = Add.make_args(sympy.expand_mul(whole_b, deep=False))
        series = [own for x in terms if (own := _geometric(x, i))]
        if len(series) == len(terms):
            total = Add(*(self._series(a, shown, c, q) for c, q in series if c != 0))
            words = "The iterations add up to a geometric series."
            if whole_b == 0 or series == [(whole_b, a)]:
                words = f"Every iteration {'adds' if whole_b != 0 else 'multiplies by'} the same."
        elif a == 1 and whole_b.is_polynomial(i) and size(whole_b) <= _LARGEST_TIDIED:
            powers, n = sympy.Poly(whole_b, i).terms(), sympy.Dummy(integer=True)
            sums = (c * sympy.factor(sympy.summation(n**p, (n, 0, i - 1))) for (p,), c in powers)
            total, words = Add(*sums), "The iterations add up powers of their number."
        else:
            total = bound(Total, shown ** (i - 1 - k) * at(b, {i: k}), k, 0, i)
            words = f"{name} is the sum of what the iterations so far have left in it."
        return self.closed(entry, first * shown**i + total, words)

    def power(self, entry: Expr, first: Expr, g: Expr, c: Expr) -> None:
        """Only where the logarithm exists, or the powers are whole."""
        if c.is_integer or first.is_positive:
            right = g ** self._series(c, c, S.One, S.One) * first ** (c**self._i)
            self.closed(entry, right, "The exponents add up to a geometric series.")
