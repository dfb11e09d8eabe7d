"""The loop over the antidiagonals of a table.

Each row is a lane. At front k, row i is at column k - skew·i, so the cells that it needs of the row
above are in the last few fronts. Lanes outside the table hold its border, or are ignored.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, Env, unbroadcast
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import INDEX, Value
from workbench.compiler.ir.table import is_elementwise, is_slow
from workbench.compiler.passes.loops.transforms.batching import Batcher
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.nests import Nest, Row


def _padded(x: Array, axis: int, before: int, after: int, mode: str = "constant") -> Array:
    return jnp.pad(x, [(before, after) if k == axis else (0, 0) for k in range(x.ndim)], mode)


def is_outer_product(x: Value, depth: int = 4) -> bool:
    """Whether a table is a few cheap operations on single rows and columns."""
    if 1 in (x := unbroadcast(x)).shape[:2] or not x.shape:
        return True
    if x.op is None or not is_elementwise(x.op) or is_slow(x.op) or not depth:
        return False
    return all(is_outer_product(arg, depth - 1) for arg in x.op.args)


class Fronts:
    """The loop over fronts. Its tables have their rows and columns in iteration order."""

    def __init__(self, b: Builder, nest: Nest) -> None:
        self.b, self.nest = b, nest
        self.lanes, self.columns = nest.outer.length or 0, nest.inner.length or 0
        self.skew = 1 + max(0, *map(self.ahead, nest.neighbours))
        widths = (row.carry.entry.shape[0] - self.columns for row in nest.rows)
        #: The fronts before the first cell's, in which a border is laid.
        self.early = max(1, *widths) + self.skew
        self.count = self.early + self.skew * (self.lanes - 1) + self.columns

    def ahead(self, stream: Value) -> int:
        return self.nest.neighbours[stream][1] * (-1 if self.nest.inner.reverse else 1)

    def flipped(self, x: Value, *, rows: bool = True, columns: bool = True) -> Value:
        """Between the order in which a table is stored and that of the iterations."""
        flags = [self.nest.outer.reverse] * rows + [self.nest.inner.reverse] * columns
        axes = tuple(k for k, flag in enumerate(flags) if flag)
        return self.b.emit("reverse", x, axes=axes) if axes else x

    def _skewed(self, x: Array) -> list[Array]:
        """Rows that are read back a little shorter than they were written start ever later."""
        x = _padded(x, 1, self.early, self.count + self.skew - self.early - self.columns)
        flat = x.reshape(-1, *x.shape[2:])[: self.lanes * self.count]
        return [flat.reshape(self.lanes, self.count, *x.shape[2:]).swapaxes(0, 1)]

    def _straightened(self, x: Array) -> list[Array]:
        flat = _padded(x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), 0, 0, self.skew * self.lanes)
        return [flat.reshape(self.lanes, -1, *x.shape[2:])[:, self.early :][:, : self.columns]]

    def _diagonal(self, new_loop: LoopBuilder, number: Value, x: Value) -> Value:
        """A front's entries of a table of data, which may have only one row or column."""
        b, body, x = self.b, new_loop.body, unbroadcast(x)
        if not x.shape:
            return x
        if x.shape[1] == 1:
            return b.row(self.flipped(x), 0, 1)
        if x.shape[0] == 1:
            # Later lanes are at earlier columns, so they read a window of the row reversed.
            span = self.skew * (self.lanes - 1) + 1
            ends = self.count - self.early - self.columns, self.early + span - 1

            def padded(row: Array) -> list[Array]:
                return [_padded(row[0, ::-1], 0, *ends, mode="edge")]

            (row,) = trace_into(b, padded, [self.flipped(x)])
            starts = [
                body.emit("sub", self.count - 1, number),
                *[constant(0, INDEX)] * len(x.shape[2:]),
            ]
            window = body.emit("window", row, *starts, sizes=(span, *x.shape[2:]))
            return body.rows(window, 0, span, self.skew)
        if x.op is not None and is_outer_product(x):
            parts = (self._diagonal(new_loop, number, arg) for arg in x.op.args)
            return body.emit(x.op.kind, *parts, **x.op.params)
        return new_loop.read(trace_into(b, self._skewed, [self.flipped(x)])[0], x.name)

    def _first(self, row: Row) -> int:
        extra = row.carry.entry.shape[0] - self.columns
        return extra - row.first if self.nest.inner.reverse else row.first

    def _top(self, row: Row, ahead: int) -> Value:
        """What the first lane finds above it in each front."""
        start = self.early - self._first(row) - ahead

        def placed(x: Array) -> list[Array]:
            return [_padded(x, 0, start, self.count)[: self.count]]

        return trace_into(self.b, placed, [self.flipped(row.carry.init, rows=False)])[0]

    def _borders(self, row: Row, stacked: Env) -> dict[int, Value]:
        """By its column, each entry of the rows that is no cell."""
        parts = [stacked[x] for x in (*row.before, *row.after)]
        places = [*range(-row.first, 0), *range(self.columns, row.carry.entry.shape[0] - row.first)]
        entries = (self.b.row(x, k, 1) for x in parts for k in range(x.shape[1]))
        return {
            self.columns - 1 - k if self.nest.inner.reverse else k: self.flipped(x, columns=False)
            for k, x in zip(places, entries, strict=True)
        }

    def run(self, stacked: Env) -> tuple[list[Value], list[Value]]:
        """The inner loop's results for every row, and its outputs in the last row alone.

        `stacked` has what the outer loop gives it.
        """
        nest, b, inner = self.nest, self.b, self.nest.inner
        new_loop = LoopBuilder(
            b,
            replace(
                inner, results=[], length=self.count, reverse=False, unroll=1, site=nest.outer.site
            ),
        )
        body = new_loop.body
        starts = constant(-self.early - self.skew * np.arange(self.lanes), INDEX)
        number = new_loop.read(b.emit("iota", size=self.count, dtype=INDEX), "front")
        column = body.emit("add", starts, number)
        inside = body.emit("and", body.emit("ge", column, 0), body.emit("lt", column, self.columns))

        def lanes_of(flag: Value, like: Value) -> Value:
            return body.reshape(flag, (self.lanes, *(1 for _ in like.shape[1:])))

        def gated(x: Value) -> Value:
            return body.emit("gate", lanes_of(inside, x), x) if x.type.is_float else x

        def front(like: Value) -> Value:
            return new_loop.carry(
                b.full(like.type.with_shape((self.lanes, *like.shape)), 0), like.name
            )

        lefts = [front(carry.entry) for carry in inner.carries]
        given = {c.entry: x for c, x in zip(inner.carries, lefts, strict=True)}
        streams, pasts = Env(), dict[Row, list[Value]]()
        for stream, (row, _) in nest.neighbours.items():
            past, age = pasts.setdefault(row, []), self.skew - self.ahead(stream)
            past += [
                front(Value(stream.type.with_shape(stream.shape[1:])))
                for _ in range(age - len(past))
            ]
            top = body.stack([new_loop.read(self._top(row, self.ahead(stream)))])
            streams[stream] = body.emit(
                "concat", top, body.rows(past[age - 1], 0, self.lanes - 1), axis=0
            )
        for stream in nest.data:
            own = self._diagonal(new_loop, number, stacked[stream])
            streams[stream] = body.broadcast(own, (self.lanes, *stream.shape[1:]))
        streams = {x: gated(own) for x, own in streams.items()}
        steady = {
            x: gated(
                self.flipped(stacked[x], columns=False)
                if x in stacked
                else body.broadcast(x, (self.lanes, *x.shape))
            )
            for x in nest.steady
            if x in stacked or (x.active and not nest.looks_up(x))
        }
        for op in nest.mapped:
            args = (streams.get(x) or _in_lanes(body, steady.get(x), x, op.result) for x in op.args)
            streams[op.result] = body.emit(op.kind, *args, **op.params)
        given = {x: gated(own) for x, own in given.items()} | {
            row: streams[array] for array, row in inner.reads
        }
        batcher = Batcher(body, inner.body.ops, self.lanes, steady | given)
        for op in inner.body.ops:
            if (
                op.args
                and op.args[0].active
                and op.args[0] in nest.steady
                and op.args[0] not in steady
            ):
                batcher.stacked[op.result] = gated(batcher.rows(op.result))
        found = list(map(batcher.rows, inner.body.results))

        def bordered(x: Value, borders: dict[int, Value]) -> Value:
            # A cell past the table may be anything, but must not grow without bound.
            outside = body.full(x.type, 0)
            for place, border in borders.items():
                outside = body.emit(
                    "select", lanes_of(body.emit("eq", column, place), x), border, outside
                )
            return body.emit("select", lanes_of(inside, x), x, outside)

        inits = (self.flipped(stacked[carry.init], columns=False) for carry in inner.carries)
        nexts = [bordered(x, {-1: init}) for x, init in zip(found, inits, strict=False)]
        for row, past in pasts.items():
            cells = found[inner.results.index(row.cells)]
            nexts += [bordered(cells, self._borders(row, stacked)), *past[:-1]]
        order = [*lefts, *(x for past in pasts.values() for x in past)]
        by_entry = dict(zip(order, nexts, strict=True))
        lasts = [body.row(x, self.lanes - 1) for x in found[inner.carried :]]
        _, arrays = new_loop.finish([by_entry[x] for x in new_loop.entries], [*found, *lasts])
        tables = [trace_into(b, self._straightened, [x])[0] for x in arrays[: len(found)]]
        exits = [b.row(x, self.columns - 1, 1) for x in tables[: inner.carried]]
        last_row = (b.rows(x, self.count - self.columns, self.count) for x in arrays[len(found) :])
        return [
            *(self.flipped(x, columns=False) for x in exits),
            *map(self.flipped, tables[inner.carried :]),
        ], [self.flipped(x, rows=False) for x in last_row]


def _in_lanes(b: Builder, lanes: Value | None, x: Value, like: Value) -> Value:
    """An operand that is the same along a row, for an operation on the cells of a front."""
    cell = x.shape[1:] or (1,) * (len(like.shape) - 1)
    return x if lanes is None else b.reshape(lanes, (lanes.shape[0], *cell))
