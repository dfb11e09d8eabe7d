"""How a batch of loops is cut into chunks, and which of its axes is in the vector lanes."""

from collections.abc import Iterator, Sequence

from workbench.compiler.analysis.batches import Batch
from workbench.compiler.backends.kernel.arithmetic import COSTS
from workbench.compiler.backends.kernel.chunks import chunked
from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.backends.kernel.layout import natural, occupancy
from workbench.compiler.backends.kernel.nests import SHARED_ONCE
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.backends.kernel.tiling import instructions
from workbench.compiler.cost import estimate
from workbench.compiler.ir.nodes import Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.ops.kept import SCATTERS
from workbench.compiler.passes.lowering.options.base import MOST_CODE, Draft, option
from workbench.compiler.rewrite import Context, Decision

LANES: Decision[str] = Decision(
    "kernel_lanes",
    "loop",
    ("batch", "rows", "whole"),
    "Cut a batch into chunks with its members or its rows in the vector lanes, or keep it whole.",
    "layout",
)
VECTORS: Decision[int] = Decision(
    "kernel_vectors",
    "loop",
    (1, 2, 4),
    "The vectors of members that run interleaved, to hide the latency of a long chain.",
    "tiling",
)
CHUNK: Decision[int] = Decision(
    "kernel_chunk",
    "loop",
    tuple(2**k for k in range(12)),
    "The members of a batch that one thread takes forward and back at a time.",
    "tiling",
)

#: A batch is cut into at least this many chunks if it can be. It is fixed, and not read from the
#: machine, so that the order of a sum is the same on any number of cores.
_FEWEST_CHUNKS = 8
#: The members of a chunk with rows in the lanes: enough to share a product's loads, or else a few.
_PRODUCT_ROWS, _OTHER_ROWS = 8, 4
#: Vectors of members are interleaved until their state fills this many registers.
_STATE_REGISTERS = 16
#: The vector instructions that a processor can start in a cycle.
_PER_CYCLE = 4
_LARGEST_STREAMED_CHUNK = 1024
#: Rows go in the lanes if they fill this share of them. Short rows, with their shuffles, fill less.
_GOOD_OCCUPANCY, _SHORT_ROW_OCCUPANCY = 0.6, 0.2


@option(LANES, VECTORS, CHUNK, rank=1)
def _cut_batches(kernel: Draft) -> None:
    """The decisions are made at the site of each batch's own loop."""

    def cut(loop: Loop, batch: Batch) -> Chunking | None:
        choosing = _Cut(loop, batch, kernel.schedule.width, kernel.context)
        return choosing.chosen(is_threaded=kernel.schedule.is_threaded)

    kernel.region = chunked(kernel.region, cut)


def _weighted(ops: Sequence[Op], runs: float = 1) -> Iterator[tuple[Op, float]]:
    """Each operation that computes, with about the instructions that it would take as scalars."""
    for op in ops:
        times = runs * (estimate.trip_count(op) if isinstance(op, Loop) else 1)
        for region in op.regions:
            yield from _weighted(region.ops, times)
        if not op.regions and op.kind not in AFFINE:
            yield op, runs * instructions(op)


class _Cut:
    """Chooses how a batch is cut into chunks."""

    def __init__(self, loop: Loop, batch: Batch, width: int, context: Context) -> None:
        self._loop, self._batch, self._width, self._context = loop, batch, width, context
        #: The members' operations, each with its largest array and its work.
        self._own: list[tuple[Op, Value, float]] = []
        #: The vector instructions that every chunk would repeat.
        self._shared = 0.0
        for op, work in _weighted(batch.ops):
            if batched := [x for x in (*op.results, *op.args) if x in batch.axes]:
                self._own.append((op, max(batched, key=lambda x: x.size), work))
            else:
                self._shared += work / min(width, op.results[0].size)
        # Each chunk also clears its own copy of a large sum, and that is added to the others'.
        sums = (x for op in batch.ops if kind_of(op) in SCATTERS for x in op.results)
        self._shared += sum(2 * x.size / width for x in sums if x in batch.partial)
        self._work = sum(work for _, _, work in self._own)

    def _row_occupancy(self, x: Value) -> float:
        sizes = [n for k, n in enumerate(x.shape) if k != self._batch.axes[x]]
        layout = natural(tuple(sizes), self._width)
        n = 1 if layout.axis is None else sizes[layout.axis]
        return occupancy(n, self._width) if n >= 2 * self._width else _SHORT_ROW_OCCUPANCY

    def _default_lanes(self) -> str:
        if self._shared > 2 * self._work / self._batch.size:
            return "whole"
        slots = sum(work / self._row_occupancy(x) for _, x, work in self._own)
        if self._work >= _GOOD_OCCUPANCY * slots:
            return "rows"
        return "batch" if self._batch.size >= self._width else "whole"

    def _cached_members(self) -> int:
        """How many members' tapes fit in the cache."""
        loops = (op for op in Region([], self._batch.ops, []).walk() if isinstance(op, Loop))
        written = sum(x.type.nbytes for op in loops for x in op.results if x in self._batch.axes)
        return int(self._context.target.cached_bytes * self._batch.size / max(written, 1))

    def _is_streaming(self) -> bool:
        """Whether it scans data from main memory, which is read best in long runs of members."""
        made = {x for op in self._batch.ops if op.kind not in AFFINE for x in op.results}
        scanned = (x for x, _ in self._loop.reads if x in self._batch.axes and x not in made)
        rows = (x for x in scanned if not x.made_by("transpose"))
        return sum(x.type.nbytes for x in rows) > 4 * self._context.target.cached_bytes

    def _vectors(self) -> int:
        """Enough to fill the registers with state, or to hide an iteration's longest chain."""
        loop, axes, size = self._loop, self._batch.axes, self._batch.size
        state = sum(c.entry.size for c in loop.carries if c.entry in axes) // size
        ops = [(op, work / size) for op, work in _weighted(loop.body.ops) if op.results[0] in axes]
        cycles: dict[Value, float] = {}
        for op in loop.body.walk():
            own = 0 if op.kind in AFFINE else 2 + 1.5 * COSTS.get(kind_of(op), 1)
            ready = own + max((cycles.get(x, 0) for x in op.args), default=0)
            cycles |= dict.fromkeys(op.results, ready)
        work = max(sum(own for _, own in ops), 1)
        hiding = min(_PER_CYCLE * max(cycles.values(), default=0), MOST_CODE / 3) / work
        return max(_STATE_REGISTERS // state, round(hiding))

    def _decide(self, decision: Decision[int], wanted: int, least: int, most: int) -> int:
        choices, loop = [n for n in decision.choices if least <= n <= most], self._loop
        default = max((n for n in choices if n <= wanted), default=choices[0])
        chosen = self._context.decide(decision, loop.site, default, choices=choices, at=loop)
        return min(max(chosen, choices[0]), choices[-1])

    def chosen(self, *, is_threaded: bool) -> Chunking | None:
        size, width, loop = self._batch.size, self._width, self._loop
        way = self._context.decide(LANES, loop.site, self._default_lanes(), at=loop)
        if way == "whole":
            return None
        is_threaded &= self._work / width >= SHARED_ONCE
        cached, share = self._cached_members(), -(-size // _FEWEST_CHUNKS)
        if way == "rows":
            factors = (x for op, _, _ in self._own if op.kind == "dot" for x in op.args)
            has_product = any(x not in self._batch.axes for x in factors)
            wanted = (
                min(_PRODUCT_ROWS, size // 2) if has_product else min(cached, share, _OTHER_ROWS)
            )
            return Chunking(self._decide(CHUNK, wanted, 1, size), 0, is_threaded)
        if size < width:
            return Chunking(size, width, is_threaded=False)
        wanted = min(self._vectors(), max(cached // width, 2), size // (4 * width))
        lanes = width * self._decide(VECTORS, wanted, 1, size // width)
        wanted = min(cached // 4, share, _LARGEST_STREAMED_CHUNK) if self._is_streaming() else lanes
        return Chunking(self._decide(CHUNK, wanted, lanes, size), lanes, is_threaded)
