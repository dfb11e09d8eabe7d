"""Independent axes of straight-line code on large arrays.

An axis is followed forward from one operation, for as long as each slice along it is computed apart
from the others. An array from outside may be read along any axis, or whole, at each of its uses. So
a pair potential has a batch of rows, though its rows and its columns come from the same points.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from workbench.compiler.analysis.axes import Index, indices_of, is_binning
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Op, Value, kind_of
from workbench.compiler.ir.ops.kept import CONVOLUTION
from workbench.compiler.ir.table import Cost, definition

#: Straight-line code on an array of this many bytes may be a kernel. With smaller ones, XLA may
#: compile a caller's whole loop as one function, which a call of a kernel would prevent.
LARGE = 2**12
#: An array of this many bytes does not stay in the first-level cache.
UNCACHED = 2**15
_NARROWING = 8


def is_large(op: Op, least: float = LARGE) -> bool:
    """Whether it computes with a large array, or is a convolution, which XLA is slow to start."""
    if kind_of(op) == CONVOLUTION:
        return True
    is_computing = not op.regions and definition(op).cost is not Cost.FREE
    return is_computing and any(x.type.nbytes >= least for x in (*op.args, *op.results))


def is_end(op: Op) -> bool:
    """Whether it is a product or a reduction, whose result cannot be computed where it is read."""
    return op.kind == "dot" or bool(definition(op).combines) or is_binning(op)


def is_narrowed(x: Value) -> bool:
    """Whether it is the result of such an operation, and much smaller than an operand of that."""
    return bool(x.op and is_end(x.op) and any(y.size >= _NARROWING * x.size for y in x.op.args))


@dataclass
class Sweep:
    """Operations in order, each with its share of one index."""

    size: int
    indices: dict[Op, Index]

    @property
    def summed(self) -> int:
        """The elements of the results that are sums over the index."""
        ends = ((op, index) for op, index in self.indices.items() if is_end(op))
        return sum(op.result.size for op, index in ends if index.result is None)

    @property
    def narrowed(self) -> set[Value]:
        """The results that are worth the sweep. A lone product or reduction has its own threads."""
        ends = [(op.result, index) for op, index in self.indices.items() if is_end(op)]
        narrow = {x for x, index in ends if index.result is None or is_narrowed(x)}
        return narrow if len(ends) > 1 or any(map(is_binning, self.indices)) else set()


def sweeps_in(ops: Sequence[Op], least: float = UNCACHED) -> Iterator[Sweep]:
    """One from each index of each operation on so many bytes, unless an earlier sweep has that."""
    indices, covered = cache(indices_of), set[tuple[Op, Index]]()
    last_use = {x: k for k, op in enumerate(ops) for x in operands(op)}

    def forward(place: int, index: Index | None) -> Iterator[tuple[Op, Index]]:
        #: The axis of each result so far, or None if it is complete only when the sweep is.
        axes: dict[Value, int | None] = {}
        sums, end = set[Value](), place
        for k, op in enumerate(ops[place:], place):
            if k > end:
                return
            if axes and axes.keys().isdisjoint(operands(op)):
                continue
            if op.kind == "transpose" and op.args[0] in sums:
                # A product can give its result in any order, at no cost.
                index = Index(1, (None,), None)
            elif axes:
                index = next((x for x in indices(op) if _continues(x, op, axes)), None)
            axes |= dict.fromkeys(op.results, index.result if index else None)
            if index:
                yield op, index
                sums.update(op.results if index.result is None and op.kind == "dot" else ())
                end = max(end, *(last_use.get(x, 0) for x in op.results))

    for place, op in enumerate(ops):
        for index in indices(op) if is_large(op, least) else ():
            if (op, index) not in covered:
                sweep = Sweep(index.length, dict(forward(place, index)))
                covered.update(sweep.indices.items())
                yield sweep


def _continues(index: Index, op: Op, axes: dict[Value, int | None]) -> bool:
    pairs = zip(op.args, index.args, strict=True)
    return all(k is not None and axes[x] == k for x, k in pairs if x in axes)
