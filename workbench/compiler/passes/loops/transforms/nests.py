"""Two nested loops as the recurrence of a table: each cell from its neighbours, and from data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.compiler.ir.builder import Builder, spans_of
from workbench.compiler.ir.dataflow import dependents, free_values, inputs_of, may_fail, users
from workbench.compiler.ir.nodes import Carry, Loop, Op, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import is_elementwise, linear_operands
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, is_open

#: A row may have this many entries that are not cells.
_WIDEST_BORDER = 4


class Row(NamedTuple):
    """A variable of the outer loop, whose next value is the inner one's `cells` with a border."""

    carry: Carry
    cells: Value
    before: Sequence[Value]
    after: Sequence[Value]

    @property
    def first(self) -> int:
        """The position of the first cell."""
        return sum(x.shape[0] for x in self.before)


@dataclass
class Nest:
    """A *stream* is an array in the outer loop's body with an entry for each inner iteration."""

    outer: Loop
    inner: Loop
    rows: list[Row]
    #: The streams that are cells of the row above, this many places further on.
    neighbours: dict[Value, tuple[Row, int]] = field(default_factory=dict)
    #: Those that depend on no cell; and the elementwise operations that give the rest, in order.
    data: list[Value] = field(default_factory=list)
    mapped: list[Op] = field(default_factory=list)

    def _add(self, stream: Value, recurring: set[Value]) -> bool:
        op, cells = stream.op, self.inner.length
        if stream in self.neighbours or stream in self.data or op in self.mapped:
            return True
        if stream not in recurring:
            self.data.append(stream)
            return True
        source, start = stream, 0
        if op is not None and op.kind == "slice" and op.args[0].shape[1:] == stream.shape[1:]:
            span = spans_of(op.params)[0]
            source, start = op.args[0] if span.step == 1 else stream, span.start
        if row := next((x for x in self.rows if x.carry.entry is source), None):
            self.neighbours[stream] = row, start - row.first
            return True
        if op is None or not is_elementwise(op):
            return False
        if not all(self._add(x, recurring) for x in op.args if x.shape[:1] == (cells,)):
            return False
        self.mapped.append(op)
        return True

    def looks_up(self, x: Value) -> bool:
        """Whether the cells only take entries of an array, as of a matrix of scores."""
        own = users([*self.inner.body.ops, *self.mapped])[x]
        is_taken = all(linear_operands(op) == (0,) and op not in self.mapped for op in own)
        return bool(x.shape) and is_taken and x not in self.inner.body.results

    @property
    def steady(self) -> list[Value]:
        """What the cells use that is the same along a row."""
        others = (x for op in self.mapped for x in op.args if x.shape[:1] != (self.inner.length,))
        return [
            *dict.fromkeys([*free_values(self.inner.body), *(x for x in others if not x.is_const)])
        ]


def _row(carry: Carry, inner: Loop) -> Row | None:
    op = carry.next.made_by("concat")
    parts = op.args if op and op.params["axis"] == 0 else [carry.next]
    places = [k for k, x in enumerate(parts) if x in inner.results[inner.carried :]]
    if len(places) != 1 or carry.next.shape[0] > (inner.length or 0) + _WIDEST_BORDER:
        return None
    return Row(carry, parts[places[0]], tuple(parts[: places[0]]), tuple(parts[places[0] + 1 :]))


def nest_of(outer: Loop) -> Nest | None:
    """The first inner loop whose results the next row's iterations read."""
    for inner in (op for op in outer.body.ops if isinstance(op, Loop) and is_open(op)):
        rows = [row for carry in outer.carries if (row := _row(carry, inner))]
        if not rows or (outer.length or 0) < 2 or (inner.length or 0) < 2:
            continue
        nest = Nest(outer, inner, rows)
        recurring = dependents(outer.body.ops, [row.carry.entry for row in rows])
        is_known = all(nest._add(array, recurring) for array, _ in inner.reads)
        is_plain = all(x.type.is_plain for x in (*inner.args, *inner.results, *nest.steady))
        if is_known and is_plain and nest.neighbours and not may_fail(inner.body.ops):
            return nest
    return None


def for_each_row(b: Builder, nest: Nest, values: Sequence[Value]) -> list[Value] | None:
    """These values of the outer loop's body, stacked; or None if one of them needs a cell."""
    outer, inner, rows = nest.outer, nest.inner, {row.carry: row for row in nest.rows}
    late = dependents(outer.body.ops, inner.results)
    while more := {c.entry for c in outer.carries if c.next in late and c not in rows} - late:
        late = dependents(outer.body.ops, late | more)
    new_loop, plain = LoopBuilder(b, outer), [c for c in outer.carries if c.next not in late]
    new_loop.keep(plain)
    unknown = {
        x: x.fresh() for x in (*inner.results, *(c.entry for c in outer.carries if c not in plain))
    }
    new_loop.env |= unknown
    for carry, row in rows.items():
        parts, start = [], 0
        for part in (*row.before, row.cells, *row.after):
            first = b.rows(carry.init, start, start := start + part.shape[0])
            parts.append(unknown[part] if part is row.cells else new_loop.carry(first))
        new_loop.env[carry.entry] = new_loop.body.emit("concat", *parts, axis=0)
    nexts = [*(c.next for c in plain), *(x for row in nest.rows for x in (*row.before, *row.after))]
    _, arrays = new_loop.finish(new_loop.compute(nexts), new_loop.compute(values))
    body = pruned(new_loop.built().body)
    return arrays if set(unknown.values()).isdisjoint(inputs_of(body.ops, body.results)) else None
