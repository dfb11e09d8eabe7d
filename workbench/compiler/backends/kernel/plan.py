"""Fusion: which arrays of a region are stored, and which of those share a loop nest.

An array that is not stored is computed where it is read. The operations are planned from the last
to the first, so each goes as late as its readers allow, and joins their nest if it can.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from workbench.compiler.backends.kernel.arithmetic import ARITHMETIC, COSTS
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.elements import (
    AFFINE,
    MOVEMENTS,
    PIECEWISE,
    reshaped_groups,
)
from workbench.compiler.backends.kernel.layout import Layout
from workbench.compiler.backends.kernel.updates import UPDATES
from workbench.compiler.ir.dataflow import free_values, operands
from workbench.compiler.ir.nodes import Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.table import definition

#: How a step reads an array: the operations, with their operands' positions, that move its elements
#: on the way. The empty path reads each element at the step's own position.
Path = tuple[object, ...]
#: For each step and path, how many times it reads the average element.
Reads = dict[tuple[int, Path], float]

#: The path of an array that a loop or a branch reads from within its regions.
INSIDE: Path = ("inside",)
#: The step that stands for the region's results. Steps are numbered from the last.
_RESULTS = -1
#: Storing an array and loading it again is worth this many instructions for each element.
STORE_COST = 6
#: Limits on the copies of an expression, and on its depth, which the generator recurses over.
_MOST_COPIES, _DEEPEST, _WIDENED = 16, 40, 8


@dataclass(eq=False)
class Fused:
    """Operations that share one nest: those whose results are stored, and reductions."""

    layout: Layout
    reduced: tuple[int, ...] = ()
    ops: list[Op] = field(default_factory=list)


def has_elements(op: Op) -> bool:
    return kind_of(op) in ARITHMETIC or kind_of(op) in MOVEMENTS


def _in_levels(ops: list[Op], is_late: Callable[[Op], bool]) -> list[Op]:
    """Each such operation, with what depends on it, follows all that do not need to wait for it."""
    levels: dict[Value, int] = {}
    for op in ops:
        level = max((levels.get(x, 0) for x in operands(op)), default=0)
        levels |= dict.fromkeys(op.results, level + is_late(op))
    return sorted(ops, key=lambda op: levels[op.results[0]])


class Plan:
    def __init__(self, arrays: Arrays, region: Region) -> None:
        self._arrays, self._results = arrays, set(region.results)
        self._steps: list[Op | Fused] = []
        self._nests: dict[Layout, list[int]] = defaultdict(list)
        self._reads: dict[Value, Reads] = defaultdict(dict)
        #: For an array in registers, the first step to run that reads it.
        self._needed_by: dict[Value, int] = defaultdict(lambda: _RESULTS)
        ops = self._ordered(region.ops)
        self._measure(ops)
        for x in region.results:
            self._read(x, {(_RESULTS, ("result",)): 1})
        for op in reversed(ops):
            self._place(op)
        self._dying: dict[int, list[Value]] = defaultdict(list)
        for x, reads in self._reads.items():
            self._dying[min((step for step, _ in reads), default=_RESULTS)].append(x)

    @property
    def steps(self) -> list[tuple[int, Op | Fused]]:
        """In the order that they run, with their numbers."""
        return list(enumerate(self._steps))[::-1]

    @property
    def stored(self) -> list[Value]:
        """The results of the steps. Every other array is computed where it is read."""
        groups = (step.ops if isinstance(step, Fused) else [step] for step in self._steps)
        return [x for ops in groups for op in ops for x in op.results]

    def overwritable(self, step: int, path: Path = ()) -> list[Value]:
        """The arrays that are last read by this step, and only along this path."""
        return [
            x
            for x in self._dying[step]
            if all(own == path for number, own in self._reads[x] if number == step)
        ]

    def is_only_scanned(self, x: Value) -> bool:
        reads = self._reads[x]
        return bool(reads) and all(
            step != _RESULTS
            and isinstance(loop := self._steps[step], Loop)
            and (x in loop.args[loop.carried :])
            for step, _ in reads
        )

    def _ordered(self, ops: list[Op]) -> list[Op]:
        # A step that uses a sum would keep the sum out of every later nest, such as the gradient's.
        if sums := {op.result for op in ops if self._is_long_reduction(op)}:
            ops = _in_levels(ops, lambda op: not sums.isdisjoint(operands(op)))
        # An update can be made in place only after every other read of its array.
        if any(kind_of(op) in UPDATES for op in ops):
            ops = _in_levels(ops, lambda op: kind_of(op) in UPDATES)
        return ops

    def _is_long_reduction(self, op: Op) -> bool:
        return bool(definition(op).combines) and not self._arrays.is_small(op.args[0])

    def _measure(self, ops: Iterable[Op]) -> None:
        """What an element would cost if nothing before it were stored, and where chains are cut."""
        self._costs: dict[Value, float] = {}
        self._anchors: set[Value] = set()
        depths: dict[Value, int] = {}
        for op in filter(has_elements, ops):
            own = 0 if kind_of(op) in MOVEMENTS else COSTS.get(kind_of(op), 1)
            self._costs[op.result] = own + sum(self._costs.get(x, 0) for x in set(op.args))
            for x in op.args:
                # A chain is better cut before it is broadcast, where its arrays are small.
                if op.result.size >= _WIDENED * x.size and depths.get(x, 0) > _DEEPEST // 4:
                    depths[x] = 0
                    self._anchors.add(x)
            depths[op.result] = 1 + max((depths.get(x, 0) for x in op.args), default=0)
            if self._arrays.is_small(op.result) and not self._is_small_view(op):
                self._costs[op.result] = depths[op.result] = 0
            elif depths[op.result] > _DEEPEST:
                depths[op.result] = 0
                self._anchors.add(op.result)

    def _is_small_view(self, op: Op) -> bool:
        is_static = kind_of(op) in AFFINE or kind_of(op) in PIECEWISE
        return is_static and all(map(self._arrays.is_small, op.args))

    def _read(self, x: Value, reads: Reads) -> None:
        if self._arrays.is_small(x):
            self._needed_by[x] = max([self._needed_by[x], *(step for step, _ in reads)])
        elif not x.is_const:
            self._reads[x] |= reads

    def _alone(self, op: Op) -> int:
        self._steps.append(op)
        return len(self._steps) - 1

    def _place(self, op: Op) -> None:
        if self._is_long_reduction(op):
            step = self._nest(op, self._arrays.layout(op.args[0]), op.params["axes"])
            self._read(op.args[0], {(step, ()): 1})
        elif not has_elements(op):
            self._whole(op, self._alone(op))
        elif self._arrays.is_small(op.result):
            is_lazy = self._is_small_view(op) and op.result not in self._anchors
            self._through(op, {(self._needed_by[op.result] if is_lazy else self._alone(op), ()): 1})
        elif self._is_stored(op):
            self._through(op, {(self._nest(op, self._arrays.layout(op.result)), ()): 1})
        else:
            self._through(op, self._reads[op.result])

    def _is_stored(self, op: Op) -> bool:
        x, reads = op.result, self._reads[op.result]
        if x in self._results or x in self._anchors:
            return True
        if kind_of(op) in AFFINE:
            return False
        repeats, cost = sum(reads.values()) - 1, self._costs[x] + (kind_of(op) in MOVEMENTS)
        is_copied_often = len(reads) > _MOST_COPIES or (len(reads) > 4 and cost > STORE_COST)
        return is_copied_often or repeats * cost > STORE_COST

    def _nest(self, op: Op, layout: Layout, reduced: tuple[int, ...] = ()) -> int:
        """The latest nest that `op` can join. It may be its readers', if they read it in step."""
        reads = self._reads[op.result]
        least = max((step + bool(path or reduced) for step, path in reads), default=0)
        if self._arrays.is_small(op.result):
            least = self._needed_by[op.result] + 1
        # Reducing an outer axis turns the loops inside out, which suits no other operation.
        is_inner = list(layout.order[len(layout.order) - len(reduced) :]) == sorted(
            reduced, key=layout.order.index
        )
        known = self._nests[layout]
        for step in known[bisect_left(known, least) :]:
            nest = self._steps[step]
            assert isinstance(nest, Fused)
            if not reduced or nest.reduced == reduced or (is_inner and not nest.reduced):
                nest.reduced = nest.reduced or reduced
                nest.ops.insert(0, op)
                return step
        self._steps.append(Fused(layout, reduced, [op]))
        known.append(len(self._steps) - 1)
        return known[-1]

    def _through(self, op: Op, reads: Reads) -> None:
        """Pass on the reads of an operation's result to its operands."""
        kind = kind_of(op)
        for position, x in enumerate(op.args):
            is_in_step = kind in ARITHMETIC or (kind, position) == ("overlay", 0)
            if is_in_step and x.shape == op.result.shape:
                self._read(x, reads)
                continue
            times = 1 if kind in PIECEWISE else op.result.size / x.size
            if _is_irregular(op, position):
                times = math.inf
            step = (op, position)
            self._read(x, {(k, (*path, step)): n * times for (k, path), n in reads.items()})

    def _whole(self, op: Op, step: int) -> None:
        """Operands that are copied or added in are read once. Others are read again and again."""
        for position, x in enumerate(op.args):
            if (op.kind, position) == ("contract", 2):
                self._read(x, {(step, ()): 1})
                continue
            is_start = isinstance(op, Loop) and position < op.carried
            is_once = is_start or (kind_of(op) in UPDATES and position == 0) or kind_of(op) == "dft"
            self._read(x, {(step, (position,)): 1 if is_once else math.inf})
        for region in op.regions:
            for x in free_values(region):
                self._read(x, {(step, INSIDE): math.inf})


def _is_irregular(op: Op, position: int) -> bool:
    """Whether vectors of its result come from scattered places, which are best read from memory."""
    if op.kind == "reshape":
        groups = list(reshaped_groups(op.args[0].shape, op.result.shape))
        return bool(groups) and len(groups[-1][0]) > 1
    return position == 0 and definition(op).selects and not definition(op).is_view
