"""Taking the active part of a sum over data outside it, so that the data are only added up."""

import math
from collections.abc import Callable

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sums import Factored, factored
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.rewrite import Pass, switch
from workbench.compiler.rewrite.local import LocalRewrites, Match, Proposal

FACTOR = switch("factor_sum", "value", "Take active factors and addends out of a sum over data.")
FACTORED = rule("factor-sum", "invariant part of a sum", "Σ (c + k·x[j]) = n·c + k·Σ x[j]")
REWRITES = LocalRewrites()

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


@REWRITES.on("sum(x)", FACTORED, FACTOR)
def _constant_outside(match: Match, x: Value) -> Proposal | None:
    """XLA would write c·x to memory before it sums (c·x)·y."""
    if x.active:
        return None
    op, on, (factor, rest) = match.op, match.context.target, _unscaled(x)
    if abs(factor) == 1:
        return None
    summing = estimate.work([op], on)
    return Proposal(
        lambda b: b.emit("mul", factor, b.emit("sum", rest(b), **op.params)),
        (summing + x.type.nbytes * on.byte, summing),
    )


@REWRITES.on("sum(x)", FACTORED, FACTOR)
def _active_part_outside(match: Match, x: Value) -> Proposal | None:
    """The terms then need no derivative."""
    op, on, axes = match.op, match.context.target, match.op.params["axes"]
    if not x.active or (found := factored(x, axes)) is None:
        return None
    old = estimate.gradient([*(step for step, _ in found.steps), op], on)
    return Proposal(
        lambda b: b.reshape(_plain_sum(b, found, x.shape, axes), op.result.shape),
        (old, estimate.work([op], on) + _KERNELS_TO_CHECK * on.launch),
    )


SUMS = Pass("sums", "Takes the active part of a sum over data outside it.", REWRITES.run, (FACTOR,))
