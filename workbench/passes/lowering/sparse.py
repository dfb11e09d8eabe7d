"""A trip that touches a few entries of a large array costs a few entries.

The cotangent of a read is an array of zeros with one window set, and it is added to another. That
is an update in place. XLA copies the whole array unless every read provably comes before it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from workbench.calculus.rules import rule
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import cone, dependents, needs, users
from workbench.ir.builder import Builder, Env, if_rewritten, rewritten
from workbench.ir.constants import constant, uniform
from workbench.ir.nodes import INDEX, Loop, Op, Opaque, Region, Value
from workbench.ir.prune import pruned
from workbench.ir.table import is_elementwise
from workbench.loops.building import each_loop

SPARSE = switch("sparse_updates", "loop", "Add a few entries to an array, not a whole array.")
IN_PLACE = switch(
    "in_place", "loop", "Order reads before updates, so that no array is copied.", "fusion"
)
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


def _sparse(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    sums = (op for op in loop.body.ops if op.kind == "add" and op.args[0].shape == op.args[1].shape)
    found = [x for op in sums for x in op.args if _Sparse().of(x)]
    if not found or not context.approve(SPARSE, loop, None):
        return None
    context.did(loop, "the backward pass updates only the entries that a trip touches")
    before = f"a sum of arrays of {max(x.size for x in found):,} elements in each trip"
    context.rewrote(ADDED_IN_PLACE, loop, before, "updates of a few")
    return b.append(replace(loop, regions=[rewritten(loop.body, _Sparse().added, deep=False)]))


def _is_same_window(op: Op, starts: Sequence[Value], sizes: Sequence[int]) -> bool:
    return op.args[2:] == list(starts) and op.args[1].shape == tuple(sizes)


def _forwarded(b: Builder, op: Op) -> list[Value] | None:
    """A window that was just written need not be read, nor written twice."""
    last = op.args[0].made_by("update") if op.kind in ("window", "update") else None
    if last and op.kind == "window" and _is_same_window(last, op.args[1:], op.result.shape):
        return [last.args[1]]
    if last and op.kind == "update" and _is_same_window(last, op.args[2:], op.args[1].shape):
        return [b.emit("update", last.args[0], *op.args[1:])]
    return None


def _is_update(op: Op) -> bool:
    return op.kind == "update" and _is_few(op.args[1], op.result)


def _is_read(op: Op) -> bool:
    return op.kind in ("window", "slice") and _is_few(op.result, op.args[0])


def _held(b: Builder, read: Op, env: Env) -> None:
    """XLA would repeat the read in each of its users, and some of those come after the update."""
    b.copy([read], env)
    env[read.result] = b.emit("held", env[read.result])


def _ordered(body: Region) -> Region | None:
    used_by, b, env = users(body.ops), Builder(), Env()
    updates = {op.args[0]: op for op in body.ops if _is_update(op)}
    reads = [op for op in body.ops if _is_read(op) and op.args[0] in updates]
    # One that only feeds the update of its own window is done in the same kernel.
    reads = [x for x in reads if not _only_feeds(x, updates[x.args[0]], used_by)]
    if not reads:
        return None
    for op in body.ops:
        if op in reads and op.result not in env:
            _held(b, op, env)
        elif _is_update(op):
            array, part, start, *rest = (env.get(x, x) for x in op.args)
            needed, later = needs(body.ops, op.args), dependents(body.ops, op.results)
            for read in (x for x in reads if x.args[0] is op.args[0]):
                if read.result not in needed and read.result not in later:
                    if read.result not in env:
                        b.copy(cone(body.ops, read.args, stop=env), env)
                        _held(b, read, env)
                    start = b.after(env[read.result], start)
            env[op.result] = b.emit("update", array, part, start, *rest)
        elif not any(x in env for x in op.results):
            b.copy([op], env)
    return b.finish(body.params, body.results, env)


def _only_feeds(read: Op, update: Op, used_by: Mapping[Value, list[Op]]) -> bool:
    if read.kind != "window" or not _is_same_window(update, read.args[1:], read.result.shape):
        return False
    reached = [read]
    for op in reached:
        following = [x for x in dict.fromkeys(used_by[op.result]) if x is not update]
        if not used_by[op.result] or not all(map(is_elementwise, following)):
            return False
        reached += [x for x in following if x not in reached]
    return True


def _in_place(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not any(map(_is_update, loop.body.ops)):
        return None
    merged = if_rewritten(loop.body, _forwarded, deep=False)
    body = _ordered(pruned(merged) if merged else loop.body) or merged
    if body is None or not context.approve(IN_PLACE, loop, None):
        return None
    context.did(loop, "its arrays are updated in place")
    return b.append(replace(loop, regions=[body]))


SPARSE_UPDATES = Pass(
    "sparse updates",
    "Adds only the entries that a trip touches.",
    lambda region, context: each_loop(region, partial(_sparse, context)),
    (SPARSE,),
)
UPDATES_IN_PLACE = Pass(
    "in place",
    "Keeps XLA from copying an array that a loop updates.",
    lambda region, context: each_loop(region, partial(_in_place, context)),
    (IN_PLACE,),
)
