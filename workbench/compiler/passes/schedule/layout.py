"""Where an axis lies in memory, and the form of sums and products.

XLA's CPU kernels use vector instructions along the last axis, so a short one there wastes them. It
copies a layout constraint back to row-major, so the order is changed in the program itself.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder, Env, each_region, if_rewritten
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import is_elementwise
from workbench.compiler.passes.schedule.axes import (
    Axis,
    axes_of,
    combining,
    is_reduction,
    on_slices,
    ranked,
)
from workbench.compiler.rewrite import Context, Decision, Pass, switch

SPLIT = switch("split_axis", "axis", "Hold an axis of up to 16 as separate arrays.", "layout", 12)
ORDER: Decision[str] = Decision(
    "axis_order", "axis", ("keep", "first", "last"), "Where the axis lies in memory.", "layout", 2
)
SUM_FORM: Decision[str] = Decision(
    "sum_form", "value", ("reduce", "dot"), "Reduce, or multiply by ones.", "layout", 2
)
DOT_FORM: Decision[str] = Decision(
    "dot_form",
    "value",
    ("dot", "transposed", "reduce"),
    "A product as it is, with its second operand stored transposed, or multiplied out and summed.",
    "layout",
)
SPLIT_RULE = rule("split-axis", "axis as separate arrays", "x[..., k] for each k is its own array")
ORDER_RULE = rule("axis-order", "order of axes", "f(x) = f(xᵀ)ᵀ")

_LONGEST_SPLIT = 16
_LARGE = 2048
_MOST_PRODUCTS = 2**24


def _split(region: Region, axis: Axis) -> Region:
    b, env, exact = Builder(), Env(), ranked(region.ops)
    pieces: dict[Op, list[Value]] = {}
    for op in region.ops:
        if (link := axis.links.get(op)) is None:
            b.copy([op], env)
            continue

        def operand(position: int, k: int, op: Op = op) -> Value:
            if source := axis.producer(op, position):
                return pieces[source][k]
            whole, along = env.get(x := op.args[position], x), axis.links[op].operands.get(position)
            return whole if along is None else b.rows(whole, k, k + 1, axis=along)

        b.source = op.source
        parts = pieces[op] = [
            on_slices(b, op, link, [operand(p, k) for p in range(len(op.args))], 1)
            for k in range(axis.length)
        ]
        if link.result is None:
            total = reduce(partial(b.emit, combining(op)), parts)
            env[op.result] = b.emit("fence", total) if op.result in exact else total
        else:
            env[op.result] = b.emit("concat", *parts, axis=link.result)
    return pruned(b.finish(region.params, region.results, env))


def _with_splits(context: Context, region: Region, place: str) -> Region | None:
    """Splitting one axis changes the others, so they are found again after each."""
    decided, changed = set[str](), None
    while True:
        # An XLA that drops barriers undoes a fence too.
        unsafe = set() if context.target.facts["keeps_barriers"] else ranked(region.ops)
        for axis in axes_of(region, place, context):
            reduced = (op.result for op, link in axis.links.items() if link.result is None)
            if axis.length > _LONGEST_SPLIT or axis.site in decided or unsafe.intersection(reduced):
                continue
            decided.add(axis.site)
            first, count = next(iter(axis.links)), axis.length
            weight = axis.share * min(1, 6 / count)
            if context.decide(
                SPLIT, axis.site, False, weight=weight, at=first, traits=axis.traits()
            ):
                context.rewrote(
                    SPLIT_RULE, first, f"an axis of {count}", f"{count} arrays", site=axis.site
                )
                region = changed = _split(region, axis)
                break
        else:
            return changed


def _reordered(context: Context, region: Region, place: str) -> Region | None:
    #: For each operation, the rank that some of its indices are to be sorted by.
    ranks: dict[Op, dict[int, int]] = {}
    for axis in axes_of(region, place, context):
        spots = [
            (link.operands[0] if is_reduction(op) else link.result or 0, op)
            for op, link in axis.links.items()
            if is_reduction(op) or is_elementwise(op)
        ]
        if not spots:
            continue
        spot, largest = max(spots, key=lambda each: _rank_and_size(each[1])[1])
        ends = {"first": 0, "last": _rank_and_size(largest)[0] - 1}
        choices = [each for each in ORDER.choices if ends.get(each) != spot]
        choice = context.decide(
            ORDER,
            axis.site,
            "keep",
            choices=choices,
            weight=axis.share,
            at=largest,
            traits=axis.traits(),
        )
        if choice != "keep":
            context.rewrote(
                ORDER_RULE,
                largest,
                f"an axis of {axis.length}",
                f"it lies {choice}",
                site=axis.site,
            )
            for spot, op in spots:
                ranks.setdefault(op, {})[spot] = -1 if choice == "first" else 1
    if not ranks:
        return None

    b, env = Builder(), Env()
    for op in region.ops:
        if op in ranks:
            b.source = op.source
            order = sorted(range(_rank_and_size(op)[0]), key=lambda k: ranks[op].get(k, 0))
            env[op.result] = _in_order(b, op, [env.get(x, x) for x in op.args], order)
        else:
            b.copy([op], env)
    return b.finish(region.params, region.results, env)


def _rank_and_size(op: Op) -> tuple[int, int]:
    widest = op.args[0] if is_reduction(op) else op.result
    return len(widest.shape), widest.size


def _in_order(b: Builder, op: Op, args: Sequence[Value], order: list[int]) -> Value:
    """The result is transposed back, which the next such operation's own transpose cancels."""
    args = [b.emit("transpose", x, axes=tuple(order)) if x.shape else x for x in args]
    params = dict(op.params)
    if is_reduction(op):
        params["axes"] = tuple(sorted(map(order.index, op.params["axes"])))
        order = [axis for axis in order if axis not in op.params["axes"]]
    result = b.emit(op.kind, *args, **params)
    return b.emit("transpose", result, axes=tuple(map(order.index, sorted(order))))


def _sum_form(context: Context, total: float, b: Builder, op: Op) -> Value | None:
    (x,), axes = op.args, op.params["axes"]
    if x.size < _LARGE or not x.type.is_float or not axes:
        return None
    site, weight = fingerprint("sum", [op]), min(1, x.size / total)
    traits = {"length": x.size // op.result.size, "after": math.prod(x.shape[axes[-1] + 1 :])}
    if context.decide(SUM_FORM, site, "reduce", weight=weight, at=op, traits=traits) == "reduce":
        return None
    ones = b.full(x.type.with_shape([x.shape[axis] for axis in axes]), 1)
    dims = ((tuple(range(len(axes))), axes), ((), ()))
    return b.emit("dot", b.emit("barrier", ones) if ones.op else ones, x, dims=dims, exact=True)


def _dot_form(context: Context, total: float, b: Builder, op: Op) -> Value | None:
    x, y = op.args
    left, right, out = subscripts_of(op)
    sizes = dict(zip((*left, *right), (*x.shape, *y.shape), strict=True))
    products = math.prod(sizes.values())
    if products < _LARGE or not x.type.is_float:
        return None
    is_thin = products <= min(_MOST_PRODUCTS, 8 * max(x.size, y.size, op.result.size))
    choices = ["dot", *["transposed"] * (len(y.shape) > 1), *["reduce"] * is_thin]
    weight = min(1, max(x.size, y.size) / total)
    is_flipped = bool(right) and right[-1] not in out
    traits = {"length": products // op.result.size, "units": products, "flipped": is_flipped}
    choice = context.decide(
        DOT_FORM,
        fingerprint("dot", [op]),
        "dot",
        choices=choices,
        weight=weight,
        at=op,
        traits=traits,
    )
    if choice == "dot" or choice not in choices:
        return None
    if choice == "transposed":
        # XLA would fold the transpose back into the product, but for the barrier.
        flipped = tuple(reversed(range(len(y.shape))))
        stored = b.emit("barrier", b.emit("transpose", y, axes=flipped))
        return b.emit("dot", x, b.emit("transpose", stored, axes=flipped), **op.params)
    indices = [*out, *(index for index in sizes if index not in out)]

    def spread(value: Value, own: list[int]) -> Value:
        value = b.emit("transpose", value, axes=tuple(own.index(i) for i in indices if i in own))
        return b.reshape(value, [sizes[i] if i in own else 1 for i in indices])

    terms = b.emit("mul", spread(x, left), spread(y, right))
    return b.emit("sum", terms, axes=tuple(range(len(out), len(indices))))


def _run(region: Region, context: Context) -> Region | None:
    def lay_out(inner: Region, place: str) -> Region | None:
        split = _with_splits(context, inner := pruned(inner), place)
        ordered = _reordered(context, split or inner, place)
        return pruned(ordered) if ordered else split

    def reform(b: Builder, op: Op) -> list[Value] | None:
        form = {"sum": _sum_form, "dot": _dot_form}.get(op.kind)
        result = form(context, largest, b, op) if form else None
        return None if result is None else [result]

    if laid_out := each_region(region, lay_out):
        context.namer.name_all(region := laid_out)
    largest = max((x.size for op in region.walk() for x in op.args), default=1)
    return if_rewritten(region, reform) or laid_out


LAYOUT = Pass(
    "layout",
    "Splits and orders axes, and picks the form of sums and products.",
    _run,
    (SPLIT, ORDER, SUM_FORM, DOT_FORM),
    is_phi_calculus=False,
)
