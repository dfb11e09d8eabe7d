"""Taking the data out of a product, a power or an exponential.

The data that are taken out leave a typical number in their place. What is left is then computed by
the program's own operations, on numbers of the size that it has.
"""

from typing import NamedTuple

import numpy as np

from workbench.ir.constants import uniform
from workbench.ir.nodes import Op
from workbench.summaries.elements import Applied, Elements, Pick, Term, number
from workbench.summaries.known import Array

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5}
#: Data that are this near to 1, in powers of two, are their own ratio.
_NEAR_ONE = 4
#: An exponent is moved no further than this, so that it overflows about where it did.
_FARTHEST_SHIFT = 20
_DEEPEST = 8


class Separated(NamedTuple):
    """`ratio` times `term` in each row. There is no ratio if there was nothing to take out."""

    ratio: Array | None
    term: Term


def separated(elements: Elements, pick: Pick, depth: int = _DEEPEST) -> Separated:
    pick = elements.resolved(pick)[0]
    with np.errstate(all="ignore"):
        found = _separated(elements, pick, depth) if pick.value.size > 1 and depth else None
    if found is None or found.ratio is None or not np.isfinite(found.ratio).all():
        return Separated(None, pick)
    return found


def _separated(elements: Elements, pick: Pick, depth: int) -> Separated | None:
    x = pick.value
    if elements.is_known(pick):
        numbers = elements.numbers(pick).astype(float)
        if not numbers.any() or not np.isfinite(numbers).all():
            return None
        bits = round(float(np.log2(abs(numbers[numbers != 0])).mean()))
        typical = 1.0 if abs(bits) <= _NEAR_ONE else float(np.exp2(bits))
        return Separated(numbers / typical, number(typical, x.dtype, pick.at))
    if (op := x.op) is None or not elements.known.has_data(x):
        return None
    if op.kind == "exp":
        shift, inner = shifted(elements, elements.operands(pick)[0], depth)
        if shift is None or abs(shift).max() > _FARTHEST_SHIFT:
            return None
        return Separated(np.exp(shift), Applied(op, [inner]))
    if (powers := _powers_of(op)) is None:
        return None
    ratio, terms = None, []
    for power, operand in zip(powers, elements.operands(pick), strict=True):
        own, term = separated(elements, operand, depth - 1)
        if own is not None:
            own = own**power
            ratio = own if ratio is None else ratio * own
        terms.append(term)
    # At a zero, the slope of a root is not finite.
    is_smooth = all(power % 1 == 0 for power in powers)
    is_safe = ratio is not None and (is_smooth or ratio.all())
    return Separated(ratio, Applied(op, terms)) if is_safe else None


def _powers_of(op: Op) -> tuple[float, ...] | None:
    """If scaling its operands scales its result, the power of each scale by which it does."""
    if op.kind == "pow":
        exponent = uniform(op.args[1])
        return None if exponent is None else (float(exponent), 0)
    if op.kind == "integer_pow":
        return (op.params["y"],)
    if op.kind in _POWERS:
        return (_POWERS[op.kind],)
    return {"mul": (1, 1), "div": (1, -1), "neg": (1,)}.get(op.kind)


def shifted(elements: Elements, pick: Pick, depth: int = _DEEPEST) -> tuple[Array | None, Term]:
    """A sum as data, and a term that has their mean in their place."""
    pick = elements.resolved(pick)[0]
    x = pick.value
    if x.size > 1 and elements.is_known(pick):
        numbers = elements.numbers(pick).astype(float)
        mean = float(x.dtype.type(numbers.mean()))
        return numbers - mean, number(mean, x.dtype, pick.at)
    op = x.made_by("add", "sub")
    if op is None or not depth or not elements.known.has_data(x):
        return None, pick
    shifts, terms = zip(
        *(shifted(elements, y, depth - 1) for y in elements.operands(pick)), strict=True
    )
    signs = (1, -1 if op.kind == "sub" else 1)
    parts = [sign * shift for sign, shift in zip(signs, shifts, strict=True) if shift is not None]
    return (np.sum(parts, axis=0), Applied(op, terms)) if parts else (None, pick)
