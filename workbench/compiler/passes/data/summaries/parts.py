"""Taking a sum apart, into parts that each need only a few numbers from the data."""

from typing import NamedTuple

import numpy as np

from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.ir.ops.kept import library_function
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries import places
from workbench.compiler.passes.data.summaries.affine import (
    Addend,
    Block,
    Form,
    affine,
    nbytes_of,
    ones,
)
from workbench.compiler.passes.data.summaries.analysis import Analysis
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Applied, Pick, Term, number
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.separation import separated, shifted

#: Terms that fall in no more groups than this keep the program's own arithmetic.
_FEW_GROUPS = 512
#: A part must have at most this many groups for each term of the whole sum.
_WORTHWHILE = 1 / 3
#: Data whose mean is this many standard deviations from 0 are likely to have it subtracted.
_FAR_FROM_ZERO = 8
#: About what is held for each term of a sum while it is taken apart.
_BYTES_PER_TERM = 40


class Summed(NamedTuple):
    """What is done to each row's term: it is weighted, taken through steps, and added up."""

    weights: Array
    #: The innermost comes first. Each is linear.
    steps: tuple[Applied, ...]
    #: The element of the sum that it goes to.
    outputs: Array
    #: The term of the outermost sum that it is in.
    rows: Array

    def of(self, rows: Array) -> "Summed":
        weights, outputs, own = (places.at_rows(x, rows) for x in (self[0], *self[2:]))
        return Summed(weights, tuple(step.of(rows) for step in self.steps), outputs, own)

    def times(self, ratio: Array | None, step: Applied | None = None) -> "Summed":
        weights = self.weights if ratio is None else places.product(self.weights, ratio)
        return self._replace(weights=weights, steps=(step, *self.steps) if step else self.steps)


class Counted(NamedTuple):
    """Rows with equal terms are taken once, with the sum of their weights."""

    summed: Summed
    term: Term
    #: About how many rows are left.
    size: float


class Paired(NamedTuple):
    """A product of two affine forms, each through steps of its own."""

    summed: Summed
    forms: tuple[Form, Form]
    steps: tuple[tuple[Applied, ...], tuple[Applied, ...]]
    dtype: np.dtype[np.floating]


Part = Counted | Paired


def parts_of(analysis: Analysis, total: Value) -> list[Part]:
    """`total` is made by a sum or a `dot`."""
    at = np.arange(total.size)
    with np.errstate(all="ignore"):
        return _Splitter(analysis, total).apart(Pick(total, at), Summed(ones(at), (), at, at))


class _Splitter:
    def __init__(self, analysis: Analysis, total: Value) -> None:
        self.analysis, self.elements, self.total = analysis, analysis.elements, total

    def counted(self, term: Term, summed: Summed) -> Counted:
        equality, length = self.analysis.equality, len(summed.weights)
        size = equality.likely_groups([term, *summed.steps], length, summed.outputs)
        return Counted(summed, term, size)

    def few(self, term: Term, summed: Summed) -> Counted:
        part = self.counted(term, summed)
        if part.size > _WORTHWHILE * self.analysis.terms:
            raise Declined("its terms are not affine in the data, nor squares, and few are equal")
        return part

    def split(self, pick: Pick, summed: Summed) -> list[Part]:
        self.analysis.visit(pick)
        pick, cases = self.elements.resolved(pick)
        if self.elements.is_known(pick):
            return [self.data(pick, summed)]
        whole, terms = self.counted(pick, summed), self.analysis.terms
        if whole.size <= min(_FEW_GROUPS, terms / 16):
            return [whole]
        if self.analysis.is_table(pick.value):
            return [self.few(pick, summed)]
        try:
            parts = [x for rows, own in cases for x in self.split(own, summed.of(_all(rows)))]
            parts = parts if cases else self.apart(pick, summed)
        except Declined:
            if whole.size > _WORTHWHILE * terms:
                raise
            return [whole]
        is_smaller = sum(x.size for x in parts if isinstance(x, Counted)) < whole.size
        return parts if is_smaller else [self.few(pick, summed)]

    def data(self, pick: Pick, summed: Summed) -> Counted:
        numbers, dtype = self.elements.numbers(pick), pick.value.dtype
        if not numbers.strides[0] or not np.isfinite(numbers).all():
            return self.few(pick, summed)
        return self.few(number(1, dtype, pick.at), summed.times(numbers))

    def apart(self, pick: Pick, summed: Summed) -> list[Part]:
        op, elements = pick.value.op, self.elements
        assert op is not None
        if op.kind in ("sum", "dot"):
            width = places.width_of(op)
            self.analysis.budget.hold(_BYTES_PER_TERM * len(pick.at) * width)
            reduced = places.terms_of(op, pick.at)
            picks = [Pick(x, own.whole.ravel()) for x, own in zip(op.args, reduced, strict=True)]
            owners = np.broadcast_to(np.arange(len(pick.at))[:, None], (len(pick.at), width))
            summed = summed.of(owners.reshape(-1))
            if pick.value is self.total:
                summed = summed._replace(rows=np.arange(len(summed.weights), dtype=np.int32))
            is_sum = op.kind == "sum"
            return self.split(picks[0], summed) if is_sum else self.product("mul", picks, summed)
        args = elements.operands(pick) if elements.is_pointwise(op) else []
        if len(signs := definition(op).signs) > 1 and self.is_centring(args):
            one = [Block([Addend(ones(pick.at), None)])]
            return [Paired(summed, (affine(self.analysis, pick), one), ((), ()), pick.value.dtype)]
        if signs:
            weights = (summed if sign > 0 else summed.times(np.array(-1.0)) for sign in signs)
            return [x for parts in map(self.split, args, weights) for x in parts]
        if op.kind in ("mul", "div"):
            return self.product(op, args, summed)
        if _is_square(op):
            return [self.paired([args[0]] * 2, summed)]
        if steps := _as_steps(op, args):
            return [x for step, arg in steps for x in self.split(arg, summed.times(None, step))]
        if op.kind == "log" or library_function(op) in ("xlogy", "xlog1py"):
            return self.logarithm(op, args, summed)
        if op.kind in ("cos", "sin"):
            return self.wave(op, args[0], summed)
        ratio, term = separated(self.analysis.equality, pick, summed.steps, summed.outputs)
        return [self.few(term, summed.times(ratio))]

    def is_centring(self, args: list[Pick]) -> bool:
        """Whether the differences may be exact, where that of two totals would lose digits."""
        for data, other in (args, args[::-1]):
            data, other = (self.elements.resolved(x)[0] for x in (data, other))
            if self.elements.is_known(data) and self.analysis.is_table(other.value):
                numbers = self.elements.numbers(data).astype(float)
                return bool(0 < _FAR_FROM_ZERO * numbers.std() < abs(numbers.mean()))
        return False

    def product(self, op: Op | str, sides: list[Pick], summed: Summed) -> list[Part]:
        inner, ratio, step, groups = self.analysis.scaled(op, sides)
        if groups > 1 and step is not None and step.op == "mul":
            left, right = (self.peeled(side)[0].value for side in sides)
            if left is right or groups > _WORTHWHILE * self.analysis.terms:
                return [self.paired(sides, summed)]
        if groups > _WORTHWHILE * self.analysis.terms:
            raise Declined("its terms have a divisor that differs from row to row")
        return self.split(inner, summed.times(ratio, step))

    def peeled(self, pick: Pick) -> tuple[Pick, Summed]:
        """Without the factors that are data, or are the same in many rows; and those."""
        factors = Summed(ones(pick.at), (), pick.at, pick.at)
        while True:
            pick = self.elements.resolved(pick)[0]
            op = pick.value.made_by("mul", "div", "neg")
            if op is None or self.elements.is_known(pick) or self.analysis.is_table(pick.value):
                return pick, factors
            args = self.elements.operands(pick)
            if op.kind == "neg":
                pick, factors = args[0], factors.times(np.array(-1.0))
                continue
            inner, ratio, step, groups = self.analysis.scaled(op, args)
            if groups > _WORTHWHILE * self.analysis.terms:
                return pick, factors
            pick, factors = inner, factors.times(ratio, step)

    def paired(self, sides: list[Pick], summed: Summed) -> Paired:
        left, first = self.peeled(sides[0])
        right, second = (left, first) if sides[0] is sides[1] else self.peeled(sides[1])
        form = affine(self.analysis, left)
        is_same = left.value is right.value and np.array_equal(left.at, right.at)
        forms = form, form if is_same else affine(self.analysis, right)
        self.analysis.budget.hold(nbytes_of(form) + (0 if is_same else nbytes_of(forms[1])))
        summed = summed.times(first.weights).times(second.weights)
        for slope in (x.slope for own in forms for block in own for x in block.addends):
            if slope is not None:
                self.few(slope, summed)
        return Paired(summed, forms, (first.steps, second.steps), left.value.dtype)

    def logarithm(self, op: Op, args: list[Pick], summed: Summed) -> list[Part]:
        """log(d·x) is log d + log x for positive d, whatever x is."""
        elements, how = self.elements, op if len(args) == 1 else "log"
        *factor, x = (elements.resolved(each)[0] for each in args)
        is_near_one = library_function(op) == "xlog1py"
        if factor and elements.is_known(factor[0]):
            weights = elements.numbers(factor[0])
            if not len(rows := np.flatnonzero(weights)):
                return []
            factor, x, summed = [], x.of(rows), summed.times(weights).of(rows)
            if is_near_one:
                return [self.few(Applied("log1p", [x]), summed)]
        if is_near_one and elements.is_known(x):
            logs, rest = np.log1p(elements.numbers(x), dtype=float), []
        else:
            ratio, term = (None, x) if is_near_one else separated(self.analysis.equality, x)
            rest = [self.few(Applied(op if factor else how, [*factor, term]), summed)]
            if ratio is None:
                return [*rest]
            logs = np.log(ratio)
        if not np.isfinite(logs).all():
            raise Declined("it takes the logarithm of data that are not all positive")
        one = factor[0] if factor else number(1, x.value.dtype, x.at)
        return [*rest, self.few(one, summed.times(logs))]

    def wave(self, op: Op, angle: Pick, summed: Summed) -> list[Part]:
        """The sine or cosine of a sum of angles."""
        shift, term = shifted(self.analysis.equality, angle)
        if shift is None:
            return [self.few(Applied(op, [term]), summed)]
        other, sign = ("sin", -1) if op.kind == "cos" else ("cos", 1)
        return [
            self.few(Applied(op, [term]), summed.times(np.cos(shift))),
            self.few(Applied(other, [term]), summed.times(sign * np.sin(shift))),
        ]


def _all(rows: Array | None) -> Array:
    assert rows is not None
    return rows


def _is_square(op: Op) -> bool:
    return definition(op).degrees(op) in ((2,), (2, 0))


def _as_steps(op: Op, args: list[Pick]) -> list[tuple[Applied, Pick]]:
    """An operation as a sum of linear steps, each with its operand."""
    if op.kind == "select":
        flag, x, y = args
        zero = number(0, x.value.dtype, x.at)
        return [(Applied(op, [flag, None, zero]), x), (Applied(op, [flag, zero, None]), y)]
    if op.kind in ("gate", "stop_gradient", "convert") and args[-1].value.type.is_float:
        return [(Applied(op, [*args[:-1], None]), args[-1])]
    return []
