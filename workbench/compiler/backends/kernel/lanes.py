"""Which axis of each array in a chunk of straight-line code is in the vector lanes.

Arrays that meet in elementwise work must agree, and a sum along the lanes ends in shuffles. So one
index is chosen for the whole chunk, and an array that lacks it has its natural layout.
"""

from collections import defaultdict
from collections.abc import Mapping

from workbench.compiler.analysis.axes import Axis, groups
from workbench.compiler.backends.kernel.layout import Layout, along, natural
from workbench.compiler.backends.kernel.tiling import instructions
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.table import definition

#: Where products are this share of the work, they suit the lanes to themselves.
_PRODUCTS = 0.5
#: The vector instructions that it takes to transpose one element.
_TRANSPOSING = 0.5


def lane_axes(body: Region, width: int) -> dict[Value, int]:
    ops = [op for op in body.ops if not op.regions]
    others = [op for op in ops if op.kind != "dot"]
    if sum(map(instructions, others)) <= (1 - _PRODUCTS) * sum(map(instructions, ops)):
        return {}
    links: dict[Axis, list[Axis]] = defaultdict(list)
    for group in (group for op in others for group in groups(op)):
        for axis in group:
            links[axis] += group
    largest = _largest(max(others, key=lambda op: bool(instructions(op)) * _largest(op).size))
    choices = [_spread((largest, k), links) for k, n in enumerate(largest.shape) if n > 1]
    return min([*choices[::-1], {}], key=lambda axes: _cost(body, others, axes, width))


def _largest(op: Op) -> Value:
    return max((*op.results, *op.args), key=lambda x: x.size)


def _spread(first: Axis, links: Mapping[Axis, list[Axis]]) -> dict[Value, int]:
    """An array that has the index twice takes the axis that is reached first."""
    found, work = dict([first]), [first]
    for axis in work:
        for x, k in links.get(axis, ()):
            if x not in found:
                found[x] = k
                work.append((x, k))
    return found


def _cost(body: Region, ops: list[Op], axes: Mapping[Value, int], width: int) -> float:
    """In vector instructions."""

    def layout(x: Value) -> Layout:
        own = axes.get(x, natural(x.shape, width).axis)
        return natural(x.shape, width) if own is None else along(x.shape, own, width)

    total = 0.0
    for op in ops:
        x = _largest(op)
        total += instructions(op) / x.size * layout(x).vectors
        if definition(op).combines and layout(x).axis in op.params["axes"]:
            total += op.result.size * 2 * width.bit_length()
    for x in (*body.params, *body.results):
        last = max((k for k, n in enumerate(x.shape) if n > 1), default=None)
        total += _TRANSPOSING * x.size * (last is not None and layout(x).axis != last)
    return total
