"""Independent axes: those along which every slice is computed apart from the others.

Such an axis is a batch, whether `vmap` made it or the program was batched by hand. Sums across it
are allowed, so long as only linear operations follow: each part of the batch then gives a partial
result, and the true one is the sum of those.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.compiler.analysis.axes import Axis, Group, groups
from workbench.compiler.ir.dataflow import cone, dependents, operands
from workbench.compiler.ir.nodes import Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.table import definition, linear_operands


def _unmoved(x: Value) -> Value:
    while op := x.made_by("reshape", "broadcast"):
        x = op.args[0]
    return x


def _test_of_members(loop: Loop) -> Op | None:
    """The `any` that keeps a while loop going, if a member that has stopped never changes again.

    Each part of the batch may then stop as soon as its own members have.
    """
    if loop.length is not None or not (test := loop.carries[0].next.made_by("any")):
        return None
    running = next((c for c in loop.carries if c.next is test.args[0]), None)
    if running is None or len(running.entry.shape) != 1:
        return None
    others = [c for c in loop.carries[1:] if c is not running and c.next is not running.next]
    for carry in others:
        choice = carry.next.made_by("select")
        if not choice or _unmoved(choice.args[0]) is not running.entry:
            return None
        if choice.args[2] is not carry.entry:
            return None
    frozen = {c.next for c in others}
    reads = {x for op in cone(loop.body.ops, [running.next], frozen) for x in operands(op)}
    return test if reads.isdisjoint(loop.body.params) else None


def _touched(op: Op) -> list[Value]:
    ports = (x for region in op.regions for x in (*region.params, *region.results))
    return [*op.args, *op.results, *ports]


@dataclass
class Batch:
    """Operations that can be run on any part of a batch."""

    ops: list[Op]
    size: int
    #: The batch's axis in each value that has one, at any depth, and in the operands from outside.
    axes: dict[Value, int]
    #: The values that are only one part's share of the true ones.
    partial: set[Value]

    @property
    def private(self) -> set[Value]:
        """The results that may differ between the parts, which stop at different times."""
        inside = {op: Region([], [op], []).walk() for op in self.ops}
        tests = (
            x
            for op in self.ops
            if any(x.kind == "any_member" and x.args[0] in self.axes for x in inside[op])
            for x in op.results
        )
        found = dependents(self.ops, tests)
        return {x for x in found if x not in self.axes and x not in self.partial}


class Batches:
    """Finds the batches in a list of operations."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = list(ops)
        self._inside = {op: list(Region([], [op], []).walk()) for op in ops}

    @cached_property
    def _tests(self) -> set[Op]:
        loops = (x for own in self._inside.values() for x in own if isinstance(x, Loop))
        marked = (x for own in self._inside.values() for x in own if x.kind == "any_member")
        return {*filter(None, map(_test_of_members, loops)), *marked}

    @cached_property
    def _links(self) -> dict[Axis, list[tuple[Op, Op, Group]]]:
        """For each axis: its groups, each with its operation and the outermost one around that."""
        found = defaultdict(list)
        for outer, inside in self._inside.items():
            for op in inside:
                is_test = op in self._tests
                each = ([(x, k)] for x in op.args[:1] for k in range(len(x.shape)))
                for group in each if is_test else groups(op):
                    for axis in group:
                        found[axis].append((outer, op, group))
        return found

    def around(self, loop: Loop) -> Batch | None:
        """The largest batch that runs through a loop, with all the work before and after it."""
        axes = [(c.entry, k) for c in loop.carries for k, n in enumerate(c.entry.shape) if n > 1]
        axes.sort(key=lambda x: (-x[0].shape[x[1]], -x[0].size))
        tried = set[Axis]()
        for axis in (x for x in axes if x not in tried):
            tried |= self._reached(axis, {loop})
            if not self._judged(axis, [loop], {loop})[1] and (batch := self._grown(loop, axis)):
                return batch
        return None

    def _grown(self, loop: Loop, axis: Axis) -> Batch | None:
        """An operation that does not fit goes before the batch or after it, with all beyond it."""
        after = dependents(self._ops, loop.results)
        later = {op for op in self._ops if not after.isdisjoint(op.results)}
        ops = cone(self._ops, after)
        while True:
            batch, misfits = self._judged(axis, ops, later)
            if not misfits:
                fed = (op for op in ops if op in later and self._has_members(op, batch))
                batch.ops = cone(ops, (x for op in fed for x in op.results))
                return batch
            if not (misfits := misfits - {loop}):
                return None
            # An earlier one goes first, since what it feeds may fit once that is computed whole.
            misfits = (misfits - later) or misfits
            gone = dependents(ops, (x for op in misfits & later for x in op.results))
            earlier = set(cone(ops, (x for op in misfits - later for x in op.results)))
            ops = [op for op in ops if op not in earlier and gone.isdisjoint(op.results)]

    def _has_members(self, op: Op, batch: Batch) -> bool:
        return any(x in batch.axes for inner in self._inside[op] for x in _touched(inner))

    def _reached(self, axis: Axis, ops: set[Op]) -> set[Axis]:
        found, work = {axis}, [axis]
        while work:
            linked = (
                x for outer, _, group in self._links[work.pop()] if outer in ops for x in group
            )
            fresh = {x for x in linked if x not in found}
            found |= fresh
            work += fresh
        return found

    def _judged(self, axis: Axis, ops: list[Op], later: set[Op]) -> tuple[Batch, set[Op]]:
        """The batch along an axis, and those of `ops` that do not fit in it."""
        reached = self._reached(axis, set(ops))
        batch = Batch(ops, axis[0].shape[axis[1]], dict(reached), set())
        doubled = {x for x, k in reached if batch.axes[x] != k}
        tests = [x for x in self._tests if x.kind == "any_member" and x.args[0] in batch.axes]
        # Only along an axis of `vmap` may the members be tested in any grouping.
        unfit = () if any(x.params["is_scalar"] for x in tests) else tests
        misfits = {outer for outer in ops for x in unfit if x in self._inside[outer]}
        for outer in ops:
            fits = all(
                x not in doubled and any(own is op for _, own, _ in self._links[x, batch.axes[x]])
                for op in self._inside[outer]
                for x in _touched(op)
                if x in batch.axes
            )
            fits = self._spread_partial(outer, batch) and fits
            # What the loop does not feed moves in only if it is computed member by member.
            if not fits or (outer not in later and not all(x in batch.axes for x in outer.results)):
                misfits.add(outer)
        return batch, misfits

    def _spread_partial(self, op: Op, batch: Batch) -> bool:
        """Mark the partial results of `op`, and say whether it is linear in all that is partial."""
        partial, size = batch.partial, -1
        if not op.regions:
            given = [k for k, x in enumerate(op.args) if x in partial]
            is_summed = op.results[0] not in batch.axes and any(x in batch.axes for x in op.args)
            if op in self._tests or not (given or is_summed):
                return True
            partial.update(op.results)
            is_scaled = len(given) == 1 and given[0] in definition(op).scales
            is_linear = is_scaled or set(given) <= set(linear_operands(op))
            is_filled = kind_of(op) == "gather" and op.params["fill_value"] not in (None, 0)
            is_exact = op.results[0].dtype.kind == "f" or op.kind not in ("convert", "div")
            return is_linear and is_exact and not is_filled and op.results[0] not in batch.axes
        while size < (size := len(partial)):
            if isinstance(op, Loop):
                partial.update(c.entry for c in op.carries if {c.init, c.next} & partial)
                partial.update(c.exit for c in op.carries if c.entry in partial)
                partial.update(row for array, row in op.reads if array in partial)
                partial.update(array for array, row in op.writes if row in partial)
            else:
                arms = zip(op.results, *(arm.results for arm in op.regions), strict=True)
                partial.update(x for x, *own in arms if not partial.isdisjoint(own))
            fits = [self._spread_partial(x, batch) for arm in op.regions for x in arm.ops]
        return all(fits)
