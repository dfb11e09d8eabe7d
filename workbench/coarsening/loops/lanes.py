"""Finding the axes along which a linear map treats each slice on its own.

Along such a lane no matrix has to be built: a batch from `vmap`, or every axis of an elementwise
recurrence.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.coarsening.loops.linear import dependent_in_body
from workbench.ir.analysis import operands
from workbench.ir.folds import spans_of
from workbench.ir.nodes import Loop, Op, Opaque, Shape, Value
from workbench.ir.ops import is_elementwise, linear_operands, subscripts_of


class Lanes(NamedTuple):
    """`axes` are at the same place in every source and target. Some lanes share one matrix."""

    axes: tuple[int, ...]
    shape: Shape
    shared: tuple[bool, ...]

    def width(self, values: Sequence[Value]) -> int:
        """How many numbers of these values there are in one lane."""
        return sum(value.size for value in values) // math.prod(self.shape)

    @property
    def matrices(self) -> Shape:
        return tuple(1 if shared else n for n, shared in zip(self.shape, self.shared, strict=True))


def find_lanes(ops: Sequence[Op], sources: Sequence[Value], targets: Sequence[Value]) -> Lanes:
    """`ops` are the affine operations from the sources to the targets."""
    found = []
    for axis, n in enumerate(sources[0].shape):
        if n > 1 and all(value.shape[axis : axis + 1] == (n,) for value in (*sources, *targets)):
            walk = _Walk(dict.fromkeys(sources, axis))
            if walk.through(ops) and all(walk.axes.get(target, axis) == axis for target in targets):
                found.append((axis, n, walk.shared))
    return Lanes(*zip(*found, strict=True)) if found else Lanes((), (), ())


def following_axis(op: Op, position: int, axis: int) -> int | None:
    """Where an operand's axis goes in the result, if `op` does the same to each slice along it."""
    x, params = op.args[position], op.params
    if is_elementwise(op) or op.kind == "broadcast":
        return axis
    if isinstance(op, Opaque):
        untouched: dict[tuple[int, int], int] = params["untouched"]
        return untouched.get((position, axis))
    match op.kind:
        case "reshape":
            before, shape = math.prod(x.shape[:axis]), op.result.shape
            same = (
                k
                for k, n in enumerate(shape)
                if n == x.shape[axis] and math.prod(shape[:k]) == before
            )
            return next(same, None)
        case "transpose":
            return int(params["axes"].index(axis))
        case "reverse":
            return None if axis in params["axes"] else axis
        case "slice":
            return axis if len(spans_of(params)[axis]) == x.shape[axis] else None
        case "concat":
            return None if axis == params["axis"] else axis
        case "sum":
            return None if axis in params["axes"] else axis - sum(k < axis for k in params["axes"])
        case "dot":
            *sides, out = subscripts_of(op)
            return out.index(sides[position][axis]) if sides[position][axis] in out else None
    return None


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
        arrivals = {
            following_axis(op, k, self.axes[x]) for k, x in enumerate(op.args) if x in self.axes
        }
        axis = arrivals.pop()
        if axis is None or arrivals:
            return False
        self.axes[op.result] = axis
        for k, arg in enumerate(op.args):
            if arg not in self.axes and k not in linear_operands(op):
                along = (own for own, n in enumerate(arg.shape) if n > 1)
                self.shared &= all(following_axis(op, k, own) != axis for own in along)
        return True

    def _loop(self, loop: Loop) -> bool:
        """Only the plain case: the lane is one axis throughout, and not in what is scanned."""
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
