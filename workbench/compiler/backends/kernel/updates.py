"""Updates of part of an array, made in place in its buffer."""

from jax import lax

from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.elements import indexed, window_starts
from workbench.compiler.backends.kernel.indices import Position
from workbench.compiler.backends.kernel.layout import Layout
from workbench.compiler.backends.kernel.nests import Nest, copy, probed
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.kernel.views import Buffer
from workbench.compiler.ir.nodes import Op, kind_of
from workbench.compiler.ir.ops.kept import SCATTERS

UPDATES = frozenset({"update", *SCATTERS})


def update(arrays: Arrays, op: Op, buffer: Buffer) -> Buffer:
    """`buffer` holds the first operand, and afterwards the result."""
    if op.kind != "update":
        return _scatter(arrays, op, buffer)
    whole, part, *starts = op.args
    target = buffer.part(part.type, window_starts(arrays, starts, whole.shape, part.shape))
    copy(arrays[part], target, arrays.layout(part), arrays.schedule)
    return buffer.sealed()


def _scatter(arrays: Arrays, op: Op, buffer: Buffer) -> Buffer:
    """Windows may overlap, so they go in order, and the lanes run only where no two can meet."""
    (whole, indices, updates), dims = op.args, op.params["dimension_numbers"]
    outer = [k for k in range(len(updates.shape)) if k not in dims.update_window_dims]
    apart = [*dims.update_window_dims, *(outer[k] for k in dims.scatter_indices_batching_dims)]
    preferred, width = arrays.layout(updates).axis, arrays.schedule.width
    longest = max(sorted(apart, reverse=True), key=lambda k: updates.shape[k], default=None)
    layout = Layout(updates.shape, preferred if preferred in apart else longest, width, False)

    def visit(position: Position) -> None:
        place, fits = indexed(arrays[indices], whole.shape, position, updates.shape, tuple(dims))
        old = buffer.at(place, is_sealed=False)
        how, new = SCATTERS[kind_of(op)], arrays[updates].at(position)
        new = new if how == "set" else ARITHMETIC[how](old, new)
        buffer.put(
            place, new if op.params["mode"] == lax.GatherScatterMode.CLIP else fits.select(new, old)
        )

    serial = Schedule(width, arrays.schedule.registers, arrays.schedule.unrolled, is_threaded=False)
    order = [*outer, *(k for k in layout.order if k not in outer)]
    probe = probed(arrays.b, layout, arrays[updates].at)
    Nest(arrays.b, serial, layout, probe, (), {}, order).run(visit)
    return buffer.sealed()
