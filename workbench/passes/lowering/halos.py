"""Stencils: every shifted copy of an array is a slice of one buffer with a border around it.

XLA fuses a pad or a roll into its user as a test at each element, which ends vector instructions.
The loop carries the buffer, so a constant border is written once. The adjoint of a stencil is a sum
of pads, and gains most.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from workbench.calculus.rules import rule
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import users
from workbench.ir.builder import Builder, spans_of
from workbench.ir.constants import constant, uniform
from workbench.ir.nodes import INDEX, Loop, Op, Opaque, Region, Value
from workbench.loops.building import LoopBuilder, each_loop

HALO = switch("halo", "loop", "Read shifted arrays from one buffer with a border.", "layout")
BORDERED = rule("halo", "stencil", "each shift of x is a slice of one copy of x with a border")

_SMALLEST = 8
_VECTOR_BYTES = 32


class _Shift(NamedTuple):
    """`result` is `source`, with its first element at `offsets`, and `fill` or itself around it."""

    result: Value
    source: Value
    offsets: tuple[int, ...]
    fill: Value | None
    #: Another value whose elements it includes, and which is then zero.
    absorbed: Value | None = None


def _padding(op: Op | None) -> list[int] | None:
    """What a pad with a constant puts before its operand along each axis."""
    if not isinstance(op, Opaque) or op.primitive != "pad" or uniform(op.args[1]) is None:
        return None
    spans = op.params["padding_config"]
    return None if any(gap for *_, gap in spans) else [low for low, *_ in spans]


def _rolled(result: Value, parts: Sequence[tuple[Value, Sequence[int]]]) -> _Shift | None:
    """If these two parts, at these offsets, are the ends of one array in each other's places."""
    ops = [part.made_by("slice") for part, _ in parts]
    if not (ops[0] and ops[1]) or (x := ops[0].args[0]) is not ops[1].args[0]:
        return None
    axes = [k for k, n in enumerate(x.shape) if parts[0][0].shape[k] != n]
    if x.shape != result.shape or len(axes) != 1 or sum(p.size for p, _ in parts) != x.size:
        return None
    (axis,), spans = axes, [spans_of(op.params)[axes[0]] for op in ops if op]
    moves = [at[axis] - span.start for (_, at), span in zip(parts, spans, strict=True)]
    is_roll = abs(moves[0] - moves[1]) == x.shape[axis] == len(spans[0]) + len(spans[1])
    is_aligned = not any(n for _, at in parts for k, n in enumerate(at) if k != axis)
    if not is_roll or not is_aligned or {span.step for span in spans} != {1}:
        return None
    offset = min(moves, key=abs)
    return _Shift(result, x, tuple(offset * (k == axis) for k in range(len(x.shape))), None)


def _total(x: Value, used_by: Mapping[Value, list[Op]], results: Sequence[Value]) -> Value:
    """The sum that `x` is a term of, and that is all that it is used for."""
    while len(own := used_by[x]) == 1 and own[0].kind == "add" and x not in results:
        x = own[0].result
    return x


def _concatenated(op: Op) -> _Shift | None:
    axis, at, parts = op.params["axis"], 0, []
    for part in op.args:
        parts.append((part, [at * (k == axis) for k in range(len(part.shape))]))
        at += part.shape[axis]
    main, offsets = max(parts, key=lambda each: each[0].size)
    fills = {uniform(part) for part in op.args if part is not main}
    if len(fills) == 1 and None not in fills and op.args.count(main) == 1:
        return _Shift(op.result, main, tuple(offsets), constant(fills.pop()))
    return _rolled(op.result, parts) if len(parts) == 2 else None


def _overwritten(large: Sequence[Op]) -> Iterator[_Shift]:
    """XLA would store each slice of an array whose interior is then set. One copy will do."""
    updated = {
        op.args[0] for op in large if op.kind == "update" and 2 * op.args[1].size > op.result.size
    }
    for op in large:
        if op.kind == "slice" and op.args[0] in updated and set(op.params["strides"]) == {1}:
            offsets = tuple(-start for start in op.params["starts"])
            yield _Shift(op.result, op.args[0], offsets, constant(0, op.result.dtype))


def _shifts(body: Region) -> Iterator[_Shift]:
    large = [op for op in body.ops if len(op.results) == 1 and op.result.size >= _SMALLEST]
    pads, used_by = {op: at for op in large if (at := _padding(op))}, users(body.ops)
    yield from filter(None, (_concatenated(op) for op in large if op.kind == "concat"))
    yield from _overwritten(large)
    while pads:
        at = pads.pop(op := next(iter(pads)))
        total = _total(op.result, used_by, body.results)
        # The cotangent of a roll is the sum of two pads.
        for other in pads if uniform(op.args[1]) == 0 else ():
            is_beside = _total(other.result, used_by, body.results) is total
            is_alike = uniform(other.args[1]) == 0 and other.result.type == op.result.type
            parts = [(op.args[0], at), (other.args[0], pads[other])]
            if is_beside and is_alike and (roll := _rolled(op.result, parts)):
                del pads[other]
                yield roll._replace(absorbed=other.result)
                break
        else:
            yield _Shift(op.result, op.args[0], tuple(at), constant(uniform(op.args[1])))


def _is_near(shift: _Shift) -> bool:
    """Whether it moves its source by little, so that the border is thin."""
    spans = zip(shift.offsets, shift.source.shape, shift.result.shape, strict=True)
    return all(n and 4 * max(abs(at), abs(m - n)) <= n for at, n, m in spans)


def _written(b: Builder, buffer: Value, x: Value, starts: Sequence[int]) -> Value:
    return b.emit("update", buffer, x, *(constant(k, INDEX) for k in starts))


def _read_from_one(new_loop: LoopBuilder, x: Value, shifts: Sequence[_Shift]) -> Value:
    """Give `shifts` of `x` their slices of a new variable, and return its next value."""
    b, axes, fill = new_loop.body, range(len(x.shape)), shifts[0].fill
    before = [max(0, *(s.offsets[k] for s in shifts)) for k in axes]
    after = [max(0, *(s.result.shape[k] - s.offsets[k] - x.shape[k] for s in shifts)) for k in axes]
    # A store that straddles two lines of the cache can take twice as long.
    unit = _VECTOR_BYTES // x.dtype.itemsize
    inner = [*before[:-1], before[-1] + -before[-1] % unit]
    shape = [sum(each) for each in zip(inner, x.shape, after, strict=True)]
    shape[-1] += -shape[-1] % unit
    start = new_loop.outer.broadcast(fill or constant(0, x.dtype), shape)
    buffer = _written(b, new_loop.carry(start, "bordered"), x, inner)
    for k, n in enumerate(x.shape if fill is None else ()):
        for first, width, move in ((n - before[k], before[k], -before[k]), (0, after[k], n)):
            if width:
                edge = b.rows(x, first, first + width, axis=k)
                buffer = _written(b, buffer, edge, [inner[j] + move * (j == k) for j in axes])
    # A variable that is read only from its copy can be overwritten in place.
    is_variable = any(shifts[0].source is carry.entry for carry in new_loop.model.carries)
    is_whole = not any(shift.result.made_by("slice") for shift in shifts)
    itself = _Shift(shifts[0].source, shifts[0].source, (0,) * len(x.shape), fill)
    for shift in [*shifts, *[itself] * (is_variable and is_whole)]:
        firsts = (low - at for low, at in zip(inner, shift.offsets, strict=True))
        spans = [range(k, k + n) for k, n in zip(firsts, shift.result.shape, strict=True)]
        new_loop.env[shift.result] = b.sliced(buffer, spans)
    return buffer


def _bordered(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    groups: dict[tuple[Value, Value | None], list[_Shift]] = {}
    for shift in filter(_is_near, _shifts(loop.body)):
        groups.setdefault((shift.source, shift.fill), []).append(shift)
    if not groups or not context.approve(HALO, loop, None):
        return None
    new_loop, buffers = LoopBuilder(b, loop), []
    new_loop.keep(loop.carries)
    absorbed = (s.absorbed for own in groups.values() for s in own if s.absorbed)
    new_loop.env |= {x: new_loop.body.full(x.type, 0) for x in absorbed}
    first = {s.result: key for key, own in groups.items() for s in own}
    for op in loop.body.ops:
        if op.results and op.results[0] in new_loop.env:
            continue
        if op.results and (key := first.get(op.results[0])):
            new_loop.body.source = op.source
            buffers.append(_read_from_one(new_loop, new_loop.env.get(key[0], key[0]), groups[key]))
        else:
            new_loop.body.copy([op], new_loop.env)
    results = new_loop.compute(loop.body.results)
    exits, arrays = new_loop.finish([*results[: loop.carried], *buffers], results[loop.carried :])
    context.did(loop, "its shifted arrays are read from one buffer, with no copies")
    count = sum(map(len, groups.values()))
    context.rewrote(BORDERED, loop, f"shifted copies: {count}", f"buffers: {len(buffers)}")
    return [*exits[: loop.carried], *arrays]


HALOS = Pass(
    "halos",
    "Reads a stencil from a buffer with a border.",
    lambda region, context: each_loop(region, partial(_bordered, context)),
    (HALO,),
)
