"""A region of the tensor IR as the kernel IR of a whole kernel, with its arguments."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.compiler.backends.kernel.arrays import Arrays, is_literal
from workbench.compiler.backends.kernel.chunk_loops import emit_thread
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.emitter import Emitter, mark_layouts
from workbench.compiler.backends.kernel.ir import Block
from workbench.compiler.backends.kernel.layout import along, row_major
from workbench.compiler.backends.kernel.memory import prune
from workbench.compiler.backends.kernel.prepare import prepared
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.kernel.views import Buffer, ViewBuilder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import Region, Value

#: Each of a GPU's threads would store its own copy of a literal that it indexes.
_LARGEST_IN_A_THREAD = 16


class Lowered(NamedTuple):
    body: Block
    #: The constants that the kernel takes as operands, after the region's parameters.
    constants: list[Value]
    #: For each argument, the axis that is innermost in memory; or None, for row-major order.
    innermost: list[int | None]


def lowered(region: Region, schedule: Schedule) -> Lowered:
    """The kernel's arguments are its operands and then its results. `region` is spent.

    For a GPU, a region that is one `Chunks` gives the code for one run of them.
    """
    region, b = prepared(region), ViewBuilder()
    arrays, constants = Arrays(b, schedule), _constants(region, schedule)
    batch = next((x for x in region.ops if schedule.block and isinstance(x, Chunks)), None)
    given, axes = [*region.params, *constants], _batch_axes(batch) if batch else {}
    arguments = [*given, *region.results]
    innermost = list(map(axes.get, arguments))
    buffers = [
        Buffer(b, x.type, b.argument(k), _strides(x, axis))
        for k, (x, axis) in enumerate(zip(arguments, innermost, strict=True))
    ]
    arrays.views |= zip(given, buffers, strict=False)
    mark_layouts(arrays, region)
    if batch:
        assert region.ops == [batch] and region.results == batch.results
        body = batch.body
        emit_thread(arrays, batch, buffers[len(given) :], lambda x: Emitter(arrays, body, x).run())
    else:
        Emitter(arrays, region, buffers[len(given) :]).run()
    prune(b.root)
    return Lowered(b.root, constants, innermost)


def _constants(region: Region, schedule: Schedule) -> list[Value]:
    def is_operand(x: Value) -> bool:
        is_large = bool(schedule.block) and x.size > _LARGEST_IN_A_THREAD
        return not is_literal(x) or (is_large and uniform(x) is None)

    inside = [region, *(own for op in region.walk() for own in op.regions)]
    used = (x for own in inside for xs in (own.results, *(op.args for op in own.ops)) for x in xs)
    return [x for x in dict.fromkeys(used) if x.is_const and is_operand(x)]


def _batch_axes(op: Chunks) -> Mapping[Value, int]:
    """With these innermost, neighbouring threads read and write neighbouring elements."""
    operands = zip(op.args, op.body.params[1:], strict=False)
    results = zip(op.results, op.body.results, strict=True)
    return {x: op.axes.get(own, 0) for x, own in (*operands, *results) if not x.is_const}


def _strides(x: Value, innermost: int | None) -> tuple[int, ...]:
    return row_major(x.shape) if innermost is None else along(x.shape, innermost, 1).strides
