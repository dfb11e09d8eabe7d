"""Copying an array into another layout, for code that reads it many times along another axis."""

from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.indices import Index, Position, with_axis
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.layout import Layout, along
from workbench.compiler.backends.kernel.nests import Nest, copy, probed
from workbench.compiler.backends.kernel.views import Buffer, View


def contiguous(arrays: Arrays, view: View, layout: Layout, reuse: int) -> View:
    """`view`, or a copy in `layout` if that pays. It is hoisted as far as it can be."""
    b, probe = arrays.b, probed(arrays.b, layout, view.at)
    if layout.axis is None or layout.width == 1 or probe.is_contiguous(layout.axis):
        return view
    if b.within_arms(probe.depth) == b.depth and reuse < 2:
        return view
    with b.hoisted(b.within_arms(probe.depth)):
        target = b.buffer(view.type, layout.strides)
        shape, width = layout.shape, arrays.schedule.width
        others = (k for k in layout.order if shape[k] >= width and probe.is_contiguous(k))
        if (axis := next(others, None)) is None or shape[layout.axis] < width:
            return copy(view, target, layout, arrays.schedule)
        return _in_squares(arrays, view, target, along(shape, layout.axis, width), axis)


def _in_squares(arrays: Arrays, view: View, target: Buffer, layout: Layout, axis: int) -> Buffer:
    """`view` is contiguous along `axis`. Squares of vectors are transposed in registers."""
    b, width, lanes = arrays.b, layout.width, layout.axis or 0
    run, pending = Index.static(range(width)), list[Position]()

    def visit(position: Position) -> None:
        """A tile's positions come in order along `axis`, so a square is whole at its last."""
        index = position[axis]
        start = index.offsets[0] - index.offsets[0] % width
        if position[lanes].lanes < width or start + width > layout.shape[axis]:
            target.put(position, view.at(position))
            return
        pending.append(position)
        if len(pending) == width:
            first = with_axis(pending[0], axis, pending[0][axis] + run)
            corner = first[lanes] - run
            rows = [view.at(with_axis(first, lanes, corner + k)) for k in range(width)]
            for own, column in zip(pending, transposed(rows, width), strict=True):
                target.put(own, column)
            pending.clear()

    with b.probing(layout.shape) as whole:
        whole.cost = 4
    order = sorted(layout.order, key=lambda k: k == axis)
    Nest(b, arrays.schedule, layout, whole, (), {axis: width}, order).run(visit)
    return target.sealed()


def transposed(rows: list[Node], width: int) -> list[Node]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    b, bit = rows[0].builder, 1
    while bit < width:
        rows = [
            b.assemble([(rows[i & ~bit | k & bit], k & ~bit | i & bit) for k in range(width)])
            for i in range(width)
        ]
        bit *= 2
    return rows
