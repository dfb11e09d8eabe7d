"""Holding a loop's small arrays as scalars, so that their zeros and ones fold away."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.coarsening.loops.dead import without_dead_state
from workbench.coarsening.loops.draft import Draft, each_loop
from workbench.ir.analysis import inputs_of
from workbench.ir.builder import Builder, Env
from workbench.ir.constants import constant, foldable, uniform
from workbench.ir.folds import sliced
from workbench.ir.names import is_users
from workbench.ir.nodes import Loop, Op, Opaque, Region, Value
from workbench.ir.ops import SPECS, is_elementwise, linear_operands, subscripts_of
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

SCALARS = switch("scalars", "loop", "Hold the loop's small arrays as separate scalars.")
SCALARISED = rule(
    "scalars", "small arrays as scalars", "a small array is its elements, with 0·x = 0 and 1·x = x"
)

#: No larger array is taken apart, whatever the config says.
_LARGEST = 64
_MOST_UNFUSED = 200
_LARGEST_BY_DEFAULT = 16
_MOST_OPERATIONS = 1500
#: More would take XLA over a few seconds to compile.
_MOST_TO_SAVE_CALLS = 400
#: In multiply-adds: that of two 2×2 matrices.
_LARGEST_DENSE = 8
#: The operations on small arrays that JAX 0.10 still fuses, with their derivative.
_FUSED_AS_IT_IS = 8
_FOLDED = {"sum": "add", "any": "or", "all": "and"}

Elements = np.ndarray
"""An array of scalar values."""


def _filled(shape: Sequence[int], values: Any) -> Elements:
    elements = np.empty(math.prod(shape), object)
    elements[:] = list(values)
    return elements.reshape(shape)


def _can_split(op: Op) -> bool:
    if op.regions or not all(
        0 < x.size <= _LARGEST and x.type.is_plain for x in (*op.args, *op.results)
    ):
        return False
    if is_elementwise(op) or op.kind in (*_FOLDED, "dot"):
        return True
    linear = linear_operands(op)
    fixed = all(foldable(arg) for k, arg in enumerate(op.args) if k not in linear)
    return bool(linear) and fixed and (op.kind in SPECS or op.result.type.is_float)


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
            return self.b.reshape(sliced(self.b, array, [range(k, k + 1) for k in index]), ())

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
        if op.kind in _FOLDED:
            return self._reduced(_FOLDED[op.kind], args[0], op.params["axes"])
        if op.kind == "dot":
            return self._dot(op, *args)
        if isinstance(op, Opaque):
            return self._linear(op, args)
        fold, linear = SPECS[op.kind].fold, linear_operands(op)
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
        at = [
            np.zeros(arg.shape, arg.dtype) if k in op.linear else arg.const
            for k, arg in enumerate(op.args)
        ]
        with compat.outside_any_trace():
            offset, blocks = jax.device_get(
                _jacobian_function(op.identity, op.linear, _Ignored(op.apply))(*at)
            )
        matrix = np.concatenate([block.reshape(offset.size, -1) for block in blocks], axis=1)
        inputs = np.concatenate([args[k].ravel() for k in op.linear])

        def element(start: Any, row: np.ndarray) -> Value:
            terms = (self.b.emit("mul", constant(row[k]), inputs[k]) for k in np.flatnonzero(row))
            return reduce(partial(self.b.emit, "add"), terms, constant(start))

        return _filled(offset.shape, map(element, offset.flat, matrix))


def _is_listed(x: Value) -> bool:
    """Whether it is a constant or was written element by element, and so is likely to be sparse."""
    while op := x.made_by("mul", "add", "reshape", "transpose", "convert"):
        x = max(op.args, key=lambda arg: arg.size)
    return foldable(x) or x.made_by("concat") is not None


def _objection(loop: Loop, context: Context) -> str | None:
    ops = loop.body.ops
    largest = max(x.size for op in ops for x in (*op.results, *loop.body.params))
    if largest > _LARGEST_BY_DEFAULT:
        return f"it works on arrays of {largest} elements"
    if any(
        op.regions or (not _can_split(op) and any(x.size > 1 for x in op.args))
        for op in ops
        if op.kind != "window"
    ):
        return "part of its body needs whole arrays"
    arithmetic = [op for op in ops if op.kind == "dot" or is_elementwise(op)]
    count = sum(cost.multiply_adds(op) if op.kind == "dot" else op.result.size for op in arithmetic)
    dots, fuses = [op for op in ops if op.kind == "dot"], cost.machine(context.backend).fuses_loops
    # XLA calls a library for such a product, and then runs the whole loop a kernel at a time.
    if fuses and count <= _MOST_TO_SAVE_CALLS and any(map(cost.is_library_call, dots)):
        return None
    # Wide operations already use vector instructions, which scalars would give up.
    if count > min(_MOST_OPERATIONS, max(48, 6 * len(arithmetic))):
        return f"its {len(arithmetic)} operations would become {count}"
    if not fuses and dots and len(arithmetic) <= _FUSED_AS_IT_IS:
        return "it is small enough to be fused into one kernel as it is, and would then not be"
    if any(
        cost.multiply_adds(x) > _LARGEST_DENSE and not any(map(_is_listed, x.args)) for x in dots
    ):
        return "its products have no zeros or ones to fold away"
    if count > _MOST_UNFUSED and not fuses:
        return f"its {count} operations on scalars would not be fused into one kernel"
    return None


def _scalarised(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    small = [c for c in loop.carries if 0 < c.entry.size <= _LARGEST and c.entry.type.is_plain]
    arrays = any(c.entry.shape for c in small) or any(
        op.kind in ("dot", "sum") and _can_split(op) for op in loop.body.ops
    )
    if not arrays or not loop.body.ops or not any(result.active for result in loop.results):
        return None
    if not context.approve(SCALARS, loop, _objection(loop, context)):
        return None
    draft, outer = Draft(b, loop), _Splitter(b)
    own = {*loop.body.params, *(result for op in loop.body.ops for result in op.results)}
    inner = _Splitter(draft.body, outer, own)
    for carry in loop.carries:
        if carry in small:
            inits = outer.elements(carry.init)
            names = (
                "_".join([carry.entry.name or "state", *map(str, k)])
                for k in np.ndindex(inits.shape)
            )
            inner.split[carry.entry] = _filled(inits.shape, map(draft.carry, inits.flat, names))
        else:
            inner.whole[carry.entry] = draft.carry(carry.init, carry.entry.name)
    inner.whole |= {row: draft.read(array, row.name) for array, row in loop.reads}
    for op in loop.body.ops:
        inner.apply(op)
    nexts = [
        x
        for c in loop.carries
        for x in (inner.elements(c.next).flat if c in small else [inner.joined(c.next)])
    ]
    exits, stacked = draft.finish(nexts, [inner.joined(row) for _, row in loop.writes])
    remaining = iter(exits)
    results = [
        outer.put_together(_filled(c.exit.shape, (next(remaining) for _ in range(c.exit.size))))
        if c in small
        else next(remaining)
        for c in loop.carries
    ]
    context.did(loop, "its small arrays are held as scalars")
    before = f"{len(loop.body.ops)} operations on arrays"
    context.rewrote(
        SCALARISED, loop, before, f"{len(draft.body.ops)} operations on {len(exits)} scalars"
    )
    return [*results, *stacked]


def _run(region: Region, context: Context) -> Region | None:
    split = each_loop(region, partial(_scalarised, context))
    return None if split is None else without_dead_state(split, context)


SCALARISATION = Pass("scalars", "Holds a loop's small arrays as scalars.", _run, (SCALARS,))
