"""Holding a loop's small arrays as scalars, so that their zeros and ones fold away."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.calculus.rules import rule
from workbench.cost import estimate
from workbench.cost.estimate import Estimate
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import inputs_of
from workbench.ir.builder import Builder, Env
from workbench.ir.constants import constant, foldable, uniform
from workbench.ir.names import is_users
from workbench.ir.nodes import Carry, Loop, Op, Opaque, Region, Value
from workbench.ir.table import (
    TABLE,
    Derivative,
    definition,
    is_elementwise,
    is_native,
    linear_operands,
)
from workbench.loops.building import LoopBuilder, each_loop
from workbench.ops.reductions import subscripts_of
from workbench.passes.loops.dead import without_dead_state
from workbench.passes.strategies.base import looped

SCALARS = switch("scalars", "loop", "Hold the loop's small arrays as separate scalars.")
SCALARISED = rule(
    "scalars", "small arrays as scalars", "a small array is its elements, with 0·x = 0 and 1·x = x"
)

#: No larger array is taken apart, whatever the config says.
_LARGEST = 64
#: XLA would take over a few seconds to compile more scalar operations.
_MOST_OPERATIONS = 1500

Elements = np.ndarray
"""An array of scalar values."""


def _filled(shape: Sequence[int], values: Any) -> Elements:
    elements = np.empty(math.prod(shape), object)
    elements[:] = list(values)
    return elements.reshape(shape)


def _adds_up(op: Op) -> str | None:
    """What joins the terms of a reduction whose derivative is the same in any order."""
    entry = definition(op)
    return None if entry.slopes is Derivative.BY_JAX else entry.combines


def _can_split(op: Op) -> bool:
    if op.regions or not all(
        0 < x.size <= _LARGEST and x.type.is_plain for x in (*op.args, *op.results)
    ):
        return False
    if is_elementwise(op) or op.kind == "dot" or _adds_up(op):
        return True
    linear = linear_operands(op)
    fixed = all(foldable(arg) for k, arg in enumerate(op.args) if k not in linear)
    return bool(linear) and fixed and (is_native(op) or op.result.type.is_float)


@lru_cache(maxsize=256)
def _jacobian_function(identity: Any, linear: tuple[int, ...], apply: "_Ignored") -> Any:
    def both(*args: Any) -> Any:
        def run(*own: Any) -> Any:
            return apply.function(*own)[0]

        return run(*args), jax.jacfwd(run, linear)(*args)

    return jax.jit(both)


class _Ignored:
    """An argument that is no part of a cache's key."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class _Splitter:
    """Appends scalar operations to a builder. Values from elsewhere are split by `outer`."""

    def __init__(self, b: Builder, outer: "_Splitter | None" = None, own: Any = ()) -> None:
        self.b, self.outer, self.own = b, outer, own
        self.split: dict[Value, Elements] = {}
        self.whole: Env = {}

    def elements(self, value: Value, depth: int = 6) -> Elements:
        if value not in self.split:
            if self.outer is not None and value not in self.own:
                return self.outer.elements(value)
            op = value.op
            # A matrix assembled before the loop has zeros and ones worth finding too.
            assembled = (
                op is not None and value.shape and (op.kind == "select" or linear_operands(op))
            )
            if self.outer is None and op is not None and assembled and depth and _can_split(op):
                self.apply(op, depth - 1)
            else:
                self.split[value] = self.taken_apart(self.whole.get(value, value))
        return self.split[value]

    def taken_apart(self, array: Value) -> Elements:
        def element(index: tuple[int, ...]) -> Value:
            return self.b.reshape(self.b.sliced(array, [range(k, k + 1) for k in index]), ())

        return _filled(array.shape, map(element, np.ndindex(array.shape)))

    def joined(self, value: Value) -> Value:
        if value not in self.whole and value in self.split:
            self.whole[value] = self.put_together(self.split[value])
        return self.whole.get(value, value)

    def put_together(self, elements: Elements) -> Value:
        return self.b.reshape(self.b.stack(list(elements.flat)), elements.shape)

    def apply(self, op: Op, depth: int = 6) -> None:
        self.b.source = op.source or self.b.source
        if not _can_split(op):
            self.whole |= self.b.copy([op], {x: self.joined(x) for x in inputs_of([op])})
            return
        result = self._computed(op, [self.elements(arg, depth) for arg in op.args])
        self.split[op.result] = result = np.asarray(result, object).reshape(op.result.shape)
        for index, element in zip(np.ndindex(result.shape), result.flat, strict=True):
            if element.name is None and is_users(op.result.name) and not element.is_const:
                element.name = "_".join(map(str, [op.result.name, *index]))

    def _computed(self, op: Op, args: list[Elements]) -> Any:
        b = self.b
        if is_elementwise(op):
            # Only a zero that was an element of an array is structural.
            with b.folding_zeros(not any(uniform(arg) == 0 for arg in op.args)):
                return np.frompyfunc(lambda *xs: b.emit(op.kind, *xs, **op.params), len(args), 1)(
                    *args
                )
        if kind := _adds_up(op):
            return self._reduced(kind, args[0], op.params["axes"])
        if op.kind == "dot":
            return self._dot(op, *args)
        if isinstance(op, Opaque):
            return self._linear(op, args)
        fold, linear = TABLE[op.kind].fold, linear_operands(op)
        assert fold is not None
        return fold(
            *(x if k in linear else op.args[k].const for k, x in enumerate(args)), **op.params
        )

    def _reduced(self, kind: str, x: Elements, axes: Sequence[int]) -> Elements:
        x = np.moveaxis(x, axes, range(len(axes)))
        columns = x.reshape(math.prod(x.shape[: len(axes)]), -1).T
        return _filled(
            x.shape[len(axes) :], (reduce(partial(self.b.emit, kind), column) for column in columns)
        )

    def _dot(self, op: Op, x: Elements, y: Elements) -> Elements:
        left, right, out = subscripts_of(op)
        order = [*(index for index in left if index not in out), *out]

        def aligned(side: Elements, own: list[int]) -> Elements:
            side = side.transpose([own.index(index) for index in order if index in own])
            return side[tuple(slice(None) if index in own else None for index in order)]

        with self.b.folding_zeros():
            products = np.frompyfunc(partial(self.b.emit, "mul"), 2, 1)(
                aligned(x, left), aligned(y, right)
            )
        return self._reduced("add", np.asarray(products, object), range(len(order) - len(out)))

    def _linear(self, op: Opaque, args: list[Elements]) -> Elements:
        """JAX gives the matrix of a linear primitive, which is mostly zeros."""
        linear = linear_operands(op)
        at = [
            np.zeros(arg.shape, arg.dtype) if k in linear else arg.const
            for k, arg in enumerate(op.args)
        ]
        with compat.outside_any_trace():
            offset, blocks = jax.device_get(
                _jacobian_function(op.identity, linear, _Ignored(op.apply))(*at)
            )
        matrix = np.concatenate([block.reshape(offset.size, -1) for block in blocks], axis=1)
        inputs = np.concatenate([args[k].ravel() for k in linear])

        def element(start: Any, row: np.ndarray) -> Value:
            terms = (self.b.emit("mul", constant(row[k]), inputs[k]) for k in np.flatnonzero(row))
            return reduce(partial(self.b.emit, "add"), terms, constant(start))

        return _filled(offset.shape, map(element, offset.flat, matrix))


def _operations(loop: Loop) -> float:
    """How many the body would have, if no zero folded."""
    arithmetic = (op for op in loop.body.ops if op.kind == "dot" or is_elementwise(op))
    return sum(definition(op).units(op) for op in arithmetic if _can_split(op))


def _scalarised(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    small = [c for c in loop.carries if 0 < c.entry.size <= _LARGEST and c.entry.type.is_plain]
    arrays = any(c.entry.shape for c in small) or any(
        op.kind in ("dot", "sum") and _can_split(op) for op in loop.body.ops
    )
    if not arrays or not loop.body.ops or not any(result.active for result in loop.results):
        return None
    if (SCALARS.name, loop.site) in context.applied:
        return None
    # How many zeros fold away is known only by trying. What is not used is pruned.
    old, built = looped(loop, context, b.ops), None
    if (count := _operations(loop)) > _MOST_OPERATIONS:
        doubt = f"it would take up to {count:,} operations on scalars"
        new = Estimate(count * context.target.flop * estimate.trips(loop), doubt=doubt)
    elif count * context.target.compiling > old.seconds:
        new = Estimate(count * context.target.compiling)
    else:
        built = _split(b, loop, small)
        new = looped(built[0], context, b.ops)
    if not context.weigh(SCALARS, loop, old, new):
        return None
    split, results = built or _split(b, loop, small)
    context.did(loop, "its small arrays are held as scalars")
    after = f"{len(split.body.ops)} operations on {split.carried} scalars"
    context.rewrote(SCALARISED, loop, f"{len(loop.body.ops)} operations on arrays", after)
    return results


def _split(b: Builder, loop: Loop, small: list[Carry]) -> tuple[Loop, list[Value]]:
    """Append the loop with these carries as scalars. Returns it, and the old loop's results."""
    new_loop, outer = LoopBuilder(b, loop), _Splitter(b)
    own = {*loop.body.params, *(result for op in loop.body.ops for result in op.results)}
    inner = _Splitter(new_loop.body, outer, own)
    for carry in loop.carries:
        if carry in small:
            inits = outer.elements(carry.init)
            names = (
                "_".join([carry.entry.name or "state", *map(str, k)])
                for k in np.ndindex(inits.shape)
            )
            inner.split[carry.entry] = _filled(inits.shape, map(new_loop.carry, inits.flat, names))
        else:
            inner.whole[carry.entry] = new_loop.carry(carry.init, carry.entry.name)
    inner.whole |= {row: new_loop.read(array, row.name) for array, row in loop.reads}
    for op in loop.body.ops:
        inner.apply(op)
    nexts = [
        x
        for c in loop.carries
        for x in (inner.elements(c.next).flat if c in small else [inner.joined(c.next)])
    ]
    exits, stacked = new_loop.finish(nexts, [inner.joined(row) for _, row in loop.writes])
    remaining, split = iter(exits), new_loop.built()
    results = [
        outer.put_together(_filled(c.exit.shape, (next(remaining) for _ in range(c.exit.size))))
        if c in small
        else next(remaining)
        for c in loop.carries
    ]
    return split, [*results, *stacked]


def _run(region: Region, context: Context) -> Region | None:
    split = each_loop(region, partial(_scalarised, context))
    return None if split is None else without_dead_state(split, context)


SCALARISATION = Pass("scalars", "Holds a loop's small arrays as scalars.", _run, (SCALARS,))
