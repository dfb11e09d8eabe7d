"""Taking the active part of a sum over data outside it, so that the data are only added up."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.calculus.sums import Factored, factored
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Op, Region, Shape, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite import Context, Pass, switch

FACTOR = switch("factor_sum", "value", "Take active factors and addends out of a sum over data.")
FACTORED = rule("factor-sum", "invariant part of a sum", "Σ (c + k·x[j]) = n·c + k·Σ x[j]")

_LARGEST_CONSTANT = 1e4
#: The check for overflow is a test, a branch and their copies.
_KERNELS_TO_CHECK = 4

Build = Callable[[Builder], Value]


def _plain_sum(b: Builder, found: Factored, full: Shape, axes: Shape) -> Value:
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


def _run(region: Region, context: Context) -> Region | None:
    def factor(b: Builder, op: Op) -> Sequence[Value] | None:
        if op.kind != "sum" or not op.result.type.is_float:
            return None
        (x,) = op.args
        axes = op.params["axes"]
        found = factored(x, axes) if x.active else None
        build = None if x.active else _with_constant_outside(op)
        if found is not None:
            build = partial(_plain_sum, found=found, full=x.shape, axes=axes)
        if build is None:
            return None
        on, site = context.target, fingerprint("sum", [op])
        new = estimate.work([op], on) + _KERNELS_TO_CHECK * on.launch * bool(found)
        # A constant factor costs an iteration through memory, and an active one its derivative.
        old = estimate.work([op], on) + x.type.nbytes * on.byte
        if found is not None:
            old = estimate.gradient([*(step for step, _ in found.steps), op], on)
        if not context.pays(FACTOR, site, old, new, op):
            return None
        total = b.reshape(build(b), op.result.shape)
        context.rewrote(FACTORED, op, side_of(op.result), side_of(total), site=site)
        return [total]

    return if_rewritten(region, factor)


SUMS = Pass("sums", "Takes the active part of a sum over data outside it.", _run, (FACTOR,))
