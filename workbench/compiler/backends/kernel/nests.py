"""Loop nests over the positions of an array: tiled, vectorised, and split where an operand is.

A nest is split at the edges of the pads and concatenations that it reads. The bounds of the indices
then tell in each piece where an element comes from, so a stencil's interior has no tests.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from workbench.compiler.backends.kernel.indices import ZERO, Index, Position, bounded, lanes_of
from workbench.compiler.backends.kernel.ir import OFFSET, Node
from workbench.compiler.backends.kernel.layout import Layout
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.kernel.views import Buffer, Probe, View, ViewBuilder

#: Outer axes are split only while the copies of the body stay within this many instructions.
_MOST_CODE = 2500
#: Threads share a loop of this many instructions; or of fewer inside another, when they are awake.
SHARED_ONCE, _SHARED_OFTEN = 400_000, 80_000
_LEAST_SHARED_COST = 16
#: A long sum is cut into this many parts on any machine, so that its order is always the same.
_PARTS = 32
#: A body this short is unrolled once, and so is an axis this short inside the lanes' axis.
_SHORT_BODY, _SHORT_AXIS = 16, 4

#: From a tile's number and the totals so far, to the new totals.
_Step = Callable[[Index, list[Node]], list[Node]]


class Span(NamedTuple):
    """A run of tiles, of `size` indices each."""

    start: int
    tiles: int
    size: int


class Sum(NamedTuple):
    """A reduction that a nest carries. Its positions have zeros along the reduced axes."""

    #: The total of no terms.
    start: Node
    #: From the total so far and the position of a term, to the new total.
    add: Callable[[Node, Position], Node]
    #: Joins two totals.
    combine: Callable[[Node, Node], Node]
    finish: Callable[[Position, Node], None]


def _spans(n: int, step: int, tile: int, cuts: Collection[int]) -> Iterator[Span]:
    """`step` indices go in one vector. A vector with a cut inside it is a span of its own."""
    edges = {0, n, n - n % step}
    for cut in cuts:
        edges |= {min(max(x, 0), n) for x in (cut - cut % step, cut + -cut % step)}
    for start, limit in pairwise(sorted(edges)):
        count, rest = divmod(limit - start, tile)
        if count:
            yield Span(start, count, tile)
        if rest:
            yield Span(limit - rest, 1, rest)


class Nest:
    """The `reduced` axes run inside the others, with their totals in registers."""

    def __init__(
        self,
        b: ViewBuilder,
        schedule: Schedule,
        layout: Layout,
        probe: Probe,
        reduced: Collection[int] = (),
        tiles: Mapping[int, int] | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        self.b, self.schedule, self.layout, self.cost = b, schedule, layout, max(probe.cost, 1)
        self.kept = [k for k in order or layout.order if k not in reduced]
        self.reduced = [k for k in layout.order if k in reduced]
        self.tiles = self._default_tiles() if tiles is None else tiles
        self.spans = [self._along(k, probe.cuts_along(k)) for k in range(len(layout.shape))]
        for k in layout.order[:-1]:
            if math.prod(map(len, self.spans)) * self.cost > _MOST_CODE:
                self.spans[k] = self._along(k, ())

    def _default_tiles(self) -> dict[int, int]:
        """A reduction needs several totals, so that an addition does not wait for the last."""
        shape, axis = self.layout.shape, self.layout.axis
        if axis is None:
            return {}
        inner = {k: shape[k] for k in range(axis + 1, len(shape))}
        rows = math.prod(inner.values())
        if not self.layout.joins_rows or rows > _SHORT_AXIS or rows * self.cost > _MOST_CODE / 8:
            inner, rows = {}, 1
        wanted = (4 if self.reduced else 2) if rows * self.cost <= _SHORT_BODY else 1
        return inner | {axis: max(self.layout.width, wanted * self.schedule.width)}

    def _step(self, axis: int) -> int:
        return self.layout.width if axis == self.layout.axis else 1

    def _along(self, axis: int, cuts: Collection[int]) -> list[Span]:
        step = self._step(axis)
        return list(_spans(self.layout.shape[axis], step, self.tiles.get(axis, step), cuts))

    @property
    def is_static(self) -> bool:
        """Whether every position along the kept axes is known when the code is generated."""
        return all(span.tiles == 1 for k in self.kept for span in self.spans[k])

    def _pieces(self, axis: int, first: Index, size: int) -> list[Index]:
        step = self._step(axis)
        runs = (range(k, min(k + step, size)) for k in range(0, size, step))
        return [first + Index.static(run) for run in runs]

    @property
    def _shared_cost(self) -> float:
        """A large array is shared even for little work, so that its parts stay in their caches."""
        return max(self.cost, _LEAST_SHARED_COST)

    def _is_shared(self, level: int, indices: int) -> bool:
        later = (*self.kept[level + 1 :], *self.reduced)
        vectors = indices * math.prod(self.layout.shape[k] for k in later) / self.schedule.width
        is_free = self.schedule.is_threaded and not self.b.is_parallel and level < 2
        least = SHARED_ONCE if self.b.depth <= level else _SHARED_OFTEN
        return is_free and vectors * self._shared_cost >= least

    def run(self, visit: Callable[[Position], None], sums: Sequence[Sum] = ()) -> None:
        """`visit` comes after the sums' terms are read, so it may overwrite what they read."""
        self._visit, self._sums = visit, sums
        self._outer(0, {})

    def _outer(self, level: int, box: dict[int, list[Index]]) -> None:
        if level == len(self.kept):
            self._tile(box)
            return
        axis, spans = self.kept[level], self.spans[self.kept[level]]

        def body(span: Span, counter: Index) -> list[Node]:
            first = counter * span.size + span.start
            self._outer(level + 1, box | {axis: self._pieces(axis, first, span.size)})
            return []

        has_rows = level + 1 < len(self.kept) and sum(span.tiles for span in spans) > _SHORT_AXIS
        if has_rows and len(spans) > 1 and self._is_shared(level, self.layout.shape[axis]):
            self._in_one_parallel_loop(spans, body)
            return
        for span in spans:
            self._span(level, span, partial(body, span))

    def _span(self, level: int, span: Span, body: Callable[[Index], list[Node]]) -> None:
        is_divisible = bool(self.reduced) or span.tiles > _SHORT_AXIS
        if span.tiles == 1:
            body(ZERO)
        elif is_divisible and self._is_shared(level, span.tiles * span.size):
            self.b.parallel(span.tiles, lambda counter: body(Index.of(counter)))
        else:
            self.b.loop(span.tiles, [], lambda counter, _: body(Index.of(counter)))

    def _in_one_parallel_loop(
        self, spans: list[Span], body: Callable[[Span, Index], list[Node]]
    ) -> None:
        """Each thread then has the same rows in every nest, the edges included."""
        *firsts, total = accumulate((span.tiles for span in spans), initial=0)

        def tile(counter: Node) -> None:
            def arm(span: Span, first: int) -> list[Node]:
                return body(span, bounded(counter - first, span.tiles))

            number = reduce(operator.add, ((counter >= k).cast(OFFSET) for k in firsts[1:]))
            self.b.branch(number, [partial(arm, *own) for own in zip(spans, firsts, strict=True)])

        self.b.parallel(total, tile)

    def _positions(self, box: Mapping[int, list[Index]]) -> list[Position]:
        return list(product(*(box.get(k, [ZERO]) for k in range(len(self.layout.shape)))))

    def _tile(self, box: dict[int, list[Index]]) -> None:
        """Where the lanes' axis is reduced, each position has a total for each vector of a tile."""
        axis, places = self.layout.axis, self._positions(box)
        chains, lanes = 1, 0
        if axis in self.reduced:
            lanes = min(self.layout.width, self.layout.shape[axis])
            chains = -(-max(span.size for span in self.spans[axis]) // lanes)
        slots = list(product(self._sums, places, range(chains)))
        state = [self.b.splat(own.start, lanes or lanes_of(x)) for own, x, _ in slots]
        totals = iter(self._inner(0, box, places, chains, state))
        for own, place in product(self._sums, places):
            total = next(totals)
            for _ in range(1, chains):
                total = own.combine(total, next(totals))
            own.finish(place, across_lanes(total, own.combine) if lanes else total)

    def _inner(
        self,
        level: int,
        box: dict[int, list[Index]],
        places: list[Position],
        chains: int,
        state: list[Node],
    ) -> list[Node]:
        if level == len(self.reduced):
            return self._terms(box, places, chains, state)
        axis = self.reduced[level]
        for span in self.spans[axis]:

            def body(counter: Index, state: list[Node], span: Span = span) -> list[Node]:
                pieces = self._pieces(axis, counter * span.size + span.start, span.size)
                return self._inner(level + 1, box | {axis: pieces}, places, chains, state)

            done = 0
            if not level and span.tiles >= _PARTS and self._is_shared_sum(span, len(places)):
                done = span.tiles - span.tiles % _PARTS
                state = self._in_parts(done // _PARTS, body, state)
            state = self._repeated(span.tiles - done, ZERO + done, body, state)
        return state

    def _repeated(self, count: int, first: Index, body: _Step, state: list[Node]) -> list[Node]:
        if count <= 1:
            return body(first, state) if count else state
        return self.b.loop(count, state, lambda k, own: body(first + Index.of(k), own))

    def _is_shared_sum(self, span: Span, places: int) -> bool:
        terms = span.tiles * span.size * math.prod(self.layout.shape[k] for k in self.reduced[1:])
        lanes = self.layout.width if self.layout.axis in self.reduced else 1
        is_free = self.schedule.is_threaded and not self.b.is_parallel
        return is_free and terms / lanes * places * self._shared_cost >= SHARED_ONCE

    def _in_parts(self, tiles: int, body: _Step, state: list[Node]) -> list[Node]:
        """Threads take the totals of parts of `tiles` each, which are then joined in order."""
        b, owners = self.b, [x for x in self._sums for _ in range(len(state) // len(self._sums))]
        buffers = [b.allocate(_PARTS * x.lanes * x.dtype.itemsize) for x in state]

        def part(number: Node) -> None:
            starts = [b.splat(own.start, x.lanes) for own, x in zip(owners, state, strict=True)]
            totals = self._repeated(tiles, Index.of(number) * tiles, body, starts)
            for buffer, x in zip(buffers, totals, strict=True):
                b.store(b.advance(buffer, number * x.lanes, x.dtype), x)

        def joined(number: Node, totals: list[Node]) -> list[Node]:
            return [
                own.combine(x, b.load(b.advance(at, number * x.lanes, x.dtype), x.dtype, x.lanes))
                for own, x, at in zip(owners, totals, sealed, strict=True)
            ]

        b.parallel(_PARTS, part)
        sealed = list(map(b.seal, buffers))
        return b.loop(_PARTS, state, joined)

    def _terms(
        self, box: dict[int, list[Index]], places: list[Position], chains: int, state: list[Node]
    ) -> list[Node]:
        state, axis, numbers = list(state), self.layout.axis, {x: k for k, x in enumerate(places)}
        for position in self._positions(box):
            place = tuple(ZERO if k in self.reduced else x for k, x in enumerate(position))
            chain = box[axis].index(position[axis]) if axis in self.reduced else 0
            for k, own in enumerate(self._sums):
                slot = (k * len(places) + numbers[place]) * chains + chain
                state[slot] = self._added(own, state[slot], position)
            self._visit(position)
        return state

    def _added(self, own: Sum, total: Node, position: Position) -> Node:
        """The last vector of an axis may be short, and then leaves the other lanes as they are."""
        b, count = self.b, lanes_of(position)
        new = own.add(b.assemble([(total, k) for k in range(count)]), position)
        lanes = [(new if k < count else total, k) for k in range(total.lanes)]
        return b.splat(b.assemble(lanes), total.lanes)


def across_lanes(x: Node, combine: Callable[[Node, Node], Node], count: int = 0) -> Node:
    """The first `count` lanes, or all of them, joined pairwise."""
    b, count = x.builder, count or x.lanes
    if count == 1:
        return b.assemble([(x, 0)])
    half = count // 2
    low, high = (b.assemble([(x, first + k) for k in range(half)]) for first in (0, half))
    total = across_lanes(combine(low, high), combine, half)
    return combine(total, b.assemble([(x, count - 1)])) if count % 2 else total


def probed(b: ViewBuilder, layout: Layout, *reads: Callable[[Position], object]) -> Probe:
    with b.probing(layout.shape) as probe:
        for read in reads:
            read(probe.position)
    return probe


def copy(view: View, target: Buffer, layout: Layout, schedule: Schedule) -> Buffer:
    """Store all of an array, and return the buffer to read it from."""
    if layout.vectors <= schedule.unrolled:
        for pack, value in [(pack, view.at(pack)) for pack in layout.packs]:
            target.put(pack, value)
    else:
        nest = Nest(view.b, schedule, layout, probed(view.b, layout, view.at))
        nest.run(lambda position: target.put(position, view.at(position)))
    return target.sealed()
