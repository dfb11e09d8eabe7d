"""A nest that fills a table cell by cell, as one that carries only the last row and the last cells.

A cell's derivative then touches no whole table, and the nest can run as a wavefront.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import lax

from workbench.compiler.analysis.known_indices import Tables, known_integers
from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.dataflow import cone, mark_activity, users
from workbench.compiler.ir.nodes import Carry, Loop, Op, Opaque, Region, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step, looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, is_open
from workbench.compiler.rewrite import switch

TABLES = Step("tables", "Carries the last rows of a table that a nest fills.")
ROWS = rule("table-rows", "table by rows", "T[i, j] = f(T[i-1, ·], T[i, j-1]) needs one row of T")

_MOST_CELLS = 2**24
#: A cell may read those up to this many rows and columns away.
_FARTHEST = 3


class _Table(NamedTuple):
    outer: Carry
    inner: Carry
    #: The first row and column that are set, and what is put in a cell.
    corner: tuple[int, int]
    cell: Value
    #: For each value that is read from it, how far that lies from the cell.
    reads: dict[Value, tuple[int, int]]


def _written(op: Op) -> tuple[Value, Sequence[Value]] | None:
    """The value and the two indices of `table.at[i, j].set(value)`."""
    if op.kind == "update":
        return (op.args[1], op.args[2:]) if op.args[1].size == 1 else None
    if not isinstance(op, Opaque) or op.primitive != "scatter" or op.args[2].size != 1:
        return None
    pair, dims = op.args[1].made_by("concat"), op.params["dimension_numbers"]
    is_plain = tuple(dims.scatter_dims_to_operand_dims) == (0, 1) and op.args[1].size == 2
    is_dropped = op.params["mode"] != lax.GatherScatterMode.CLIP
    return (op.args[2], pair.args) if pair and is_plain and is_dropped else None


def _corner(starts: Sequence[Value], known: Tables, grid: Sequence[int]) -> tuple[int, int] | None:
    """Where these indices start, if each is its own loop's iteration plus a constant."""
    if not all(x in known or foldable(x) for x in starts):
        return None
    iterations = np.arange(grid[0])[:, None], np.arange(grid[1])
    row, column = (
        np.unique(known.get(x, x.const) - k) for x, k in zip(starts, iterations, strict=True)
    )
    return (int(row[0]), int(column[0])) if row.size == column.size == 1 else None


def _table(outer: Loop, inner: Loop, own: Carry, known: Tables) -> _Table | None:
    carry = next((c for c in outer.carries if c.entry is own.init and c.next is own.exit), None)
    write = _written(own.next.op) if own.next.op and own.next.op.args[:1] == [own.entry] else None
    if carry is None or write is None or len(own.entry.shape) != 2:
        return None
    outside, inside = users(outer.body.ops), users(inner.body.ops)
    is_private = outside[own.init] == [inner] and not outside[own.exit] and not inside[own.next]
    results = [*outer.body.results, *inner.body.results]
    if not is_private or sum(x in (own.init, own.exit, own.entry, own.next) for x in results) != 2:
        return None
    grid, corners = (outer.length or 0, inner.length or 0), {}
    for op in inside[own.entry]:
        is_read = op.kind == "window" and op.result.size == 1
        starts = write[1] if op is own.next.op else op.args[1:] if is_read else None
        if starts is None or (corner := _corner(starts, known, grid)) is None:
            return None
        if any(
            k < 0 or k + n > size for k, n, size in zip(corner, grid, own.entry.shape, strict=True)
        ):
            return None
        corners[op.result] = corner
    top, left = corners.pop(own.next)
    reads = {x: (i - top, j - left) for x, (i, j) in corners.items()}
    is_near = all(max(map(abs, offsets)) <= _FARTHEST for offsets in reads.values())
    return _Table(carry, own, (top, left), write[0], reads) if is_near else None


def _tables(outer: Loop) -> tuple[Loop, list[_Table]] | None:
    for inner in (op for op in outer.body.ops if isinstance(op, Loop) and is_open(op)):
        is_forward = not outer.reverse and not inner.reverse
        cells = (outer.length or 0) * (inner.length or 0)
        if (
            is_forward
            and 0 < cells <= _MOST_CELLS
            and any(len(c.init.shape) == 2 for c in inner.carries)
        ):
            given = {x: own[..., None] for x, own in known_integers(State(outer)).items()}
            known = known_integers(State(inner), given)
            if found := [x for own in inner.carries if (x := _table(outer, inner, own, known))]:
                return inner, found
    return None


class _Rows:
    """One table in the new nest. Rows that are not yet set come from the table as it starts."""

    def __init__(self, table: _Table, new_outer: LoopBuilder) -> None:
        self.table, self.new_outer, b = table, new_outer, new_outer.outer
        start, top, iterations = table.outer.init, table.corner[0], new_outer.model.length or 0
        offsets = {0, *(i for i, _ in table.reads.values())}
        self.rows = {
            k: new_outer.carry(b.row(start, top + k), "above")
            for k in range(-1, min(offsets) - 1, -1)
        }
        self.above = list(self.rows.values())
        self.rows |= {
            k: new_outer.read(b.rows(start, top + k, top + k + iterations))
            for k in offsets
            if k >= 0
        }

    def enter(self, new_inner: LoopBuilder) -> None:
        """Give the reads their values."""
        b, left, iterations = new_inner.outer, self.table.corner[1], new_inner.model.length or 0
        farthest = min((j for i, j in self.table.reads.values() if not i), default=0)
        self.before = [
            new_inner.carry(b.row(self.rows[0], left + k), "left")
            for k in range(-1, farthest - 1, -1)
        ]
        for x, (i, j) in self.table.reads.items():
            is_new = not i and j < 0
            cell = (
                self.before[-j - 1]
                if is_new
                else new_inner.read(b.rows(self.rows[i], left + j, left + j + iterations))
            )
            new_inner.env[x] = new_inner.body.reshape(cell, x.shape)

    def row(self, cells: Value) -> Value:
        b, old, left = self.new_outer.body, self.rows[0], self.table.corner[1]
        return b.emit(
            "concat", b.rows(old, 0, left), cells, b.rows(old, left + cells.size, old.size), axis=0
        )

    def whole(self, rows: Value) -> Value:
        b, old, top = self.new_outer.outer, self.table.outer.init, self.table.corner[0]
        return b.emit(
            "concat",
            b.rows(old, 0, top),
            rows,
            b.rows(old, top + rows.shape[0], old.shape[0]),
            axis=0,
        )


def _inner(new_outer: LoopBuilder, inner: Loop, tables: Sequence[_Rows]) -> list[Value]:
    """Append the inner loop, and return each table's new row."""
    new_inner = LoopBuilder(new_outer.body, inner)
    new_inner.env |= new_outer.env
    kept = [c for c in inner.carries if all(c != x.table.inner for x in tables)]
    new_inner.keep(kept, lambda x: new_outer.env.get(x, x))
    for each in tables:
        each.enter(new_inner)
    cells = [
        new_inner.body.reshape(x, ()) for x in new_inner.compute([x.table.cell for x in tables])
    ]
    nexts = new_inner.compute([carry.next for carry in kept])
    nexts += [y for x, cell in zip(tables, cells, strict=True) for y in [cell, *x.before][:-1]]
    exits, arrays = new_inner.finish(
        nexts, [*cells, *new_inner.compute([row for _, row in inner.writes])]
    )
    new_outer.env |= zip((carry.exit for carry in kept), exits, strict=False)
    new_outer.env |= zip(inner.results[inner.carried :], arrays[len(cells) :], strict=True)
    return [each.row(array) for each, array in zip(tables, arrays, strict=False)]


def _by_rows(b: Builder, outer: Loop, inner: Loop, found: Sequence[_Table]) -> list[Value]:
    new_outer = LoopBuilder(b, outer)
    kept = [c for c in outer.carries if all(c != table.outer for table in found)]
    new_outer.keep(kept)
    tables = [_Rows(table, new_outer) for table in found]
    new_outer.body.copy(outer.body.ops[: outer.body.ops.index(inner)], new_outer.env)
    rows = _inner(new_outer, inner, tables)
    nexts = new_outer.compute([carry.next for carry in kept])
    nexts += [y for x, row in zip(tables, rows, strict=True) for y in [row, *x.above][:-1]]
    exits, arrays = new_outer.finish(
        nexts, [*rows, *new_outer.compute([x for _, x in outer.writes])]
    )
    results = dict(zip(kept, exits, strict=False))
    results |= {x.table.outer: x.whole(array) for x, array in zip(tables, arrays, strict=False)}
    return [*map(results.__getitem__, outer.carries), *arrays[len(rows) :]]


class ByRows(Replacement):
    switch = switch("table_rows", "loop", "Carry a table's last row, and not the whole table.")
    step, keeps_loop = TABLES, True

    @cached_property
    def _found(self) -> tuple[Loop, list[_Table]] | None:
        return _tables(self.loop)

    def _built(self, b: Builder) -> list[Value]:
        assert self._found is not None
        return _by_rows(b, self.loop, *self._found)

    @property
    def is_plainer(self) -> bool:
        return True

    def concerns(self) -> bool:
        return self._found is not None

    def estimate(self) -> Estimate:
        ops = cone((b := Builder()).ops, self._built(b))
        mark_activity(Region([], ops, []))
        earlier, rest = [*self.earlier, *ops], [op for op in ops if not isinstance(op, Loop)]
        loops = [looped(op, self.context, earlier) for op in ops if isinstance(op, Loop)]
        seconds = sum(x.seconds for x in loops) + estimate.gradient(rest, self.on)
        return Estimate(seconds, sum(x.nbytes for x in loops))

    def build(self, b: Builder) -> Sequence[Value]:
        loop, context = self.loop, self.context
        context.did(loop, "it carries rows of its table, and not all of it")
        context.rewrote(ROWS, loop, "a nest that carries a table", "one that carries its last rows")
        return self._built(b)
