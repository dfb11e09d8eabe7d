"""Taking the active part of a sum over data outside it, so that the data are only added up."""

import math
from collections.abc import Callable, Sequence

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

Build = Callable[[Builder], Value]
#: A sum over some axes, which are kept with length 1.
Total = Callable[[Builder, Value], Value]


def _factored(x: Value, axes: Shape, total: Total, depth: int = 8) -> Build | None:
    """`total` of `x`, if that can be had with only inactive values left under the sign.

    A constant is split off only from a product, whose rounding has already cost the digits that
    the split could lose. Σ (x[j] - c) stays as it is.
    """
    if not x.active:
        return lambda b: total(b, x)
    op = x.made_by("mul", "div", "add", "sub", "neg")
    if op is None or not depth:
        return None
    varying = [arg for arg in op.args if any(arg.shape[axis] > 1 for axis in axes if arg.shape)]
    if len(varying) != 1 or (op.kind == "div" and varying[0] is op.args[1]):
        return None
    (inner,), shifts = varying, op.kind in ("add", "sub")
    rest = None if shifts and not inner.active else _factored(inner, axes, total, depth - 1)
    if rest is None:
        return None

    def operand(b: Builder, arg: Value) -> Value:
        return rest(b) if arg is inner else total(b, arg) if shifts else arg

    return lambda b: b.emit(op.kind, *(operand(b, arg) for arg in op.args))


def _plain_total(full: Shape, axes: Shape) -> Total:
    def total(b: Builder, x: Value) -> Value:
        own = tuple(axis for axis in axes if x.shape and x.shape[axis] > 1)
        kept = [1 if axis in own else n for axis, n in enumerate(x.shape)]
        repeats = math.prod(full[axis] for axis in axes if axis not in own)
        return b.emit("mul", repeats, b.reshape(b.emit("sum", x, axes=own), kept))

    return total


def weighted_sum(b: Builder, weights: Value, rows: Value) -> Value:
    """Σ weights[i]·rows[i], with what is active but the same in every row taken outside."""

    def total(b: Builder, x: Value) -> Value:
        if not x.shape or x.shape[0] == 1:
            return b.emit("mul", b.stack([b.emit("sum", weights, axes=(0,))]), x)
        if weights.size > weights.shape[0]:
            return b.stack([b.emit("sum", b.emit("mul", weights, x), axes=(0,))])
        flat = b.reshape(weights, weights.shape[:1])
        return b.stack([b.emit("dot", flat, x, dims=(((0,), (0,)), ((), ())), exact=True)])

    build = _factored(rows, (0,), total)
    return b.row(total(b, rows) if build is None else build(b), 0)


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
        build = (
            _factored(x, axes, _plain_total(x.shape, axes))
            if x.active
            else _with_constant_outside(op)
        )
        site = fingerprint("sum", [op])
        if build is None or not context.decide(FACTOR, site, True):
            return None
        total = b.reshape(build(b), op.result.shape)
        context.rewrote(FACTORED, op, Spelled.out(op.result), Spelled.out(total), site=site)
        return [total]

    return rewritten(region, factor)


SUMS = Pass("sums", "Takes the active part of a sum over data outside it.", _run, (FACTOR,))
