"""Taking the data out of a product, a power or an exponential.

Among rows that differ only in their data, one stands for all, and each of the others is a ratio
times it. So the code computes that row as the program does, and overflows only where the program
would. It is the largest row, so it underflows only where they all do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.compiler.ir.nodes import Op
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries import places
from workbench.compiler.passes.data.summaries.elements import Applied, Elements, Pick, Term
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Array

#: A smaller ratio could underflow in a product with others.
_SMALLEST_RATIO = 1e-100
_DEEPEST = 8
#: With more rows, a sample first tells whether they are worth grouping.
_FEW_ROWS = 2**12


class Separated(NamedTuple):
    """`data` times `term` in each row, or for a sum, plus it. None is for nothing to take out."""

    data: Array | None
    term: Term


class _Mixed(NamedTuple):
    """A term that is made of data and of `others`."""

    others: list[Term]
    #: What the data add to it, or for a product to its logarithm. It is None if it has no data.
    size: Array | None
    #: From the row that stands for each row, to the term taken apart.
    against: Callable[[Array], Separated]


def separated(
    equality: Equality,
    pick: Pick,
    steps: Sequence[Applied] = (),
    outputs: Array | None = None,
    *,
    is_divisor: bool = False,
) -> Separated:
    """A term as a ratio of data, times a row of it that has the same `steps` and `outputs`."""
    pick = equality.elements.resolved(pick)[0]
    with np.errstate(all="ignore"):
        mixed = _product(equality.elements, pick, _DEEPEST)
        size = -mixed.size if is_divisor and mixed.size is not None else mixed.size
        mixed = _Mixed([*mixed.others, *steps], size, mixed.against)
        ratio, term = _taken_apart(equality, mixed, pick, *([] if outputs is None else [outputs]))
    is_safe = ratio is not None and np.isfinite(ratio).all()
    return Separated(ratio, term) if is_safe else Separated(None, pick)


def shifted(equality: Equality, pick: Pick) -> Separated:
    """A term as a difference of data, plus a row of it."""
    pick = equality.elements.resolved(pick)[0]
    return _taken_apart(equality, _sum(equality.elements, pick, _DEEPEST), pick)


def _taken_apart(equality: Equality, mixed: _Mixed, pick: Pick, *keys: Array) -> Separated:
    size, length = mixed.size, len(pick.at)
    if size is None or np.isnan(size).any():
        return Separated(None, pick)
    if length > _FEW_ROWS and 2 * equality.likely_groups(mixed.others, length, *keys) > length:
        return Separated(None, pick)
    groups = equality.groups(mixed.others, length, *keys)
    if groups.number == 1:
        return mixed.against(np.broadcast_to(np.argmax(size), length))
    largest = np.full(groups.number, -np.inf)
    np.maximum.at(largest, groups.codes, size)
    rows, tops = np.empty_like(groups.rows), np.flatnonzero(size == largest[groups.codes])
    rows[groups.codes[tops]] = tops
    return mixed.against(rows[groups.codes])


def _whole(pick: Pick) -> _Mixed:
    return _Mixed([pick], None, lambda rows: Separated(None, pick))


def _joined(
    op: Op,
    pick: Pick,
    operands: Sequence[_Mixed],
    factors: Sequence[float],
    combined: Callable[[list[tuple[Array, float]]], Array],
) -> _Mixed:
    sizes = [k * x.size for k, x in zip(factors, operands, strict=True) if x.size is not None]
    if not sizes:
        return _whole(pick)

    def against(rows: Array) -> Separated:
        found = [x.against(rows) for x in operands]
        own = [(x.data, k) for x, k in zip(found, factors, strict=True) if x.data is not None]
        terms = [x.term for x in found]
        if op.kind in ("pow", "integer_pow"):
            # XLA may multiply out (c·s)ⁿ for a constant c, and either factor may overflow.
            terms[0] = Applied("barrier", terms[:1])
        return Separated(combined(own), Applied(op, terms))

    return _Mixed([y for x in operands for y in x.others], sum(sizes[1:], sizes[0]), against)


def _varying_data(elements: Elements, pick: Pick) -> Array | None:
    numbers = elements.numbers(pick) if elements.is_known(pick) else None
    return None if numbers is None or not numbers.strides[0] else numbers


def _product(elements: Elements, pick: Pick, depth: int) -> _Mixed:
    pick = elements.resolved(pick)[0]
    if (numbers := _varying_data(elements, pick)) is not None:

        def against(rows: Array) -> Separated:
            theirs = places.at_rows(numbers, rows)
            ratio = np.divide(numbers, theirs, dtype=float)
            ratio[numbers == theirs] = 1
            return Separated(_in_range(ratio, numbers != 0), pick.of(rows))

        return _Mixed([], np.log(abs(numbers)), against)
    op = pick.value.op
    if op is None or not depth or pick.value.size == 1 or not elements.known.has_data(pick.value):
        return _whole(pick)
    if op.kind == "exp":
        inner = _sum(elements, elements.operands(pick)[0], depth)
        return _joined(op, pick, [inner], [1], lambda own: _in_range(np.exp(own[0][0]), True))
    if elements.is_known(pick) or (powers := definition(op).degrees(op)) is None:
        return _whole(pick)
    pairs = zip(elements.operands(pick), powers, strict=True)
    operands = [_product(elements, x, depth - 1) if k else _whole(x) for x, k in pairs]
    return _joined(op, pick, operands, powers, _multiplied)


def _multiplied(ratios: list[tuple[Array, float]]) -> Array:
    """At a zero, the derivative of a root is not finite, and so neither is the ratio."""
    product, is_nonzero = np.ones(()), np.ones((), bool)
    for ratio, power in ratios:
        product = product * _in_range(ratio**power, (ratio != 0) | bool(power % 1))
        is_nonzero = is_nonzero & (ratio != 0)
    return _in_range(product, is_nonzero)


def _in_range(ratio: Array, is_nonzero: Array | bool) -> Array:
    """With NaN where it is not, so that nothing is taken out."""
    size = abs(ratio)
    ratio[is_nonzero & ((size < _SMALLEST_RATIO) | (size > 1 / _SMALLEST_RATIO))] = np.nan
    return ratio


def _sum(elements: Elements, pick: Pick, depth: int) -> _Mixed:
    pick = elements.resolved(pick)[0]
    if (numbers := _varying_data(elements, pick)) is not None:

        def against(rows: Array) -> Separated:
            shift = np.subtract(numbers, places.at_rows(numbers, rows), dtype=float)
            return Separated(shift, pick.of(rows))

        return _Mixed([], numbers, against)
    op = pick.value.made_by("add", "sub")
    if op is None or not depth or elements.is_known(pick):
        return _whole(pick)
    if not elements.known.has_data(pick.value):
        return _whole(pick)
    operands = [_sum(elements, x, depth - 1) for x in elements.operands(pick)]
    signs = definition(op).signs
    return _joined(op, pick, operands, signs, lambda own: np.asarray(sum(k * x for x, k in own)))
