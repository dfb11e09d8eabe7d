"""Taking the active part of a sum over data outside it, so that the data are only added up."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from workbench.calculus.render import Spelled
from workbench.calculus.rules import rule
from workbench.ir.builder import Builder, rewritten
from workbench.ir.constants import uniform
from workbench.ir.fingerprint import fingerprint
from workbench.ir.nodes import Op, Region, Shape, Value
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

FACTOR = switch("factor_sum", "value", "Take active factors and addends out of a sum over data.")
FACTORED = rule("factor-sum", "invariant part of a sum", "Σ (c + k·x[j]) = n·c + k·Σ x[j]")

_LARGEST_CONSTANT = 1e4
_MOST_STEPS = 8
#: Fewer do not repay the check for overflow.
_FEWEST_TERMS = 2048

Build = Callable[[Builder], Value]
#: A sum over some axes, which are kept with length 1.
Total = Callable[[Builder, Value], Value]


class _Factored(NamedTuple):
    """A sum's terms are inactive `data`, taken through `steps` that do not vary along its axes."""

    data: Value
    #: Each operation, and the operand by which the data come in.
    steps: list[tuple[Op, Value]]

    def applied(self, b: Builder, summed: Value, total: Total) -> Value:
        """The sum of the terms, from that of the data."""
        for op, inner in self.steps:
            shifts = op.kind in ("add", "sub")
            args = [summed if x is inner else total(b, x) if shifts else x for x in op.args]
            summed = b.emit(op.kind, *args)
        return summed


def _factored(x: Value, axes: Shape) -> _Factored | None:
    """A constant is split off only from a product, whose rounding has already cost the digits that
    the split could lose. Σ (x[j] - c) stays as it is.
    """
    steps: list[tuple[Op, Value]] = []
    while x.active:
        op = x.made_by("mul", "div", "add", "sub", "neg")
        if op is None or len(steps) == _MOST_STEPS:
            return None
        varying = [arg for arg in op.args if any(arg.shape[k] > 1 for k in axes if arg.shape)]
        if len(varying) != 1 or (op.kind == "div" and varying[0] is op.args[1]):
            return None
        (x,) = varying
        if op.kind in ("add", "sub") and not x.active:
            return None
        steps.insert(0, (op, x))
    return _Factored(x, steps)


def _plain_sum(b: Builder, found: _Factored, full: Shape, axes: Shape) -> Value:
    """The data alone may overflow where the terms do not. Then all is scaled down and up again."""

    def own_axes(x: Value) -> Shape:
        return tuple(axis for axis in axes if x.shape and x.shape[axis] > 1)

    def scaled_total(b: Builder, x: Value) -> Value:
        return b.emit("mul", b.emit("mul", math.prod(full[axis] for axis in axes), scale), x)

    data, own = found.data, own_axes(found.data)
    first = b.emit("sum", data, axes=own)
    rescue = Op(
        kind="rescued_sum",
        args=[first, data],
        results=[Value(first.type), Value(first.type, name="scale")],
        params={"axes": own},
    )
    kept = [1 if axis in own else n for axis, n in enumerate(data.shape)]
    summed, scale = (b.reshape(x, kept) for x in b.append(rescue))
    summed = b.emit("mul", math.prod(full[axis] for axis in axes if axis not in own), summed)
    return b.emit("div", found.applied(b, summed, scaled_total), scale)


def weighted_sum(b: Builder, weights: Value, rows: Value) -> Value:
    """Σ weights[i]·rows[i], with what is active but the same in every row taken outside."""

    def total(b: Builder, x: Value) -> Value:
        if not x.shape or x.shape[0] == 1:
            return b.emit("mul", b.stack([b.emit("sum", weights, axes=(0,))]), x)
        if weights.size > weights.shape[0]:
            return b.stack([b.emit("sum", b.emit("mul", weights, x), axes=(0,))])
        flat = b.reshape(weights, weights.shape[:1])
        return b.stack([b.emit("dot", flat, x, dims=(((0,), (0,)), ((), ())), exact=True)])

    found = _factored(rows, (0,)) or _Factored(rows, [])
    return b.row(found.applied(b, total(b, found.data), total), 0)


def _unscaled(x: Value, depth: int = 4) -> tuple[float, Build]:
    """A product as a constant of size 1 or more, and the rest. The rest cannot overflow sooner."""
    number, op = uniform(x), x.made_by("mul", "neg")
    if number is not None and 1 <= abs(number) <= _LARGEST_CONSTANT:
        return float(number), lambda b: b.full(x.type, 1)
    if op is None or not depth:
        return 1, lambda b: x
    factors, builds = zip(*(_unscaled(arg, depth - 1) for arg in op.args), strict=True)
    if op.kind == "neg":
        return -factors[0], builds[0]
    return math.prod(factors), lambda b: b.emit("mul", *(build(b) for build in builds))


def _with_constant_outside(op: Op) -> Build | None:
    """XLA would write c·x to memory before it sums (c·x)·y."""
    factor, rest = _unscaled(op.args[0])
    if abs(factor) == 1:
        return None
    return lambda b: b.emit("mul", factor, b.emit("sum", rest(b), **op.params))


def _run(region: Region, context: Context) -> Region:
    def factor(b: Builder, op: Op) -> Sequence[Value] | None:
        if op.kind != "sum" or not op.result.type.is_float:
            return None
        (x,) = op.args
        axes = op.params["axes"]
        found = _factored(x, axes) if x.active else None
        build = None if x.active else _with_constant_outside(op)
        if found is not None:
            build = partial(_plain_sum, found=found, full=x.shape, axes=axes)
        site = fingerprint("sum", [op])
        if build is None or not context.decide(
            FACTOR, site, not found or x.size >= _FEWEST_TERMS, at=op
        ):
            return None
        total = b.reshape(build(b), op.result.shape)
        context.rewrote(FACTORED, op, Spelled.out(op.result), Spelled.out(total), site=site)
        return [total]

    return rewritten(region, factor)


SUMS = Pass("sums", "Takes the active part of a sum over data outside it.", _run, (FACTOR,))
