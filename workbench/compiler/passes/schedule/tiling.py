"""Running a chain of operations a block at a time, so that its arrays stay in the cache."""

from collections import defaultdict
from functools import partial
from typing import Any

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, Env, each_region, rewritten
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import INDEX, Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import identity_of, is_slow
from workbench.compiler.passes.schedule.axes import Axis, axes_of, combining, on_slices, ranked
from workbench.compiler.rewrite import Context, Decision, Pass

TILE: Decision[int] = Decision(
    "tile",
    "axis",
    (0, 1, 4, 16, 64, 256, 1024, 4096),
    "About how much of the axis to do at a time, or 0 for all. One axis of a region is tiled.",
    "tiling",
    4,
)
UNROLL: Decision[int] = Decision(
    "unroll", "loop", (1, 2, 4, 8), "The unroll factor of a loop that XLA runs.", "tiling", 2
)
TILED = rule("tile", "tiling", "f(x) is f of each block of x in turn")

#: A block's largest array is offered between these sizes, or as one row if that is larger.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 256, 2**19
_LARGEST_UNROLLED = 1024


def _block_size(length: int, wanted: int) -> int:
    """A divisor of the length if one is near, since a remainder is compiled apart."""
    near = sorted(
        range(max(1, wanted * 2 // 3), wanted * 3 // 2 + 1), key=lambda n: abs(n - wanted)
    )
    return next((n for n in near if length % n == 0), wanted)


def _phases(region: Region, axis: Axis) -> dict[Op, int]:
    """Operations off the axis run before the loop of their phase, and those on it in that loop."""
    phases: dict[Op, int] = {}
    latest_pinned = 0

    def ready(value: Value) -> int:
        return phases[value.op] + (value.op in axis.links) if value.op in phases else 0

    for op in region.ops:
        sources = [axis.producer(op, k) for k in range(len(op.args))] if op in axis.links else []
        whole = [x for k, x in enumerate(operands(op)) if not sources or sources[k] is None]
        phases[op] = max([0, *map(ready, whole), *(phases[op] for op in sources if op)])
        if op.is_pinned:
            phases[op] = latest_pinned = max(phases[op], latest_pinned)
    return phases


class _Loop:
    """The operations of one phase, as a loop over blocks and a remainder."""

    def __init__(self, axis: Axis, ops: list[Op], env: Env, stored: set[Value]) -> None:
        self.axis, self.ops, self.env, self.stored = axis, ops, env, stored
        self.own = set(ops)

    def block(self, b: Builder, start: Value, size: int) -> list[Value]:
        axis, done = self.axis, dict[Op, Value]()

        def operand(op: Op, position: int) -> Value:
            source = axis.producer(op, position)
            # What an earlier loop made is made again if that is cheap, and so need not be stored.
            if source and (
                source in self.own or not (is_slow(source) or source.result in self.stored)
            ):
                return computed(source)
            whole = self.env.get(op.args[position], op.args[position])
            if (along := axis.links[op].operands.get(position)) is None:
                return whole
            starts = [start if k == along else constant(0, INDEX) for k in range(len(whole.shape))]
            sizes = tuple(size if k == along else n for k, n in enumerate(whole.shape))
            return b.emit("window", whole, *starts, sizes=sizes)

        def computed(op: Op) -> Value:
            if op not in done:
                args = [operand(op, k) for k in range(len(op.args))]
                b.source = op.source
                done[op] = on_slices(b, op, axis.links[op], args, size)
                if op.result in self.stored and not is_slow(op):
                    done[op] = b.emit("fence", done[op])
            return done[op]

        return list(map(computed, self.ops))

    def append(self, b: Builder, size: int) -> None:
        count, links = self.axis.length // size, self.axis.links
        reduced = [op for op in self.ops if links[op].result is None]
        stacked = [op for op in self.ops if links[op].result is not None]
        inner, start = b.nested(), Value(constant(0, INDEX).type, name="start")
        parts = dict(zip(self.ops, self.block(inner, start, size), strict=True))
        entries = [op.result.fresh() for op in reduced]
        nexts = [
            inner.emit(combining(op), x, parts[op]) for op, x in zip(reduced, entries, strict=True)
        ]
        rows = [parts[op] for op in stacked]
        starts = [
            b.full(op.result.type, identity_of(combining(op), op.result.dtype)) for op in reduced
        ]
        loop = Loop(
            args=[constant(0, INDEX), *starts],
            results=[
                *(x.fresh() for x in (start, *entries)),
                *(Value(row.type.with_shape((count, *row.shape))) for row in rows),
            ],
            regions=[
                inner.finish([start, *entries], [inner.emit("add", start, size), *nexts, *rows])
            ],
            carried=1 + len(entries),
            length=count,
            is_settled=True,
        )
        found = dict(zip([*reduced, *stacked], b.append(loop)[1:], strict=True))
        rest = self.axis.length - count * size
        tails = self.block(b, constant(count * size, INDEX), rest) if rest else [None] * len(found)
        for op, tail in zip(self.ops, tails, strict=True):
            value, along = found[op], links[op].result
            if along is None:
                value = b.emit(combining(op), value, tail) if tail else value
            else:
                shape = [count * size if k == along else n for k, n in enumerate(op.result.shape)]
                value = b.reshape(b.move_axis(value, 0, along), shape)
                value = b.emit("concat", value, tail, axis=along) if tail else value
            found[op] = value
        self.env |= {op.result: value for op, value in found.items()}


def _tiled(region: Region, axis: Axis, size: int) -> Region:
    b, env = Builder(), Env()
    by_phase: dict[int, list[Op]] = defaultdict(list)
    for op, phase in _phases(region, axis).items():
        by_phase[phase].append(op)
    reduced = (op.args[0] for op, link in axis.links.items() if link.result is None)
    stored = ranked(region.ops).intersection(reduced)
    for phase in sorted(by_phase):
        b.copy([op for op in by_phase[phase] if op not in axis.links], env)
        if ops := [op for op in by_phase[phase] if op in axis.links]:
            _Loop(axis, ops, env, stored).append(b, size)
    return pruned(b.finish(region.params, region.results, env))


def _fitted(context: Context, axis: Axis, wanted: int, choices: list[int]) -> int:
    """The nearest of the blocks that suit the axis at this size."""
    size = min(choices[1:], key=lambda n: max(n / wanted, wanted / n), default=0)
    became = f"blocks of {size}" if size else "no blocks"
    context.adjusted.append(f"an axis of {axis.length} takes {became} in place of {wanted}")
    return size


def _with_tiles(context: Context, region: Region, place: str) -> Region | None:
    """One axis of a region is tiled: the weightiest that is asked for."""
    region, chosen = pruned(region), None
    for axis in axes_of(region, place, context):
        row = max(x.size for op in axis.links for x in op.results) // axis.length
        largest = max(row, _LARGEST_BLOCK)
        fitting = (n for n in TILE.choices if _SMALLEST_BLOCK <= n * row <= largest)
        choices = [0, *(n for n in fitting if 2 * n <= axis.length)]
        known: Any = {
            "weight": axis.share**2,
            "at": next(iter(axis.links)),
            "traits": axis.traits(),
        }
        wanted = context.decide(TILE, axis.site, 0, choices=choices, **known)
        if wanted not in choices and context.is_carried:
            wanted = _fitted(context, axis, wanted, choices)
        if chosen is None and 0 < wanted < axis.length:
            chosen = axis, min(_block_size(axis.length, wanted), axis.length)
    if chosen is None:
        return None
    axis, size = chosen
    context.rewrote(
        TILED,
        next(iter(axis.links)),
        f"an axis of {axis.length}",
        f"blocks of {size}",
        site=axis.site,
    )
    return _tiled(region, axis, size)


def _run(region: Region, context: Context) -> Region | None:
    changed, on = each_region(region, partial(_with_tiles, context)), context.target
    region = changed or rewritten(region)
    total = estimate.work(region.ops, on) or 1.0
    for op in region.walk():
        if isinstance(op, Loop) and op.site and (op.length or 0) > 1 and op.unroll == 1:
            is_asked = context.settings.is_set(UNROLL.name, op.site)
            if context.target_for(op).is_kernel and not is_asked:
                continue
            choices = [
                n for n in UNROLL.choices if n == 1 or n * len(op.body.ops) <= _LARGEST_UNROLLED
            ]
            weight = estimate.work([op], on) / total
            op.unroll = context.decide(UNROLL, op.site, 1, choices=choices, weight=weight, at=op)
            changed = region if op.unroll != 1 else changed
    return changed


TILING = Pass(
    "tiling",
    "Blocks chains of operations, and unrolls loops.",
    _run,
    (TILE, UNROLL),
    is_phi_calculus=False,
)
