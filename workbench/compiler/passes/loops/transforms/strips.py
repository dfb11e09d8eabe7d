"""Strip mining: a loop as one over strips of its iterations, and a shorter one for the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.compiler.ir.builder import Builder, unbroadcast
from workbench.compiler.ir.nodes import Loop, Value
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fronts import is_outer_product

#: It appends what stands for a strip's loop, and returns the results.
Strip = Callable[[Builder, Loop], Sequence[Value]]


def _shortened(b: Builder, loop: Loop, args: Sequence[Value], length: int) -> Loop:
    new_loop, given = LoopBuilder(b.nested(), replace(loop, length=length)), iter(args)
    new_loop.keep(loop.carries, lambda _: next(given))
    results = new_loop.compute(loop.body.results)
    new_loop.finish(results[: loop.carried], results[loop.carried :])
    return new_loop.built()


def _strip_of(outer: LoopBuilder, array: Value, size: int) -> Value:
    """A table that is made from single rows and columns is made again for each strip."""
    b, count, x = outer.outer, outer.model.length or 0, unbroadcast(array)
    if x.shape and x.shape[0] > 1:
        if x.op is not None and math.prod(x.shape[1:2]) > 1 and is_outer_product(x):
            parts = (_strip_of(outer, arg, size) if arg.shape else arg for arg in x.op.args)
            x = outer.body.emit(x.op.kind, *parts, **x.op.params)
        else:
            x = outer.read(b.reshape(b.rows(x, 0, count * size), (count, size, *x.shape[1:])))
    return outer.body.broadcast(x, (size, *array.shape[1:]))


def in_strips(b: Builder, loop: Loop, size: int, strip: Strip) -> list[Value]:
    """The results of a loop of known length, which must be at least `size`."""
    (count, rest), carried = divmod(loop.length or 0, size), loop.carried
    arrays, whole = loop.args[carried:], count * size

    def strips(state: Sequence[Value]) -> list[Value]:
        outer = LoopBuilder(b, replace(loop, length=count))
        args = [outer.carry(x, c.entry.name) for x, c in zip(state, loop.carries, strict=True)]
        for entry, carry in zip(args, loop.carries, strict=True):
            entry.active = carry.entry.active
        args += [_strip_of(outer, x, size) for x in arrays]
        results = strip(outer.body, _shortened(outer.body, loop, args, size))
        exits, stacks = outer.finish(results[:carried], results[carried:])
        return [*exits, *(b.reshape(x, (whole, *x.shape[2:])) for x in stacks)]

    def remainder(state: Sequence[Value]) -> Sequence[Value]:
        args = [*state, *(b.rows(x, whole, whole + rest) for x in arrays)]
        return strip(b, _shortened(b, loop, args, rest))

    state, outputs, order = loop.args[:carried], [], -1 if loop.reverse else 1
    for part in [strips, remainder][: 1 + bool(rest)][::order]:
        results = list(part(state))
        state = results[:carried]
        outputs.append(results[carried:])
    return [*state, *(b.emit("concat", *x, axis=0) for x in zip(*outputs[::order], strict=True))]
