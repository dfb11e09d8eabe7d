"""Index notation in SymPy: indices that know their ranges, sums over them, and cases."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count, product
from typing import Any

import sympy
from sympy import Add, Basic, Expr, KroneckerDelta, Mul, S, Symbol, Tuple
from sympy.core.relational import Relational

_serials = count(1)


class NoFormula(ValueError):
    """Why the function cannot be written as a formula. It is a clause."""


class Index(Symbol):
    """It takes the whole numbers below `extent`, if that is known. Bound ones have `serial` 0."""

    extent: int | None
    serial: int

    def __new__(cls, name: str, extent: int | None, serial: int | None = None) -> "Index":
        own: Index = Symbol.__xnew__(cls, name, integer=True, nonnegative=True)
        own.extent, own.serial = extent, next(_serials) if serial is None else serial
        return own

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self.extent or 0, self.serial


def letters(first: str) -> Iterator[str]:
    """These, and then the first of them with numbers."""
    yield from first
    yield from (f"{first[0]}_{k}" for k in count(1))


def indices_for(shape: tuple[int, ...], taken: Collection[str] = ()) -> tuple[Index, ...]:
    free = (x for x in letters("jl") if x not in taken)
    return tuple(Index(letter, n) for n, letter in zip(shape, free, strict=False))


class Element(sympy.Indexed):
    """SymPy's own counts itself among its free symbols, even where its index is summed over."""

    @property
    def free_symbols(self) -> set[Basic]:
        return set[Basic]().union(*(x.free_symbols for x in self.args))


def element(symbol: Symbol, indices: tuple[Any, ...]) -> Expr:
    return Element(sympy.IndexedBase(symbol), *indices) if indices else symbol


def parts_of(x: Expr) -> tuple[Symbol, tuple[Any, ...]]:
    """The symbol and the indices of what `element` made."""
    return (x.base.label, x.indices) if isinstance(x, Element) else (x, ())


class Binder(Expr):
    """A term, its index, the first value of that, and the value at which it stops."""

    is_commutative, is_extended_real = True, True

    @property
    def free_symbols(self) -> set[Basic]:
        term, index, start, stop = self.args
        return set(term.free_symbols - {index} | start.free_symbols | stop.free_symbols)


class Total(Binder): ...


class Factors(Binder): ...


class _Search(Binder):
    """SymPy has nothing like it, so it stays in a finished formula, and can be computed there."""

    def doit(self, **hints: Any) -> Expr:
        term, index, start, stop = self.args
        if self.free_symbols:
            return self
        values = count(int(start)) if stop is S.Infinity else range(int(start), int(stop))
        return S(self.found((k, term.xreplace({index: S(k)}).doit()) for k in values))

    def found(self, terms: Iterator[tuple[int, Any]]) -> Any:
        raise NotImplementedError

    def _eval_evalf(self, precision: int) -> Expr | None:
        return None if self.free_symbols else self.doit()._eval_evalf(precision)


class First(_Search):
    """The first index at which the term holds, or else the one at which it stops."""

    is_integer, is_nonnegative = True, True

    def found(self, terms: Iterator[tuple[int, Any]]) -> Any:
        return next((k for k, holds in terms if holds), self.args[3])

    def _pythoncode(self, printer: Any) -> str:
        term, index, start, stop = map(printer._print, self.args)
        values = f"{printer._module_format('itertools.count')}({start})"
        return f"next({index} for {index} in {values} if {index} >= {stop} or {term})"

    _numpycode = _jaxcode = _mpmathcode = _pythoncode


class Largest(_Search):
    def found(self, terms: Iterator[tuple[int, Any]]) -> Any:
        return max(x for _, x in terms)

    def _pythoncode(self, printer: Any) -> str:
        return "builtins.max({} for {} in range({}, {}))".format(*map(printer._print, self.args))

    _numpycode = _jaxcode = _mpmathcode = _pythoncode


class Iterated(Expr):
    """Of a matrix, a power and a vector, their product's element at a position."""

    is_commutative, is_extended_real = True, True

    def doit(self, **hints: Any) -> Expr:
        rows, power, vector, position = (x.doit(**hints) for x in self.args)
        if self.free_symbols:
            return self.func(rows, power, vector, position)
        return (sympy.Matrix(rows).pow(power, "multiply") * sympy.Matrix(vector))[position]

    def _eval_evalf(self, precision: int) -> Expr | None:
        return None if self.free_symbols else self.doit()._eval_evalf(precision)

    def _pythoncode(self, printer: Any) -> str:
        power, array = map(printer._module_format, ("numpy.linalg.matrix_power", "numpy.array"))
        rows, count, vector, position = map(printer._print, self.args)
        return f"({power}({array}({rows}), int({count})) @ {array}({vector}))[{position}]"

    _numpycode = _pythoncode


def iterated(rows: Iterable[Iterable[Any]], power: Expr, vector: Iterable[Any], at: int) -> Expr:
    return Iterated(Tuple(*(Tuple(*row) for row in rows)), power, Tuple(*vector), S(at))


class Held(sympy.Function):
    """Its argument, with no derivative."""

    @classmethod
    def eval(cls, x: Expr) -> Expr | None:
        return x if x.is_number else None


class Larger(sympy.Function):
    """Of two. SymPy's `Max` would try to prove which that is, which can take minutes."""

    is_extended_real, picks = True, sympy.Max

    @classmethod
    def eval(cls, a: Expr, b: Expr) -> Expr | None:
        return cls.picks(a, b) if a == b or (a.is_Number and b.is_Number) else None

    def _eval_is_integer(self) -> bool | None:
        return all(x.is_integer for x in self.args) or None

    def _pythoncode(self, printer: Any) -> str:
        return f"builtins.{self.picks.__name__.lower()}({printer.stringify(self.args, ', ')})"

    _numpycode = _jaxcode = _mpmathcode = _pythoncode


class Smaller(Larger):
    picks = sympy.Min


class Where(sympy.Function):
    """A test and two cases. SymPy's `Piecewise` rewrites its tests, which are then not found."""

    is_commutative, is_number = True, False

    @classmethod
    def eval(cls, test: Any, a: Expr, b: Expr) -> Expr | None:
        if (decided := _decided(test)) != test and decided not in (S.true, S.false):
            return cls(decided, a, b)
        return a if decided is S.true or a == b else b if decided is S.false else None

    def _eval_is_integer(self) -> bool | None:
        return all(x.is_integer for x in self.args[1:]) or None

    def _eval_is_extended_real(self) -> bool:
        return True

    def _eval_derivative(self, by: Symbol) -> Expr:
        return Where(self.args[0], *(x.diff(by) for x in self.args[1:]))

    def _pythoncode(self, printer: Any) -> str:
        return "({1} if {0} else {2})".format(*map(printer._print, self.args))

    _numpycode = _jaxcode = _mpmathcode = _pythoncode


def _decided(test: Any) -> Any:
    """Without the comparisons of indices that come out the same over all their ranges."""
    if not isinstance(test, Relational):
        return test.func(*map(_decided, test.args)) if test.args else test
    gap, indices = test.lhs - test.rhs, list(test.free_symbols)
    if test.rel_op in ("==", "!=") or not all(getattr(x, "extent", None) for x in indices):
        return test
    if not all(x.as_coeff_Mul()[1] in (*indices, 1) for x in Add.make_args(gap)):
        return test
    corners = product(*((S.Zero, S(x.extent - 1)) for x in indices))
    outcomes = {test.xreplace(dict(zip(indices, x, strict=True))) for x in corners}
    return outcomes.pop() if len(outcomes) == 1 else test


@lru_cache(2**16)
def size(x: Basic) -> int:
    """The nodes of its tree. A symbol is one, with any indices that it has."""
    if isinstance(x, Binder):
        return 1 + size(x.args[0])
    if isinstance(x, Element):
        return 1 + sum(size(k) - 1 for k in x.indices)
    return 1 + sum(map(size, x.args))


def rebuilt(x: Any, rule: Callable[[Any], Any], memo: dict[Any, Any] | None = None) -> Any:
    """`x`, with `rule` applied to each node after its operands."""
    memo = {} if memo is None else memo
    if x not in memo:
        if isinstance(x, Binder):
            # Its index is renamed first, so that nothing that is put in its term is captured.
            term, index, start, stop = x.args
            own = Index(index.name, index.extent)
            inside = rebuilt(term.xreplace({index: own}), rule, memo)
            new = bound(type(x), inside, own, *(rebuilt(k, rule, memo) for k in (start, stop)))
        elif isinstance(x, Element):
            new = Element(x.base, *(rebuilt(k, rule, memo) for k in x.indices))
        else:
            args = tuple(rebuilt(own, rule, memo) for own in x.args)
            new = x if args == x.args else x.func(*args)
        memo[x] = rule(new)
    return memo[x]


def at(x: Any, values: Mapping[Any, Any]) -> Any:
    """`x`, with these values for some of its indices."""
    known = {index: S(value) for index, value in values.items()}
    return x if x.free_symbols.isdisjoint(known) else rebuilt(x, lambda own: own, known)


def bound(kind: type[Binder], term: Any, index: Index, start: Any, stop: Any) -> Any:
    """Equal sums come out identical, and what does not depend on the index is taken outside."""
    start, stop, outside = S(start), S(stop), S.One
    if kind is Total and (picked := _picked(term, index, start, stop)) is not None:
        return picked
    if index not in term.free_symbols and kind is not First:
        return {Total: term * (stop - start), Factors: term ** (stop - start)}.get(kind, term)
    if kind is Total:
        factors = [x for own in Mul.make_args(term) for x in own.primitive()]
        outside = Mul(*(x for x in factors if index not in x.free_symbols))
        term = Mul(*(x for x in factors if index in x.free_symbols))
    taken = {x.name for own in (term, start, stop) for x in own.atoms(Symbol) if x != index}
    letter = next(x for own in ([index.name], letters("jl")) for x in own if x not in taken)
    named = Index(letter, index.extent, 0)
    return outside * kind(term.xreplace({index: named}), named, start, stop)


def _picked(term: Expr, index: Index, start: Expr, stop: Expr) -> Expr | None:
    """A sum of which a Kronecker delta picks one term."""
    for delta in sorted(term.atoms(KroneckerDelta), key=str):
        gap = affine_in(delta.args[0] - delta.args[1], index)
        is_free = delta.free_symbols <= term.free_symbols
        if is_free and gap and gap[0] in (1, -1) and (parts := affine_in(term, delta)):
            place = -gap[1] * gap[0]
            picked = Where((place >= start) & (place < stop), at(parts[0], {index: place}), 0)
            return picked + bound(Total, parts[1], index, start, stop)
    return None


def affine_in(x: Expr, unknown: Expr) -> tuple[Expr, Expr] | None:
    """The a and b for which `x` is a·unknown + b, if there are such."""
    if not x.has(unknown):
        return S.Zero, x
    if x == unknown:
        return S.One, S.Zero
    moving = [own for own in x.args if own.has(unknown)]
    if isinstance(x, Mul) and len(moving) == 1 and (inner := affine_in(moving[0], unknown)):
        rest = Mul(*(own for own in x.args if own is not moving[0]))
        return rest * inner[0], rest * inner[1]
    if isinstance(x, Add):
        parts, joined = x.args, Add
    elif isinstance(x, Where) and x.args[0] not in moving:
        parts, joined = x.args[1:], lambda *arms: Where(x.args[0], *arms)
    elif isinstance(x, Total) and moving == [x.args[0]] and not unknown.has(x.args[1]):
        parts, joined = x.args[:1], lambda term: bound(Total, term, *x.args[1:])
    else:
        return None
    found = [own for part in parts if (own := affine_in(part, unknown))]
    if len(found) < len(parts):
        return None
    return joined(*(a for a, _ in found)), joined(*(b for _, b in found))


def tangent(x: Expr, of_leaf: Callable[[Expr], Expr]) -> Expr:
    """The chain rule, from the derivatives of the symbols. At kinks and ties it follows JAX."""
    if isinstance(x, Symbol | Element):
        return of_leaf(x)
    if x.is_number or isinstance(x, Held | First | sympy.floor | sympy.ceiling | sympy.sign):
        return S.Zero
    if isinstance(x, Where):
        return Where(x.args[0], *(tangent(arm, of_leaf) for arm in x.args[1:]))
    if isinstance(x, Binder):
        return _through_binder(x, of_leaf)
    if isinstance(x, Iterated):
        # The derivatives and the values together are linear too.
        rows, power, vector, position = x.args
        upper = ([*row, *(tangent(own, of_leaf) for own in row)] for row in rows)
        lower = ([0] * len(row) + list(row) for row in rows)
        both = [*(tangent(own, of_leaf) for own in vector), *vector]
        return iterated([*upper, *lower], power, both, position)
    args, changes = x.args, [tangent(own, of_leaf) for own in x.args]
    if all(own == 0 for own in changes) or isinstance(x, Add):
        return Add(*changes)
    if isinstance(x, sympy.Abs):
        return Where(args[0] >= 0, changes[0], -changes[0])
    if isinstance(x, Larger):
        (a, b), (da, db) = args, changes[:: -1 if isinstance(x, Smaller) else 1]
        return Where(a > b, da, Where(a < b, db, (da + db) / 2))
    return Add(*(_partial(x, k) * own for k, own in enumerate(changes) if own != 0))


def _partial(x: Expr, k: int) -> Expr:
    if isinstance(x, Mul):
        return Mul(*x.args[:k], *x.args[k + 1 :])
    if isinstance(x, sympy.Pow):
        return x * sympy.log(x.base) if k else x.exp * x.base ** (x.exp - 1)
    return x.fdiff(k + 1)


def _through_binder(x: Binder, of_leaf: Callable[[Expr], Expr]) -> Expr:
    old, start, stop = x.args[1:]
    index, other = (Index(old.name, old.extent) for _ in range(2))
    term, each = (x.args[0].xreplace({old: own}) for own in (index, other))
    change = tangent(term, of_leaf)
    if isinstance(x, Factors):
        ends = (start, index), (index + 1, stop)
        change *= Mul(*(bound(Factors, each, other, *own) for own in ends))
    elif isinstance(x, Largest):
        ties = bound(Total, Where(sympy.Eq(each, x), 1, 0), other, start, stop)
        change = Where(sympy.Eq(term, x), change, 0) / ties
    return bound(Total, change, index, start, stop)
