"""An iteration that touches a few entries of a large array costs a few entries.

The cotangent of a read is an array of zeros with one window set, and it is added to another. That
is an update in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, rewritten
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import INDEX, Op, Opaque, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.rewrite import switch

SPARSE_UPDATES = Step("sparse updates", "Adds only the entries that an iteration touches.")
ADDED_IN_PLACE = rule("sparse-update", "sparse update", "x + (zeros with u at k) adds u to x[k]")

#: An array is large if it has this many elements, and this many times those that are touched.
_LARGE, _TIMES = 16, 4

#: Given an array, it adds a few entries to that.
Addition = Callable[[Builder, Value], Value]


def _is_few(part: Value, whole: Value) -> bool:
    return whole.type.is_float and whole.size >= max(_LARGE, _TIMES * part.size)


def _at_window(part: Value, starts: Sequence[Value], b: Builder, x: Value) -> Value:
    old = b.emit("window", x, *starts, sizes=part.shape)
    return b.emit("update", x, b.emit("add", old, part), *starts)


def _scattered(op: Op, b: Builder, x: Value) -> Value:
    return b.append(replace(op, args=[x, *op.args[1:]], results=[x.fresh()]))[0]


class _Sparse:
    """The values that are zero but for a few entries, as the additions that make them."""

    def __init__(self) -> None:
        self._sums: dict[Value, list[Addition]] = {}

    def of(self, x: Value) -> list[Addition] | None:
        op = x.op
        if x in self._sums or op is None or uniform(x) == 0:
            return [] if uniform(x) == 0 else self._sums.get(x)
        if op.kind == "update" and uniform(op.args[0]) == 0 and _is_few(op.args[1], x):
            return [partial(_at_window, op.args[1], op.args[2:])]
        primitive = op.primitive if isinstance(op, Opaque) else None
        if primitive == "scatter-add" and _is_few(op.args[2], x):
            earlier = self.of(op.args[0])
            return None if earlier is None else [*earlier, partial(_scattered, op)]
        if primitive == "pad" and uniform(op.args[1]) == 0 and x.size >= _LARGE**2:
            spans = op.params["padding_config"]
            is_window = all(low >= 0 and high >= 0 and not gap for low, high, gap in spans)
            if is_window and op.args[0].size and _is_few(op.args[0], x):
                return [partial(_at_window, op.args[0], [constant(k[0], INDEX) for k in spans])]
        return None

    def added(self, b: Builder, op: Op) -> list[Value] | None:
        if op.kind != "add" or op.args[0].shape != op.args[1].shape:
            return None
        for total, term in (op.args, op.args[::-1]):
            if additions := self.of(term):
                earlier = self.of(total)
                for addition in additions:
                    total = addition(b, total)
                if earlier is not None:
                    self._sums[total] = [*earlier, *additions]
                return [total]
        return None


class SparseUpdates(Replacement):
    switch = switch("sparse_updates", "loop", "Add a few entries to an array, not a whole array.")
    step, keeps_loop = SPARSE_UPDATES, True

    @cached_property
    def _terms(self) -> list[Value]:
        sums = (op for op in self.loop.body.ops if op.kind == "add")
        whole = (op for op in sums if op.args[0].shape == op.args[1].shape)
        return [x for op in whole for x in op.args if _Sparse().of(x)]

    @cached_property
    def _body(self) -> Region:
        return pruned(rewritten(self.loop.body, _Sparse().added, deep=False))

    def _seconds(self, body: Region) -> Estimate:
        return Estimate(estimate.trip_count(self.loop) * estimate.work(body.ops, self.on))

    @property
    def is_plainer(self) -> bool:
        return True

    def concerns(self) -> bool:
        return bool(self._terms)

    def baseline(self) -> Estimate:
        return self._seconds(self.loop.body)

    def estimate(self) -> Estimate:
        return self._seconds(self._body)

    def build(self, b: Builder) -> Sequence[Value]:
        loop, size = self.loop, max(x.size for x in self._terms)
        step = "the backward pass updates only the entries that an iteration touches"
        self.context.did(loop, step)
        before = f"a sum of arrays of {size:,} elements in each iteration"
        self.context.rewrote(ADDED_IN_PLACE, loop, before, "updates of a few")
        return b.append(replace(loop, regions=[self._body]))
