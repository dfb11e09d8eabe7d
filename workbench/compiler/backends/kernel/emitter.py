"""Emitting a region of the tensor IR as kernel IR, step by step of its plan."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from workbench.compiler.backends.kernel import reductions
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.butterflies import dft
from workbench.compiler.backends.kernel.chunk_loops import emit_chunks
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.elements import element
from workbench.compiler.backends.kernel.indices import ZERO, Index, Position, lanes_of
from workbench.compiler.backends.kernel.ir import Node
from workbench.compiler.backends.kernel.layout import along
from workbench.compiler.backends.kernel.memory import ALIGNMENT
from workbench.compiler.backends.kernel.nests import Nest, copy, probed
from workbench.compiler.backends.kernel.plan import INSIDE, Fused, Path, Plan, has_elements
from workbench.compiler.backends.kernel.products import Contraction
from workbench.compiler.backends.kernel.updates import UPDATES, update
from workbench.compiler.backends.kernel.views import Buffer, Mapped, View, window
from workbench.compiler.ir.builder import unbroadcast
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.table import definition


def mark_layouts(arrays: Arrays, region: Region) -> None:
    for op in region.ops:
        if isinstance(op, Chunks):
            width, shared = op.chunking.lanes or arrays.schedule.width, set(free_values(op.body))
            own = ((x, k) for x, k in op.lanes.items() if x not in shared and not x.is_const)
            arrays.layouts |= {x: along(x.shape, k, width) for x, k in own}
        for inner in op.regions:
            mark_layouts(arrays, inner)
        if kind_of(op) in UPDATES:
            arrays.addressed.add(op.result)
        for carry in op.carries if isinstance(op, Loop) else ():
            if carry.next in arrays.addressed:
                arrays.addressed |= {carry.entry, carry.exit}


class Emitter:
    """Emits one region. Each result that has a target is stored there.

    A target whose storage is in `pool` is only a suggestion: its result may end up in any buffer
    of the pool. The parameters in `owned` may be overwritten once they have been read.
    """

    def __init__(
        self,
        arrays: Arrays,
        region: Region,
        targets: Sequence[Buffer | None],
        owned: Collection[Value] = (),
        pool: Collection[object] = (),
    ) -> None:
        self.arrays, self.b, self.schedule = arrays, arrays.b, arrays.schedule
        self._targets, self._pool = targets, pool
        self._owned = {*owned, *(x for op in region.ops for x in op.results)}
        self._wanted: dict[Value, Buffer] = {}
        #: The buffer that each stored value was written to.
        self._homes: dict[Value, Buffer] = {}
        self.region = self._with_copies(region)
        self._plan = Plan(arrays, self.region)

    def _with_copies(self, region: Region) -> Region:
        """A result that is not computed into its target is copied, in a nest that others share."""
        ops, results, made = list(region.ops), list(region.results), set[Value]()
        made.update(x for op in ops for x in op.results)
        for k, (x, target) in enumerate(zip(region.results, self._targets, strict=True)):
            if target is None or self.arrays.is_small(x):
                continue
            is_carried = target.storage in self._pool and x in self._owned
            if x in self._wanted or (x not in made and not is_carried):
                results[k] = Value(x.type)
                self.arrays.layouts[results[k]] = self.arrays.layout(x)
                ops.append(Op(kind="copy", args=[x], results=[results[k]]))
            self._wanted[results[k]] = target
        return Region(region.params, ops, results)

    def run(self) -> list[View]:
        """Returns where each result is."""
        arrays, outer = self.arrays, self.b.source
        for op in filter(has_elements, self.region.ops):
            arrays[op.result] = Mapped(self.b, op.result.type, partial(self._element, op))
        for number, step in self._plan.steps:
            self._step = number
            self.b.source = (step.ops[-1] if isinstance(step, Fused) else step).source or outer
            self._fused(step) if isinstance(step, Fused) else self._single(step)
        views, claimed, self.b.source = [], set[object](), outer
        for x, target in zip(self.region.results, self._targets, strict=True):
            view, storage = arrays[x], getattr(arrays[x], "storage", None)
            if target is not None and self._homes.get(x) is not target:
                is_pooled = {storage, target.storage} <= {*self._pool} - claimed
                if not (is_pooled and isinstance(view, Buffer) and view.strides == target.strides):
                    view = copy(view, target, arrays.layout(x), self.schedule)
            claimed.add(getattr(view, "storage", None))
            views.append(view)
        return views

    def _element(self, op: Op, position: Position) -> Node:
        outer, self.b.source = self.b.source, op.source or self.b.source
        found, self.b.source = element(self.arrays, op, position), outer
        return found

    def _spent(self, x: Value, path: Path, among: Collection[Value] | None = None) -> Buffer | None:
        """The buffer of an array that this step reads last, if it would serve for `x`."""
        wanted = self._wanted.get(x)
        for old in self._plan.overwritable(self._step, path):
            view = self.arrays[old] if old in self._owned else None
            if not isinstance(view, Buffer) or view.storage is None or view.type != x.type:
                continue
            if view.strides != self.arrays.layout(x).strides:
                continue
            is_pooled = wanted is None or {view.storage, wanted.storage} <= {*self._pool}
            if is_pooled if among is None else old in among:
                self._owned.remove(old)
                return view
        return None

    def _target(self, x: Value) -> Buffer:
        """For a value of which each element is written once, after its operands' are read."""
        self._homes[x] = self._spent(x, ()) or self._wanted.get(x) or self.arrays.buffer(x)
        return self._homes[x]

    def _writable(self, x: Value, start: Value, position: int) -> Buffer:
        """A buffer for `x` that holds `start`, which is this step's operand at `position`."""
        if spent := self._spent(x, (position,), [start]):
            return spent
        if unbroadcast(start).made_by("unspecified"):
            return self.arrays.buffer(x)
        return copy(self.arrays[start], self.arrays.buffer(x), self.arrays.layout(x), self.schedule)

    def _single(self, op: Op) -> None:
        arrays = self.arrays
        if has_elements(op):
            arrays[op.result] = arrays.registers(op.result, arrays[op.result].at)
        elif definition(op).combines:
            (x,), combine = op.args, reductions.combiner(op)
            total = reductions.folded(arrays[x], arrays.layout(x), op.params["axes"], combine)
            arrays[op.result] = arrays.registers(op.result, total)
        elif op.kind == "contract":
            arrays[op.result] = Contraction(arrays, op).lowered(partial(self._target, op.result))
        elif kind_of(op) == "dft":
            arrays[op.result] = self._settled(op.result, dft(arrays, op))
        elif isinstance(op, Loop):
            self._loop(op)
        elif isinstance(op, Branch):
            self._branch(op)
        elif isinstance(op, Chunks):
            self._chunks(op)
        else:
            arrays[op.result] = update(arrays, op, self._writable(op.result, op.args[0], 0))

    def _fused(self, fused: Fused) -> None:
        arrays = self.arrays
        stored = [op.result for op in fused.ops if has_elements(op)]
        summed = [op for op in fused.ops if not has_elements(op)]
        reads = [arrays[x].at for x in (*stored, *(op.args[0] for op in summed))]
        probe = probed(self.b, fused.layout, *reads)
        probe.cost += 2 * len(reads)
        nest = Nest(self.b, self.schedule, fused.layout, probe, fused.reduced)
        # The results of the region come first, since they gain most from the buffers of its pool.
        targets = {x: self._target(x) for x in sorted(stored, key=lambda x: x not in self._wanted)}
        totals = {
            op: reductions.Totals(arrays, nest, op.result, partial(self._fresh, op.result))
            for op in summed
        }

        def visit(position: Position) -> None:
            for x, value in [(x, arrays[x].at(position)) for x in stored]:
                targets[x].put(position, value)

        nest.run(visit, [reductions.running(arrays, op, own) for op, own in totals.items()])
        arrays.views |= {x: target.sealed() for x, target in targets.items()}
        arrays.views |= {op.result: own.view() for op, own in totals.items()}

    def _fresh(self, x: Value) -> Buffer:
        self._homes[x] = self._wanted.get(x) or self.arrays.buffer(x)
        return self._homes[x]

    def _packed(self, x: Value, view: View) -> list[Node]:
        """The registers that hold `view`, if it is laid out as `x`."""
        packs = self.arrays.layout(x).packs
        return [self.b.splat(view.at(pack), lanes_of(pack)) for pack in packs]

    def _unpack(self, x: Value, take: Callable[[], Node]) -> None:
        self.arrays[x] = self.arrays.registers(x, lambda _: take())

    def _row_size(self, row: Value) -> int:
        strides = self.arrays.layout(row).strides
        return max((n * x for n, x in zip(row.shape, strides, strict=True)), default=1)

    def _stack(self, array: Value, row: Value) -> Buffer:
        """A buffer for the rows that a loop writes."""
        if (wanted := self._wanted.get(array)) is None:
            return self.b.buffer(
                array.type, (self._row_size(row), *self.arrays.layout(row).strides)
            )
        self._homes[array] = wanted
        return wanted

    def _tape(self, loop: Loop) -> dict[Value, Buffer]:
        """Short rows that only other loops read share a buffer, and so a stream of addresses."""
        rows = [
            (array, row, self._row_size(row) * row.dtype.itemsize)
            for array, row in loop.writes
            if self.arrays.is_small(row) and self._plan.is_only_scanned(array)
        ]
        # Those with the strictest alignment come first, so none needs padding.
        rows.sort(key=lambda each: -math.gcd(each[2], ALIGNMENT))
        step = sum(nbytes for _, _, nbytes in rows)
        step += -step % max((math.gcd(nbytes, ALIGNMENT) for _, _, nbytes in rows), default=1)
        pointer, start, found = self.b.allocate(step * (loop.length or 0)), 0, {}
        for array, row, nbytes in rows:
            size = row.dtype.itemsize
            strides = step // size, *self.arrays.layout(row).strides
            found[array] = Buffer(self.b, array.type, pointer, strides, Index((start // size,)))
            start += nbytes
        return found

    def _loop(self, loop: Loop) -> None:
        """A carried array has two buffers, which change places unless it is updated in place."""
        arrays, b = self.arrays, self.b
        small = [c for c in loop.carries if arrays.is_small(c.entry)]
        large = [c for c in loop.carries if not arrays.is_small(c.entry)]
        inits = [node for c in small for node in self._packed(c.entry, arrays[c.init])]
        pool = [self._writable(c.entry, c.init, loop.carries.index(c)) for c in large]
        pool += [arrays.buffer(c.entry) for c in large]
        tape = self._tape(loop)
        stacks = [tape.get(array) or self._stack(array, row) for array, row in loop.writes]
        successors: list[int] = []

        def body(counter: Node, state: list[Node]) -> list[Node]:
            index = Index.of(counter) if loop.length else ZERO
            index = index * -1 + (loop.length - 1) if loop.length and loop.reverse else index
            nodes = iter(state)
            for carry in small:
                self._unpack(carry.entry, nodes.__next__)
            own = [replace(buffer, pointer=next(nodes)) for buffer in pool]
            arrays.views |= zip((c.entry for c in large), own, strict=False)
            for array, row in loop.reads:
                arrays[row] = window(arrays[array], row.type, [index, *[ZERO] * len(row.shape)])
            spares = dict(zip(large, own[len(large) :], strict=True))
            targets = [spares.get(c) for c in loop.carries] + [
                stack.part(row.type, [index, *[ZERO] * len(row.shape)])
                for stack, (_, row) in zip(stacks, loop.writes, strict=True)
            ]
            storages = [buffer.storage for buffer in own]
            views = Emitter(arrays, loop.body, targets, [c.entry for c in large], storages).run()
            nexts = dict(zip(loop.carries, views, strict=False))
            successors.extend(storages.index(getattr(nexts[c], "storage", None)) for c in large)
            for k in range(len(large)):
                free = (j for j in (len(large) + k, *range(len(pool))) if j not in successors)
                successors.append(next(j for j in free if _is_like(pool[j], pool[k])))
            registers = [node for c in small for node in self._packed(c.entry, nexts[c])]
            return [*registers, *(own[k].pointer for k in successors)]

        exits = iter(b.loop(loop.length, [*inits, *(x.pointer for x in pool)], body))
        for carry in small:
            self._unpack(carry.exit, exits.__next__)
        for k, carry in enumerate(large):
            storage = pool[k].storage if successors[k] == k else object()
            arrays[carry.exit] = replace(pool[k], pointer=next(exits), storage=storage)
        for (array, _), stack in zip(loop.writes, stacks, strict=True):
            arrays[array] = self._settled(array, stack)

    def _settled(self, x: Value, buffer: Buffer) -> View:
        """The plan does not follow the reads of a small array, so it may not stay in a buffer."""
        sealed = buffer.sealed()
        return self.arrays.registers(x, sealed.at) if self.arrays.is_small(x) else sealed

    def _passed_through(self, branch: Branch) -> dict[Value, tuple[Value, Buffer]]:
        """The results that an arm takes from outside, with the buffers that they can stay in."""
        found = {}
        for k, x in enumerate(branch.results):
            given = [arm.results[k] for arm in branch.regions]
            old = next((own for own in given if own in self._owned), None)
            if old and not self.arrays.is_small(x) and (home := self._spent(x, INSIDE, [old])):
                found[x] = old, home
        return found

    def _branch(self, branch: Branch) -> None:
        """An array that an arm passes through stays in its buffer, and the others update that."""
        arrays, kept = self.arrays, self._passed_through(branch)
        small = [x for x in branch.results if arrays.is_small(x)]
        targets = [
            kept[x][1] if x in kept else None if x in small else self._fresh(x)
            for x in branch.results
        ]

        def arm(region: Region) -> list[Node]:
            spares, homes = {x: arrays.buffer(x) for x in kept}, {x: kept[x][1] for x in kept}
            pool = [own.storage for own in (*spares.values(), *homes.values())]
            hard = (target and replace(target, storage=None) for target in targets)
            own = [spares.get(x, target) for x, target in zip(branch.results, hard, strict=True)]
            emitter = Emitter(arrays, region, own, [old for old, _ in kept.values()], pool)
            views = dict(zip(branch.results, emitter.run(), strict=True))
            registers = [node for x in small for node in self._packed(x, views[x])]
            places = {x: getattr(views[x], "storage", None) for x in kept}
            moved = [x for x in kept if places[x] is not homes[x].storage]
            # One may have ended up in another's buffer, so none is overwritten before all are out.
            for x in (x for x in moved if places[x] is not spares[x].storage):
                views[x] = copy(views[x], arrays.buffer(x), arrays.layout(x), self.schedule)
            for x in moved:
                copy(views[x], homes[x], arrays.layout(x), self.schedule)
            return registers

        index = arrays[branch.args[0]].at(())
        merged = iter(self.b.branch(index, [partial(arm, region) for region in branch.regions]))
        for x, target in zip(branch.results, targets, strict=True):
            if target is None:
                self._unpack(x, merged.__next__)
            else:
                arrays[x] = target.sealed()

    def _chunks(self, op: Chunks) -> None:
        targets = [
            self._fresh(x) if inner in op.axes else self._stack(x, inner)
            for x, inner in zip(op.results, op.body.results, strict=True)
        ]
        emit_chunks(self.arrays, op, targets, lambda own: Emitter(self.arrays, op.body, own).run())
        for x, target in zip(op.results, targets, strict=True):
            self.arrays[x] = self._settled(x, target)


def _is_like(a: Buffer, b: Buffer) -> bool:
    return (a.type, a.strides) == (b.type, b.strides)
