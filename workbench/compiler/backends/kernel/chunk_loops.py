"""The loops over a batch's chunks: runs of them over threads, and the chunks of a run in order."""

from collections.abc import Callable, Sequence
from functools import partial

from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.indices import ZERO, Index, bounded
from workbench.compiler.backends.kernel.ir import OFFSET, Node
from workbench.compiler.backends.kernel.layout import along
from workbench.compiler.backends.kernel.nests import copy
from workbench.compiler.backends.kernel.transposing import contiguous
from workbench.compiler.backends.kernel.views import Buffer, Mapped, window
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import Value

#: A chunk's part of an operand is transposed ahead of its loops only if it fits in the cache.
_LARGEST_TRANSPOSED = 2**19


def emit_chunks(
    arrays: Arrays, op: Chunks, targets: Sequence[Buffer], body: Callable[[list[Buffer]], object]
) -> None:
    """`body` emits one chunk, with a place for each of its results."""
    b, loops = arrays.b, _Loops(arrays, op, targets, body)
    shared = {x: arrays[x] for x in free_values(op.body) if x in op.lanes}
    for x, view in shared.items():
        arrays[x] = contiguous(arrays, view, along(x.shape, op.lanes[x], arrays.schedule.width), 2)
    if op.chunking.is_threaded and op.runs > 1 and not b.is_parallel:
        b.parallel(op.runs, loops.run)
    else:
        b.loop(op.runs, [], lambda counter, _: loops.run(counter))
    arrays.views |= shared


def emit_thread(
    arrays: Arrays, op: Chunks, targets: Sequence[Buffer], body: Callable[[list[Buffer]], object]
) -> None:
    """The run of chunks that one thread of a GPU takes."""
    _Loops(arrays, op, targets, body).run(arrays.b.thread(op.runs))


class _Loops:
    def __init__(
        self,
        arrays: Arrays,
        op: Chunks,
        targets: Sequence[Buffer],
        body: Callable[[list[Buffer]], object],
    ) -> None:
        self._arrays, self._op, self._targets, self._body = arrays, op, targets, body

    def _row(self, position: int, run: Index) -> Buffer:
        type = self._op.body.results[position].type
        return self._targets[position].part(type, [run, *[ZERO] * len(type.shape)])

    def _clear(self, position: int, run: Index) -> None:
        arrays, x = self._arrays, self._op.totals[position]
        zeros = Mapped(arrays.b, x.type, lambda _: arrays.b.constant(0, x.dtype))
        copy(zeros, self._row(position, run), arrays.layout(x), arrays.schedule)

    def run(self, counter: Node) -> list[Node]:
        """The last run may have fewer chunks than the others."""
        b, op, run = self._arrays.b, self._op, Index.of(counter)
        if op.chunking.run == 1:
            return self._chunk(run, run)
        for position in op.totals:
            self._clear(position, run)

        def step(within: Node, _: list[Node]) -> list[Node]:
            # On a GPU, neighbouring threads take neighbouring members at each step.
            strides = (1, op.runs) if self._arrays.schedule.block else (op.chunking.run, 1)
            number = run * strides[0] + Index.of(within) * strides[1]
            if not op.count % op.chunking.run:
                return self._chunk(number, run)
            node = number.node(b)
            chunk = partial(self._chunk, bounded(node, op.count), run)
            return b.branch((node >= op.count).cast(OFFSET), [chunk, list])

        return b.loop(op.chunking.run, [], step)

    def _chunk(self, number: Index, run: Index) -> list[Node]:
        """The last chunk is moved back to fit, so it may repeat members of the one before."""
        arrays, op, members = self._arrays, self._op, self._op.chunking.members
        (counter, *params), first = op.body.params, number * members
        if op.size % members:
            first = bounded(first.node(arrays.b), op.size - members + 1)

        def starts(x: Value) -> list[Index]:
            return [first if k == op.axes[x] else ZERO for k in range(len(x.shape))]

        arrays[counter] = arrays.registers(counter, lambda _: number.node(arrays.b))
        for whole, x in zip(op.args, params, strict=False):
            arrays[x] = window(arrays[whole], x.type, starts(x))
            if x in arrays.layouts and not arrays.is_small(x):
                reuse = 2 * (x.type.nbytes <= _LARGEST_TRANSPOSED)
                arrays[x] = contiguous(arrays, arrays[x], arrays.layout(x), reuse)
        for position, x in op.totals.items():
            total = self._row(position, run).sealed()
            arrays[x] = arrays.registers(x, total.at) if arrays.is_small(x) else total
        self._body(
            [
                target.part(x.type, starts(x)) if x in op.axes else self._row(k, run)
                for k, (target, x) in enumerate(zip(self._targets, op.body.results, strict=True))
            ]
        )
        return []
