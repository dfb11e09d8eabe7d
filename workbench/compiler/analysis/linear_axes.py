"""Finding the batch axes of a linear map: those along which it treats each slice on its own.

Each such slice is a member of the batch, and no matrix has to join one member to another. The batch
may come from `vmap`, or be every element of an elementwise recurrence.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.compiler.analysis.axes import arrival
from workbench.compiler.analysis.linearity import dependent_in_body
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Loop, Op, Shape, Value
from workbench.compiler.ir.table import following_axis, linear_operands


class BatchAxes(NamedTuple):
    """`axes` are at the same place in every source and target. Some members share one matrix."""

    axes: tuple[int, ...]
    shape: Shape
    shared: tuple[bool, ...]

    def width(self, values: Sequence[Value]) -> int:
        """How many numbers of these values there are in one member."""
        return sum(value.size for value in values) // math.prod(self.shape)

    @property
    def matrices(self) -> Shape:
        return tuple(1 if shared else n for n, shared in zip(self.shape, self.shared, strict=True))


def find_batch_axes(
    ops: Sequence[Op], sources: Sequence[Value], targets: Sequence[Value]
) -> BatchAxes:
    """`ops` are the affine operations from the sources to the targets."""
    found = []
    for axis, n in enumerate(sources[0].shape):
        if n > 1 and all(value.shape[axis : axis + 1] == (n,) for value in (*sources, *targets)):
            walk = _Walk(dict.fromkeys(sources, axis))
            if walk.through(ops) and all(walk.axes.get(target, axis) == axis for target in targets):
                found.append((axis, n, walk.shared))
    return BatchAxes(*zip(*found, strict=True)) if found else BatchAxes((), (), ())


class _Walk:
    """Follows one axis through affine operations."""

    def __init__(self, axes: dict[Value, int]) -> None:
        self.axes = axes
        self.shared = True

    def through(self, ops: Sequence[Op]) -> bool:
        return all(self._step(op) for op in ops if any(x in self.axes for x in operands(op)))

    def _step(self, op: Op) -> bool:
        if isinstance(op, Loop):
            return self._loop(op)
        if (axis := arrival(op, self.axes)) is None:
            return False
        self.axes[op.result] = axis
        for k, arg in enumerate(op.args):
            if arg not in self.axes and k not in linear_operands(op):
                along = (own for own, n in enumerate(arg.shape) if n > 1)
                self.shared &= all(following_axis(op, k, own) != axis for own in along)
        return True

    def _loop(self, loop: Loop) -> bool:
        """Only the plain case: the batch is one axis throughout, and not in what is scanned."""
        found = {self.axes[x] for x in operands(loop) if x in self.axes}
        if len(found) > 1 or loop.writes or any(array in self.axes for array, _ in loop.reads):
            return False
        (axis,) = found
        n = next(x.shape[axis] for x in operands(loop) if x in self.axes)
        inside = dependent_in_body(loop, self.axes)
        carries = [carry for carry in loop.carries if carry.entry in inside]
        if any(carry.entry.shape[axis : axis + 1] != (n,) for carry in carries):
            return False
        self.axes |= {value: axis for carry in carries for value in (carry.entry, carry.exit)}
        return self.through(loop.body.ops) and all(
            self.axes.get(c.next, axis) == axis for c in carries
        )
