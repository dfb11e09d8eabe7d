"""A kernel's schedule. Each field is a decision, whose default is estimated from the region."""

import math
from collections.abc import Iterator, Sequence

from workbench.compiler.analysis.axes import Batch
from workbench.compiler.backends.kernel.arithmetic import COSTS
from workbench.compiler.backends.kernel.chunks import chunked
from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.backends.kernel.layout import natural, occupancy
from workbench.compiler.backends.kernel.nests import SHARED_ONCE
from workbench.compiler.backends.kernel.schedule import Chunking, Schedule
from workbench.compiler.backends.kernel.side_by_side import side_by_side
from workbench.cost import estimate
from workbench.driver import Context, Decision, switch
from workbench.ir.nodes import Loop, Op, Region, Value, kind_of
from workbench.ir.table import definition

LANES: Decision[str] = Decision(
    "kernel_lanes",
    "loop",
    ("batch", "rows", "whole"),
    "Cut a batch into chunks with its members or its rows in the vector lanes, or keep it whole.",
    "layout",
)
VECTORS: Decision[int] = Decision(
    "kernel_vectors", "loop", (1, 2, 4), "The vectors of members that run interleaved.", "tiling"
)
CHUNK: Decision[int] = Decision(
    "kernel_chunk",
    "loop",
    tuple(2**k for k in range(12)),
    "The members of a batch that one thread takes forward and back at a time.",
    "tiling",
)
UNROLL: Decision[int] = Decision(
    "kernel_unroll",
    "loop",
    (1, 2, 4, 8, 16, 32),
    "The most vectors in an array that a kernel holds in registers.",
    "codegen",
)
THREADS = switch("kernel_threads", "loop", "Share a kernel's work among threads.", "tiling")
SCHEDULE_DECISIONS = LANES, VECTORS, CHUNK, UNROLL, THREADS

#: LLVM compiles about this many instructions in half a second.
_MOST_CODE = 7000
#: A batch is cut into at least this many chunks if it can be. It is fixed, and not read from the
#: machine, so that the order of a sum is the same on any number of cores.
_FEWEST_CHUNKS = 8
#: The rows of a chunk that shares a matrix product's loads well.
_PRODUCT_ROWS = 8


def scheduled(region: Region, at: Op, context: Context) -> tuple[Region, Schedule]:
    """`region` is spent. The decisions are made at the site of `at`, or of a batch's own loop."""
    machine = context.target.machine
    is_double = any(x.dtype.char == "d" for op in region.walk() for x in op.results)
    width = machine.vector_bytes // (8 if is_double else 4)
    region = chunked(region, lambda loop, batch: _Cut(loop, batch, width, context).chosen())
    region = side_by_side(region, width)
    fitting = (n for n in UNROLL.choices[-2::-1] if _code(region, width, n) <= _MOST_CODE)
    unrolled = context.decide(UNROLL, at.site, next(fitting, 1), at=at)
    is_threaded = context.decide(THREADS, at.site, True, at=at)
    return region, Schedule(width, machine.registers, unrolled, is_threaded)


def _code(region: Region, width: int, unrolled: int, chunks: Op | None = None) -> float:
    """About how many instructions it takes, with arrays of up to `unrolled` vectors in registers."""
    total, lanes = 0.0, chunks.chunking.lanes if chunks else 0  # type: ignore[attr-defined]
    for op in region.ops:
        inside = op if op.kind == "chunks" else chunks
        total += sum(_code(x, width, unrolled, inside) for x in op.regions)
        if op.regions or op.kind in AFFINE:
            continue
        x = max((*op.args, *op.results), key=lambda own: own.size)
        is_batched = lanes and x in chunks.axes  # type: ignore[union-attr]
        vectors = -(-x.size // lanes) if is_batched else natural(x.shape, width).vectors
        copies = (vectors if vectors <= unrolled else 2) * (lanes // width if is_batched else 1)
        total += copies * COSTS.get(kind_of(op), 4 if op.kind == "dot" else 1)
    return total


def _weighted(ops: Sequence[Op], runs: float = 1) -> Iterator[tuple[Op, float]]:
    """Each operation that computes, with about how many instructions on one element it takes."""
    for op in ops:
        times = runs * (estimate.trips(op) if isinstance(op, Loop) else 1)
        for region in op.regions:
            yield from _weighted(region.ops, times)
        if not op.regions and op.kind not in AFFINE:
            yield op, runs * definition(op).units(op) * COSTS.get(kind_of(op), 1)


class _Cut:
    """Chooses how a batch is cut into chunks."""

    def __init__(self, loop: Loop, batch: Batch, width: int, context: Context) -> None:
        self._loop, self._batch, self._width, self._context = loop, batch, width, context
        self._work = [(op, n) for op, n in _weighted(batch.ops) if self._widest(op)]

    def _widest(self, op: Op) -> Value | None:
        own = (x for x in (*op.results, *op.args) if x in self._batch.axes)
        return max(own, key=lambda x: x.size, default=None)

    def _row_occupancy(self) -> float:
        """The share of the lanes that would be used with each member's rows in them."""
        slots = 0.0
        for op, n in self._work:
            x = self._widest(op)
            assert x is not None
            others = [size for k, size in enumerate(x.shape) if k != self._batch.axes[x]]
            longest = max(
                others[-1:] if others and others[-1] >= self._width else others, default=1
            )
            slots += n / (occupancy(longest, self._width) if longest >= 2 * self._width else 0.2)
        return sum(n for _, n in self._work) / max(slots, 1)

    def _held(self, ops: Sequence[Op]) -> float:
        """The bytes that one member's loops write: its tape."""
        loops = (op for op in Region([], list(ops), []).walk() if isinstance(op, Loop))
        written = (x for op in loops for x in op.results if x in self._batch.axes)
        return sum(x.type.nbytes for x in written) / self._batch.size

    def _is_streaming(self) -> bool:
        """Whether it scans data from main memory whose members are side by side."""
        made = {x for op in self._batch.ops if op.kind not in AFFINE for x in op.results}
        scanned = (x for x, _ in self._loop.reads if x in self._batch.axes and x not in made)
        rows = (x for x in scanned if not x.made_by("transpose"))
        return sum(x.type.nbytes for x in rows) > 4 * self._context.target.cached_bytes

    def _decide(self, decision: Decision[int], default: int, allowed: range) -> int:
        choices = [n for n in decision.choices if n in allowed]
        default = max((n for n in choices if n <= default), default=choices[0])
        chosen = self._context.decide(
            decision, self._loop.site, default, choices=choices, at=self._loop
        )
        return min(max(chosen, choices[0]), choices[-1])

    def _is_mostly_shared(self) -> bool:
        """Whether each chunk would repeat more work that is the same for all than it does its own."""
        own = sum(n for _, n in self._work) / self._batch.size
        shared = (
            n / min(self._width, max(x.size for x in op.results))
            for op, n in _weighted(self._batch.ops)
            if not self._widest(op)
        )
        return sum(shared) > 2 * own

    def _is_threaded(self) -> bool:
        is_allowed = self._context.settings.choice(THREADS.name, self._loop.site) is not False
        return is_allowed and sum(n for _, n in self._work) / self._width >= SHARED_ONCE

    def chosen(self) -> Chunking | None:
        size, width, loop = self._batch.size, self._width, self._loop
        default = "rows" if self._row_occupancy() >= 0.6 else "batch" if size >= width else "whole"
        default = "whole" if self._is_mostly_shared() else default
        lanes = self._context.decide(LANES, loop.site, default, at=loop)
        if lanes == "whole":
            return None
        cached = int(self._context.target.cached_bytes / max(self._held(self._batch.ops), 1))
        share = -(-size // _FEWEST_CHUNKS)
        if lanes == "rows":
            has_product = any(op.kind == "dot" for op, _ in self._work)
            wanted = min(_PRODUCT_ROWS, size // 2) if has_product else min(cached, share, 4)
            return Chunking(self._decide(CHUNK, wanted, range(1, size + 1)), 0, self._is_threaded())
        if size < width:
            return Chunking(size, 2 ** math.ceil(math.log2(size)), False)
        state = sum(c.entry.size for c in loop.carries if c.entry in self._batch.axes) // size
        wanted = min(16 // state or 1, max(cached, 2 * width) // width, size // (4 * width))
        lanes_ = width * self._decide(VECTORS, wanted, range(1, size // width + 1))
        wanted = min(cached // 4, share, 1024) if self._is_streaming() else lanes_
        return Chunking(
            self._decide(CHUNK, wanted, range(lanes_, size + 1)), lanes_, self._is_threaded()
        )
