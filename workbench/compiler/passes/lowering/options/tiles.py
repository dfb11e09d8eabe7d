"""How a kernel's straight-line code on large arrays is cut into chunks."""

import math
from dataclasses import replace
from functools import partial

from workbench.compiler.analysis.dense import UNCACHED, Sweep, is_end
from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.backends.kernel.lanes import lane_axes
from workbench.compiler.backends.kernel.nests import SHARED_ONCE
from workbench.compiler.backends.kernel.plan import STORE_COST
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.backends.kernel.tiling import EXPANSION, instructions, tiled
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.dataflow import inputs_of, users
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.passes.lowering.options.base import Draft, option
from workbench.compiler.rewrite import Context, Decision

TILE: Decision[int] = Decision(
    "kernel_tile",
    "axis",
    (0, *(2**k for k in range(14))),
    "About how many rows of large arrays a kernel takes at a time; or 0, for all at once.",
    "tiling",
)

#: What a chunk stores should take no more than this share of the cache.
_CACHE_SHARE = 1 / 4
#: A chunk does at least so many times the work that every chunk repeats.
_AMORTISED = 24
#: There are at least this many chunks if there can be, and at most so many runs of them. Neither is
#: read from the machine, so that the order of a sum is the same on any number of cores.
_FEWEST_CHUNKS, _MOST_RUNS = 8, 64
#: The instructions that a run's own copy of a sum costs, for each element.
_COPYING = 30


@option(TILE, rank=2)
def _cut_sweeps(kernel: Draft) -> None:
    schedule, context = kernel.schedule, kernel.context
    tiles = Tiles(
        kernel.at, schedule.width, context.target, context, is_threaded=schedule.is_threaded
    )
    kernel.region = tiles(kernel.region)


class Tiles:
    """Cuts the sweeps of one kernel, whose decisions are shown at the line of `at`.

    With no `context`, each choice is the default.
    """

    def __init__(
        self, at: Op, width: int, on: Target, context: Context | None, *, is_threaded: bool = True
    ) -> None:
        self._at, self._width, self._on, self._context = at, width, on, context
        self._is_threaded, self._count = is_threaded, 0
        self._room = _CACHE_SHARE * on.cached_bytes

    def __call__(self, region: Region) -> Region:
        """`region` is spent. The chunks of a batch of loops are left as they are."""
        ops = [
            replace(op, regions=list(map(self, op.regions)))
            if isinstance(op, Loop | Branch)
            else op
            for op in region.ops
        ]
        region = Region(region.params, ops, region.results)
        # In and around a loop, arrays about as large as its own are best left to fuse.
        own = *inputs_of(ops), *(x for op in ops if op.regions for x in op.results)
        least = max(EXPANSION * max((x.type.nbytes for x in own), default=0), self._room)
        choose = partial(self._chosen, is_outermost=True)
        return tiled(
            region, choose, self._finished, {}, least if isinstance(self._at, Loop) else UNCACHED
        )

    def _finished(self, body: Region, axes: dict[Value, int]) -> tuple[Region, dict[Value, int]]:
        """An estimate looks only at the outermost chunks."""
        if self._context is None:
            return body, {}
        choose = partial(self._chosen, is_outermost=False)
        body = tiled(body, choose, self._finished, axes, self._room)
        return body, lane_axes(body, self._width)

    def _chosen(self, sweep: Sweep, *, is_outermost: bool) -> Chunking | None:
        size, summed, work = sweep.size, sweep.summed, sum(map(instructions, sweep.indices))
        share = self._on.cached_bytes / max(_stored_bytes(sweep), 1)
        if share > 1 and not is_outermost:
            return None
        # As many as fit in the cache, unless more are needed to pay for what each chunk repeats.
        paying = min(_AMORTISED * (4 * summed + _streamed(sweep)) / work, 1 / 2)
        is_shared = is_outermost and work / self._width >= SHARED_ONCE
        fitting = min(_CACHE_SHARE * share, 1 / _FEWEST_CHUNKS if is_shared else 1 / 2)
        wanted = max(size * max(fitting, paying), 1)
        rows = self._decided(size, wanted)
        if not 0 < rows < size:
            return None
        members = self._evened(rows, sweep)
        paid = int(math.log2(max(work / (_AMORTISED * _COPYING * max(summed, 1)), 2)))
        runs = min(2**paid, _MOST_RUNS)
        run = -(-size // (members * runs)) if is_shared else -(-size // members)
        return Chunking(members, 0, self._is_threaded and is_shared, run)

    def _decided(self, size: int, wanted: float) -> int:
        choices = [n for n in TILE.choices if n < size]
        default = min(choices[1:], key=lambda n: abs(math.log(n / wanted)))
        site, self._count = fingerprint(f"tile{self._count}", [self._at]), self._count + 1
        if self._context is None:
            return default
        return self._context.decide(TILE, site, default, choices=choices, at=self._at)

    def _evened(self, rows: int, sweep: Sweep) -> int:
        """A divisor if one is near, since a last chunk that overlaps another must be masked."""
        near = [n for n in range(rows // 2 + 1, 3 * rows // 2 + 1) if sweep.size % n == 0]
        if rows < 8 * self._width and all(op.kind != "dot" for op in sweep.indices):
            near = [n for n in near if n % min(rows, self._width) == 0]
        return min(near, key=lambda n: (n % self._width > 0, abs(n - rows)), default=rows)


def in_memory(x: Value) -> Value:
    """The array of which `x` is a view."""
    while x.op and x.op.args and kind_of(x.op) in AFFINE:
        x = x.op.args[0]
    return x


def _factors(sweep: Sweep) -> list[tuple[Value, int | None]]:
    products = ((op, index) for op, index in sweep.indices.items() if op.kind == "dot")
    return [x for op, own in products for x in zip(map(in_memory, op.args), own.args, strict=True)]


def _streamed(sweep: Sweep) -> int:
    """About the instructions with which every chunk reads the whole factors of its products."""
    return 2 * sum(x.size for x, axis in _factors(sweep) if axis is None)


def _stored_bytes(sweep: Sweep) -> int:
    """About those of the arrays that are not computed where they are read."""
    stored = {x for x, axis in _factors(sweep) if axis is not None}
    used_by, costs = users(sweep.indices), dict[Value, float]()
    for op, index in sweep.indices.items():
        x = op.results[0]
        costs[x] = instructions(op) / x.size + sum(costs.get(own, 0) for own in set(op.args))
        is_shared = len(set(used_by[x])) > 1 and costs[x] > STORE_COST
        if index.result is not None and (is_end(op) or is_shared):
            stored.add(x)
            costs[x] = 0
    return sum(x.type.nbytes for x in stored)
