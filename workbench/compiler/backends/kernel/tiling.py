"""Straight-line code on large arrays, as chunks whose own arrays stay in the cache.

A chunk of rows goes through the value and back through its gradient before the next starts. Where
that must wait for a result of all the rows, the large arrays are computed again and not stored.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from workbench.compiler.analysis.axes import Index, indices_of
from workbench.compiler.analysis.batches import Batch
from workbench.compiler.analysis.dense import (
    UNCACHED,
    Sweep,
    is_narrowed,
    sweeps_in,
)
from workbench.compiler.backends.kernel.arithmetic import COSTS
from workbench.compiler.backends.kernel.chunks import Cutter, Finish
from workbench.compiler.backends.kernel.editing import made
from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.ir.dataflow import cone, dependents, inputs_of, operands, users
from workbench.compiler.ir.nodes import Op, Region, Value, kind_of
from workbench.compiler.ir.table import definition

#: An element's way to main memory and back takes as long as this many instructions.
_STORING = 100
#: An array of so many bytes is not stored if it is so many times as large as what it is made from.
_HUGE, EXPANSION = 2**25, 8


def instructions(op: Op) -> float:
    """About how many it would take as scalars."""
    kind = kind_of(op)
    return 0 if kind in AFFINE else definition(op).units(op) * COSTS.get(kind, 1)


def tiled(
    region: Region,
    choose: Callable[[Sweep], Chunking | None],
    finish: Finish,
    outer: Mapping[Value, int],
    least: float = UNCACHED,
) -> Region:
    """`region` is spent. If it is the body of a chunk, `outer` has the batch axes of that.

    A sweep starts from an array of at `least` so many bytes.
    """
    declined = set[Value]()
    while True:
        sweeps = (x for x in sweeps_in(region.ops, least) if x.narrowed)
        for sweep in sorted(sweeps, key=_merit, reverse=True):
            own = ((op.results[0], index.result) for op, index in sweep.indices.items())
            if sweep.narrowed <= declined or not outer.items().isdisjoint(own):
                continue
            if chunking := choose(sweep):
                region, batch = _Separation(region, sweep).parts()
                region = Cutter(batch, chunking).applied_to(region, finish)
                break
            declined |= sweep.narrowed
        else:
            return region


def _merit(sweep: Sweep) -> float:
    """Its work, less that of adding up the chunks' sums, and of reading arrays in short strips."""
    made, total = {x for op in sweep.indices for x in op.results}, 0.0
    for op, index in sweep.indices.items():
        given = ((x, k) for x, k in zip(op.args, index.args, strict=True) if x not in made)
        strips = sum(x.size for x, k in given if k and math.prod(x.shape[k + 1 :]) == 1)
        total += instructions(op) - 2 * strips
    return total - 16 * sweep.summed


class _Separation:
    """Makes a sweep a batch, which shares no value with other operations but its own results."""

    def __init__(self, region: Region, sweep: Sweep) -> None:
        self._region, self._sweep = region, sweep
        self._batch = Batch([], sweep.size, {}, set())
        self._makers = {x: op for op in region.ops for x in op.results}
        self._inputs: list[Op] = []
        self._sources: dict[tuple[Value, int], Value] = {}
        self._is_cheap: dict[Value, bool] = {}
        #: The values that are never computed a second time.
        self._kept = {x for x, op in self._makers.items() if op.regions or is_narrowed(x)}
        self._kept |= {x for x in self._makers if x.type.nbytes < UNCACHED}
        self._kept |= {op.results[0] for op, own in sweep.indices.items() if own.result is None}
        #: The values that only the sweep needs.
        self._private, used_by = set[Value](), users(region.ops)
        for x in reversed(self._makers):
            is_inner = (
                y in sweep.indices or self._private.issuperset(y.results) for y in used_by[x]
            )
            if x not in region.results and all(is_inner):
                self._private.add(x)

    def parts(self) -> tuple[Region, Batch]:
        """The new region, and the batch among its operations."""
        batch, ops, inside = self._batch, self._region.ops, self._sweep.indices
        for op, index in inside.items():
            self._add(op, index, op.results)
        after = dependents(ops, (x for op in inside for x in op.results))
        earlier = [op for op in ops if after.isdisjoint(op.results)]
        later = [op for op in ops if op not in inside and not after.isdisjoint(op.results)]
        ops = [*earlier, *self._inputs, *batch.ops, *self._with_recomputation(later)]
        live = dict.fromkeys(cone(ops, self._region.results))
        batch.ops = [op for op in batch.ops if op in live]
        return Region(self._region.params, list(live), self._region.results), batch

    def _add(self, op: Op, index: Index, results: list[Value]) -> None:
        pairs = zip(op.args, index.args, strict=True)
        args = [x if k is None else self._source(x, k) for x, k in pairs]
        self._batch.ops.append(replace(op, args=args, results=results))
        if index.result is None:
            self._batch.partial.update(results)
        else:
            self._batch.axes |= dict.fromkeys(results, index.result)

    def _source(self, x: Value, axis: int) -> Value:
        """What stands for `x` where the batch is along this axis of it."""
        op = self._makers.get(x)
        if op in self._sweep.indices:
            return x
        if (x, axis) in self._sources:
            return self._sources[x, axis]
        index = op and next((own for own in indices_of(op) if own.result == axis), None)
        if op and index and self._moves_in(x):
            results = [own.fresh() for own in op.results]
            self._add(op, index, results)
            self._sources |= {(a, axis): b for a, b in zip(op.results, results, strict=True)}
        else:
            self._sources[x, axis] = made(self._inputs, "reshape", [x], x.type, shape=x.shape)
            self._batch.axes[self._sources[x, axis]] = axis
        return self._sources[x, axis]

    def _moves_in(self, x: Value) -> bool:
        return x in self._private or (x.type.nbytes >= UNCACHED and self._is_recomputed(x))

    def _recipe(self, values: Iterable[Value]) -> list[Op]:
        """The operations that make `values` from those that are kept."""
        return cone(self._region.ops, values, self._kept)

    def _is_recomputed(self, x: Value) -> bool:
        if x not in self._is_cheap:
            ops = self._recipe([x])
            read = sum(own.type.nbytes for own in inputs_of(ops))
            work = sum(instructions(op) / (1 + (op.kind == "dot")) for op in ops)
            work += read * _STORING / 2 / x.dtype.itemsize
            is_huge = x.type.nbytes >= max(_HUGE, EXPANSION * read)
            self._is_cheap[x] = bool(ops) and (is_huge or work <= _STORING * x.size)
        return self._is_cheap[x]

    def _with_recomputation(self, later: list[Op]) -> list[Op]:
        """`later`, after its own copy of the batch's large arrays that are not worth storing."""
        needed = dict.fromkeys(x for op in later if not op.regions for x in operands(op))
        stored = {*self._region.results, *(x for op in later if op.regions for x in operands(op))}
        again = [x for x in needed if x in self._batch.axes and x not in stored]
        copies: dict[Value, Value] = {}
        ops = []
        for op in self._recipe(filter(self._is_recomputed, again)):
            results = [x.fresh() for x in op.results]
            ops.append(replace(op, args=[copies.get(x, x) for x in op.args], results=results))
            copies |= zip(op.results, results, strict=True)
        return [*ops, *(replace(op, args=[copies.get(x, x) for x in op.args]) for op in later)]
