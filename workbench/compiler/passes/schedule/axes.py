"""The axes that run through a program: each is the same index in a web of operations."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.compiler.analysis.axes import Index, indices_of
from workbench.compiler.analysis.dense import is_end
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import Namer, Site, digest
from workbench.compiler.ir.table import (
    TABLE,
    definition,
    is_extreme,
    is_native,
    largest_size,
)
from workbench.compiler.rewrite import Context

#: An axis is a site if it goes through an array this large, and this share of the work.
_LARGE, _LEAST_SHARE = 2048, 0.05
_MOST_AXES = 8


@dataclass
class Axis:
    length: int
    links: dict[Op, Index]
    site: str = ""
    share: float = 0.0

    def producer(self, op: Op, position: int) -> Op | None:
        """The operation on this axis whose slices are those of an operand of `op`."""
        source, axis = op.args[position].op, self.links[op].operands.get(position)
        is_on = source in self.links and axis is not None and self.links[source].result == axis
        return source if is_on else None

    def traits(self) -> dict[str, float]:
        """Its length, where it lies in the largest array on it, and what is done along it."""
        op = max((op for op, x in self.links.items() if x.operands), key=largest_size, default=None)
        if op is None:
            return {"length": self.length}
        side, spot = max(self.links[op].operands.items(), key=lambda each: op.args[each[0]].size)
        shape = op.args[side].shape
        return {
            "length": self.length,
            "largest": _largest(self),
            "before": math.prod(shape[:spot]),
            "after": math.prod(shape[spot + 1 :]),
            "last": next((n for n in shape[::-1] if n > 1), 1),
            "links": len(self.links),
            "reduced": sum(link.result is None for link in self.links.values()),
            "products": sum(op.kind == "dot" for op in self.links),
        }


class AxisAmong(NamedTuple):
    """The subject of an axis's site, with the region's other axes and its operations' positions."""

    axis: Axis
    axes: list[Axis]
    order: dict[Op, int]


def is_reduction(op: Op) -> bool:
    return definition(op).combines is not None


def ranked(ops: Iterable[Op]) -> set[Value]:
    """What a maximum or minimum is taken of, and then found in by equality, as its derivative is.

    Computed twice, such a value may round differently, and then nothing in it equals the maximum.
    """
    taken, compared = set[Value](), set[Value]()
    for op in ops:
        if is_extreme(op) or op.kind == "eq":
            (compared if op.kind == "eq" else taken).update(op.args)
    return {x for x in taken & compared if x.type.is_float}


def links_of(op: Op) -> list[Index]:
    """The indices along which it can be cut, in the order of its operands' axes."""
    entry = definition(op)
    if not is_native(op) or not (entry.elementwise or entry.moves or is_end(op)):
        return []
    found = indices_of(op) if entry.elementwise or entry.axis else []
    if entry.combines not in (None, "add"):
        (x,) = op.args
        found += [Index(x.shape[k], (k,), None) for k in op.params["axes"] if x.shape[k] > 1]
    is_in_order = entry.elementwise or op.kind == "broadcast"
    return found if is_in_order else sorted(found, key=lambda x: min(x.operands.items()))


def axes_of(region: Region, place: str, context: Context) -> list[Axis]:
    """The weightiest axes of the region at `place`, the weightiest first."""
    ops, on = region.ops, context.target
    own = {op: [Axis(x.length, {op: x}) for x in links_of(op)] for op in ops}
    joins = [
        (op.args[position].size, mine, theirs)
        for op in ops
        for mine in own[op]
        for position, axis in mine.links[op].operands.items()
        for theirs in own.get(op.args[position].op, ())  # type: ignore[arg-type]
        if theirs.links[op.args[position].op].result == axis  # type: ignore[index]
    ]
    parents: dict[int, Axis] = {}

    def root(axis: Axis) -> Axis:
        while id(axis) in parents:
            axis = parents[id(axis)]
        return axis

    # In x[:, None] - x[None, :], one axis of x becomes two. The joins at small arrays give way.
    for _, *pair in sorted(joins, key=lambda join: -join[0]):
        small, large = sorted(map(root, pair), key=lambda axis: len(axis.links))
        if small is not large and large.links.keys().isdisjoint(small.links):
            large.links |= small.links
            parents[id(small)] = large
    work = {op: estimate.work([op], on) for op in ops}
    total = sum(work.values()) or 1.0
    found = [axis for op in ops for axis in own[op] if id(axis) not in parents]
    for axis in found:
        axis.share = sum(work[op] for op in axis.links) / total
    order = {op: k for k, op in enumerate(ops)}
    _name(found, order, place, context.namer)
    found = [axis for axis in found if axis.share >= _LEAST_SHARE and _largest(axis) >= _LARGE]
    for axis in found:
        axis.site = Site(axis.site, AxisAmong(axis, found, order))
    return sorted(found, key=lambda axis: -axis.share)[:_MOST_AXES]


def _largest(axis: Axis) -> int:
    return max(x.size for op in axis.links for x in (*op.args, op.result))


def _anchor(axis: Axis, order: Mapping[Op, int]) -> tuple[int, int, int]:
    """The first of the widest sums and products on it: its rank, the axis's place, and its own.

    That is the same at any size, in any derivative of the program, and with an optimiser after it.
    """

    def rank(op: Op) -> int:
        return max(len(x.shape) for x in (*op.args, op.result))

    op = max(
        axis.links, key=lambda op: (is_reduction(op) or op.kind == "dot", rank(op), -order[op])
    )
    link = axis.links[op]
    spot = min((side * rank(op) + k for side, k in link.operands.items()), default=link.result or 0)
    return rank(op), spot, order[op]


def _name(axes: list[Axis], order: Mapping[Op, int], place: str, namer: Namer) -> None:
    """An axis that still has an operation from when it was first named keeps that name."""
    taken, issued = set[str](), set(namer.axes.values())

    def marks(axis: Axis) -> list[tuple[str, object]]:
        links = ((op, link) for op, link in axis.links.items() if op.site)
        return [(str(op.site), (link.result, *link.operands.values())) for op, link in links]

    for axis in sorted(axes, key=lambda axis: -len(axis.links)):
        known = Counter(namer.axes[mark] for mark in marks(axis) if mark in namer.axes)
        axis.site = next((name for name, _ in known.most_common() if name not in taken), "")
        taken.add(axis.site)
    anchors = {id(axis): _anchor(axis, order) for axis in axes if not axis.site}
    counts: dict[str, Iterator[int]] = defaultdict(itertools.count)
    for axis in sorted((x for x in axes if not x.site), key=lambda axis: anchors[id(axis)]):
        stem = f"axis-{digest(place, anchors[id(axis)][:2])}"
        axis.site = next(name for k in counts[stem] if (name := f"{stem}-{k}") not in issued)
        namer.axes |= {mark: axis.site for mark in marks(axis) if mark not in namer.axes}


def on_slices(b: Builder, op: Op, link: Index, args: Sequence[Value], length: int) -> Value:
    """`op` on operands that are cut down to `length` along the link."""
    params = dict(op.params)
    for key in {"shape", "limits"} & params.keys():
        params[key] = tuple(length if k == link.result else n for k, n in enumerate(params[key]))
    result = b.emit(op.kind, *args, **params)
    if same := result.made_by(op.kind):
        same.site = same.site or op.site
    return result


def combining(op: Op) -> str:
    """The operation that joins the results of a reduction over parts of an axis."""
    return TABLE[op.kind].combines or "add"
