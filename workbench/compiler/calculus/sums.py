"""A sum whose terms are data under a few steps that are the same for every term."""

from collections.abc import Callable
from typing import NamedTuple

from workbench.compiler.analysis.linearity import linear_in
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Shape, Value
from workbench.compiler.ir.table import definition, is_elementwise

_MOST_STEPS = 8

#: A sum over some axes, which are kept with length 1.
Total = Callable[[Builder, Value], Value]


class Factored(NamedTuple):
    """A sum's terms are inactive `data`, taken through `steps` that do not vary along its axes."""

    data: Value
    #: Each operation, and the operand by which the data come in.
    steps: list[tuple[Op, Value]]

    def applied(self, b: Builder, summed: Value, total: Total) -> Value:
        """The sum of the terms, from that of the data."""
        for op, inner in self.steps:
            shifts = bool(definition(op).signs)
            args = [summed if x is inner else total(b, x) if shifts else x for x in op.args]
            summed = b.emit(op.kind, *args)
        return summed


def factored(x: Value, axes: Shape) -> Factored | None:
    """A constant is split off only from a product, whose rounding has already cost the digits that
    the split could lose. Σ (x[j] - c) stays as it is.
    """
    steps: list[tuple[Op, Value]] = []
    while x.active:
        op = x.op
        if op is None or not is_elementwise(op) or definition(op).is_flagged:
            return None
        varying = [arg for arg in op.args if any(arg.shape[k] > 1 for k in axes if arg.shape)]
        if len(varying) != 1 or linear_in(op, varying) is None or len(steps) == _MOST_STEPS:
            return None
        (x,) = varying
        if len(definition(op).signs) > 1 and not x.active:
            return None
        steps.insert(0, (op, x))
    return Factored(x, steps)


def weighted_sum(b: Builder, weights: Value, rows: Value) -> Value:
    """Σ weights[i]·rows[i], with what is active but the same in every row taken outside."""

    def total(b: Builder, x: Value) -> Value:
        if not x.shape or x.shape[0] == 1:
            return b.emit("mul", b.stack([b.emit("sum", weights, axes=(0,))]), x)
        if weights.size > weights.shape[0]:
            return b.stack([b.emit("sum", b.emit("mul", weights, x), axes=(0,))])
        flat = b.reshape(weights, weights.shape[:1])
        return b.stack([b.emit("dot", flat, x, dims=(((0,), (0,)), ((), ())), exact=True)])

    found = factored(rows, (0,)) or Factored(rows, [])
    return b.row(found.applied(b, total(b, found.data), total), 0)
