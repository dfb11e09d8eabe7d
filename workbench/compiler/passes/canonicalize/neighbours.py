"""Sharing work between the iterations of a vectorised loop: f(x[1:]) and f(x[:-1]) as one f(x)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Values
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, Env, each_region, spans_of
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.reach import reach_of
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import is_elementwise, is_slow
from workbench.compiler.rewrite import Context, Pass, switch

SHARE = switch("share_neighbours", "value", "Compute a function of overlapping slices once.")
SHARED = rule("neighbours", "shared neighbours", "f(x[a:b]) = f(x)[a:b]")

_DEEPEST = 16
Spans = tuple[range, ...]


class _View(NamedTuple):
    """A value that is the `spans` of the elementwise expression numbered `whole`."""

    whole: int
    spans: Spans
    depth: int
    is_slow: bool


def _views(ops: Sequence[Op]) -> dict[Value, _View]:
    numbers: dict[Any, int] = {}
    views: dict[Value, _View] = {}
    for op in ops:
        if op.kind == "slice" and set(op.params["strides"]) == {1}:
            whole = numbers.setdefault(op.args[0], len(numbers))
            views[op.result] = _View(whole, tuple(spans_of(op.params)), 0, False)
        elif (
            is_elementwise(op)
            and op.result.shape
            and all(arg in views or not arg.shape for arg in op.args)
        ):
            own = [views[arg] for arg in op.args if arg.shape]
            depth = 1 + max(view.depth for view in own)
            if len({view.spans for view in own}) == 1 and depth <= _DEEPEST:
                parts = (views[arg].whole if arg.shape else arg for arg in op.args)
                whole = numbers.setdefault((op.kind, *op.params.items(), *parts), len(numbers))
                views[op.result] = _View(whole, own[0].spans, depth, is_slow(op))
    return views


def _union(all_spans: Sequence[Spans]) -> Spans | None:
    """The slices together, if they overlap and leave no gap, so that no new element is computed."""
    axes = [axis for axis, spans in enumerate(zip(*all_spans, strict=True)) if len(set(spans)) > 1]
    if len(axes) != 1:
        return None
    spans = [each[axes[0]] for each in all_spans]
    union = range(min(span.start for span in spans), max(span.stop for span in spans))
    if len(union) > 1.5 * min(map(len, spans)):
        return None
    return tuple(union if axis == axes[0] else span for axis, span in enumerate(all_spans[0]))


def _shared(region: Region, context: Context) -> Region | None:
    views = _views(region.ops)
    slow = [value for value, view in views.items() if view.is_slow]
    if len(slow) < 2:
        return None
    reach = reach_of(region)
    twins: dict[tuple[int, int], list[Value]] = defaultdict(list)
    for value in slow:
        twins[views[value].whole, reach[value] if value.active else 0].append(value)
    unions: dict[Value, Spans] = {}
    shared: list[tuple[Op, str, list[Value]]] = []
    for values in twins.values():
        union, op = _union([views[value].spans for value in values]), values[0].op
        assert op is not None
        site = fingerprint("neighbours", [op])
        on = context.target
        # The shared array, and its cotangent, are no longer fused into their users.
        each, slicing = estimate.gradient([op], on), on.launch + op.result.type.nbytes * on.byte / 4
        if union and context.pays(
            SHARE, site, len(values) * each, each + 2 * len(values) * slicing, op
        ):
            unions |= dict.fromkeys(values, union)
            shared.append((op, site, values))
    if not unions:
        return None

    b = Builder()
    env: Env = {}
    widened: dict[tuple[int, Spans], Value] = {}

    def wide(value: Value, union: Spans) -> Value:
        op = value.op
        if op is None or not value.shape:
            return env.get(value, value)
        key = views[value].whole, union
        if key not in widened and op.kind == "slice":
            widened[key] = b.sliced(env.get(op.args[0], op.args[0]), union)
        elif key not in widened:
            widened[key] = b.emit(op.kind, *(wide(arg, union) for arg in op.args), **op.params)
        return widened[key]

    for op in region.ops:
        if op.results and (union := unions.get(op.results[0])):
            b.source = op.source
            pairs = zip(views[op.result].spans, union, strict=True)
            own = [
                range(span.start - whole.start, span.stop - whole.start) for span, whole in pairs
            ]
            env[op.result] = b.sliced(wide(op.result, union), own)
        else:
            b.copy([op], env)
    for op, site, values in shared:
        context.rewrote(SHARED, op, Values(values), Values([env[x] for x in values]), site=site)
    return b.finish(region.params, region.results, env)


NEIGHBOURS = Pass(
    "neighbours",
    "Computes a function of overlapping slices once.",
    lambda region, context: each_region(region, lambda inner, _: _shared(inner, context)),
    (SHARE,),
)
