"""Rolling the repeated code that a Python loop leaves behind back into a loop.

The loop rules can then vectorise or close it, and XLA has far less to compile.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.compiler.analysis.loop_variables import Role, State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import mark_activity, operands
from workbench.compiler.ir.nodes import INDEX, Loop, Op, Opaque, Region, Value
from workbench.compiler.ir.reach import Reach, reach_of
from workbench.compiler.ir.sites import Site
from workbench.compiler.passes.loops.repeats import Run, runs
from workbench.compiler.passes.loops.strategies.base import looped
from workbench.compiler.rewrite import Context, Pass, Transformation, switch

REROLLED = rule("reroll", "repeated code", "n copies of the same code are a loop of n iterations")

_FEWEST_REPEATS = 8
_LONGEST_LAG = 4
#: XLA's time to compile straight-line code grows faster than its length.
_MOST_UNROLLED = 1024

#: For each value that later code uses: a result of the loop, and its row if that is stacked.
Outputs = dict[Value, tuple[Value, int | None]]


def _token(op: Op) -> Any:
    """Equal for operations that differ only in their operands, and in where a slice starts."""
    if op.regions or op.is_pinned or not op.results:
        return op
    what = (
        op.identity
        if isinstance(op, Opaque)
        else op.params.get("strides") or tuple(op.params.items())
    )
    return op.kind, what, *(value.type for value in (*op.args, *op.results))


class _Irregular(Exception):
    """The operations repeat, but the data flow between them does not."""


@dataclass(eq=False)
class Rerolled(Transformation):
    """A `run` of operations as the loop `op`, which is in the program only if it is chosen."""

    switch = switch("reroll", "loop", "Roll repeated code back into a loop.")
    op: Loop
    run: Run
    prologue: list[Op]
    outputs: Outputs
    #: The loop that the run is in.
    within: Loop | None
    #: The copies of the region's earlier values.
    env: Env

    def _with_code(self, seconds: float, copies: int) -> float:
        code = self.context.target.compiling * estimate.operations(self.op.body.ops)
        return (estimate.trip_count(self.within) if self.within else 1) * seconds + copies * code

    def baseline(self) -> Estimate:
        """XLA fuses across the copies and stacks nothing, but has much more to compile."""
        on, copies, ops = self.context.target, self.run.repeats, self.op.body.ops
        each = estimate.gradient(ops, on) - estimate.launches(ops, on) * bool(self.within)
        doubt = "XLA would take long to compile it" if copies * len(ops) > _MOST_UNROLLED else None
        return Estimate(self._with_code(copies * each, copies), doubt=doubt)

    def estimate(self) -> Estimate:
        loop, on = self.op, self.context.target
        if Role.SEQUENTIAL in State(loop).roles.values():
            return Estimate(self._with_code(looped(loop, self.context).seconds, 1))
        stacked = sum(array.type.nbytes for array, _ in (*loop.reads, *loop.writes))
        seconds = estimate.gradient(loop.body.ops, on, self.run.repeats) + stacked * on.byte
        return Estimate(self._with_code(seconds, 1))

    def is_chosen(self) -> bool:
        if not (is_chosen := super().is_chosen()):
            self.context.listener.forgot(self.site)
        return is_chosen

    def build(self, b: Builder) -> list[Value]:
        env, repeats = b.copy([*self.prologue, self.op], self.env), self.run.repeats
        before = f"{repeats} copies of {self.run.period} operations"
        self.context.rewrote(REROLLED, self.op, before, f"a loop of {repeats} iterations")
        self.context.did(self.op, f"it is rolled up from {before}")
        return [env[x] if row is None else b.row(env[x], row) for x, row in self.outputs.values()]


class _Roller:
    def __init__(self, ops: Sequence[Op], run: Run) -> None:
        self.iterations = [ops[k : k + run.period] for k in range(run.start, run.stop, run.period)]
        self.place = {
            result: (iteration, (offset, k))
            for iteration, copy in enumerate(self.iterations)
            for offset, op in enumerate(copy)
            for k, result in enumerate(op.results)
        }
        self.outer, self.body = Builder(verbatim=True), Builder(verbatim=True)
        self.made: dict[tuple[int, int], Value] = {}
        #: By the slot that feeds it and its first values: one entry for each iteration of lag.
        self.carries: dict[tuple[tuple[int, int], tuple[Value, ...]], list[Value]] = {}
        self.reads: dict[tuple[Value, ...], tuple[Value, Value]] = {}

    def operand(self, column: Sequence[Value]) -> Value:
        """The body's value for an operand that is `column[t]` in iteration t."""
        if column[-1] not in self.place:
            return column[0] if len(set(column)) == 1 else self.read(column)
        iteration, slot = self.place[column[-1]]
        lag = len(column) - 1 - iteration
        expected = [None] * lag + [(t, slot) for t in range(len(column) - lag)]
        if lag > _LONGEST_LAG or list(map(self.place.get, column)) != expected:
            raise _Irregular
        if not lag:
            return self.made[slot]
        inits = tuple(column[:lag])
        return self.carries.setdefault(
            (slot, inits), [Value(x.type, name=column[-1].name) for x in inits]
        )[0]

    def read(self, column: Sequence[Value]) -> Value:
        if any(value in self.place for value in column) or not column[0].type.is_plain:
            raise _Irregular
        if tuple(column) not in self.reads:
            if all(value.is_const for value in column):
                array = constant(np.stack([value.const for value in column]))
            else:
                array = self.outer.stack(column)
            self.reads[tuple(column)] = array, Value(column[0].type, name=column[0].name)
        return self.reads[tuple(column)][1]

    def operation(self, copies: Sequence[Op]) -> list[Value]:
        op = copies[0]
        args = [
            self.operand(column) for column in zip(*(copy.args for copy in copies), strict=True)
        ]
        self.body.source = op.source
        if op.kind != "slice" or all(copy.params == op.params for copy in copies):
            return self.body.append(replace(op, args=args, results=[x.fresh() for x in op.results]))
        if set(op.params["strides"]) != {1}:
            raise _Irregular
        columns = zip(*(copy.params["starts"] for copy in copies), strict=True)
        starts = [self.operand([constant(k, INDEX) for k in column]) for column in columns]
        return [self.body.emit("window", *args, *starts, sizes=op.result.shape)]

    def rolled(self, uses: Counter[Value], reach: Reach) -> tuple[Loop, Outputs]:
        for offset, copies in enumerate(zip(*self.iterations, strict=True)):
            if len({reach[x] for copy in copies for x in copy.results if x.active}) > 1:
                raise _Irregular
            for k, result in enumerate(self.operation(copies)):
                self.made[offset, k] = result
                result.adopt_name(copies[-1].results[k].name)
        inits: list[Value] = []
        entries: list[Value] = []
        nexts: list[Value] = []
        exits: list[Value] = []
        final: dict[tuple[int, int], Value] = {}
        for (slot, firsts), lagged in self.carries.items():
            inits, entries = [*inits, *firsts], [*entries, *lagged]
            nexts += [*lagged[1:], self.made[slot]]
            exits += [entry.fresh() for entry in lagged]
            final[slot] = exits[-1]

        inside = Counter(arg for copy in self.iterations for op in copy for arg in op.args)
        stacked: dict[tuple[int, int], Value] = {}
        outputs: Outputs = {}
        for value, (iteration, slot) in self.place.items():
            if uses[value] == inside[value]:
                continue
            if iteration == len(self.iterations) - 1 and slot in final:
                outputs[value] = final[slot], None
            elif value.type.is_plain:
                rows = Value(value.type.with_shape((len(self.iterations), *value.shape)))
                outputs[value] = stacked.setdefault(slot, rows), iteration
            else:
                raise _Irregular
        arrays, rows_read = zip(*self.reads.values(), strict=True) if self.reads else ((), ())
        loop = Loop(
            args=[*inits, *arrays],
            results=[*exits, *stacked.values()],
            regions=[
                self.body.finish(
                    [*entries, *rows_read], [*nexts, *(self.made[slot] for slot in stacked)]
                )
            ],
            carried=len(entries),
            length=len(self.iterations),
            source=self.iterations[0][0].source,
        )
        mark_activity(Region([], [loop], []))
        loop.site = Site.unnamed(loop)
        return loop, outputs


def _attempts(run: Run) -> Iterator[Run]:
    """The first or last copy often stands apart, as when a sum starts from its first term."""
    for first, last in ((0, 0), (1, 0), (0, 1), (1, 1)):
        if run.repeats - first - last >= _FEWEST_REPEATS:
            yield Run(run.start + first * run.period, run.period, run.repeats - first - last)


def _rerolled(region: Region, context: Context, within: Loop | None) -> Region | None:
    ops = region.ops
    uses = Counter([*region.results, *(value for op in ops for value in operands(op))])
    reach = reach_of(region)
    taken = np.zeros(len(ops), bool)
    chosen, env = list[Rerolled](), Env()
    for found in runs([_token(op) for op in ops], _FEWEST_REPEATS):
        for run in _attempts(found):
            if taken[run.start : run.stop].any():
                continue
            try:
                loop, outputs = (roller := _Roller(ops, run)).rolled(uses, reach)
            except _Irregular:
                continue
            taken[run.start : run.stop] = True
            context.namer.name(loop)
            rolled = Rerolled(loop, context, run, roller.outer.ops, outputs, within, env)
            chosen += [rolled] * rolled.is_chosen()
            break

    if not chosen and not any(op.regions for op in ops):
        return None
    b, position = Builder(verbatim=True), 0
    for rolled in sorted(chosen, key=lambda x: x.run.start):
        b.copy(ops[position : rolled.run.start], env)
        env.update(zip(rolled.outputs, rolled.build(b), strict=True))
        position = rolled.run.stop
    b.copy(ops[position:], env)
    is_changed = bool(chosen)
    for op in b.ops:
        for k, inner in enumerate(op.regions):
            new = _rerolled(inner, context, op if isinstance(op, Loop) else within)
            op.regions[k], is_changed = new or inner, is_changed or new is not None
    return b.finish(region.params, region.results, env) if is_changed else None


def _run(region: Region, context: Context) -> Region | None:
    return _rerolled(region, context, None)


REROLLING = Pass("reroll", "Rolls repeated code back into loops.", _run, (Rerolled.switch,))
