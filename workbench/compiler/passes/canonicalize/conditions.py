"""Conditions under which the elements of a value matter, followed from results back to operands."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench import compat
from workbench.compiler.analysis.axes import arrival
from workbench.compiler.frontend.jaxprs import capture, trace_into
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import BOOL, Op, Opaque, Region, Shape, Value
from workbench.compiler.ir.table import (
    TABLE,
    definition,
    following_axis,
    is_elementwise,
    is_extreme,
    positions,
)

_ALWAYS = constant(True, BOOL)


class _View(NamedTuple):
    """A step on the way back to a value, and the shape that the condition has after it."""

    kind: str
    shape: Shape
    #: The axes of a transpose; or an operation and the position of its operand.
    detail: Any = None


class Condition(NamedTuple):
    """`test` is `wanted`, as seen through `views`."""

    test: Value
    wanted: bool
    views: tuple[_View, ...] = ()

    @classmethod
    def on(cls, test: Value, wanted: bool) -> "Condition":
        negation = test.made_by("not")
        return cls(negation.args[0], not wanted) if negation else cls(test, wanted)

    @classmethod
    def picked_by(cls, op: Op, position: int) -> "Condition | None":
        """That an element is read by a gather or a slice, or is the extreme one."""
        entry, operand = definition(op), op.args[position]
        if is_extreme(op):
            shape = operand.shape if entry.combines else op.result.shape
            return cls(_ALWAYS, True, (_View("wins", shape, (op, position)),))
        is_read = (entry.moves or entry.kind == "gather") and position == 0
        if is_read and (entry.kind in ("gather", "take") or op.result.size < operand.size):
            return cls(_ALWAYS, True, (_View("read", operand.shape, (op, 0)),))
        return None

    @property
    def is_picked(self) -> bool:
        return self.test is _ALWAYS

    @property
    def shape(self) -> Shape:
        return self.views[-1].shape if self.views else self.test.shape

    def _seen(self, kind: str, shape: Shape, detail: Any = None) -> "Condition":
        """Two ways to the same place should give equal conditions, so needless steps go."""
        if kind == "reshape" and self.views and self.views[-1].kind == kind:
            return self._replace(views=self.views[:-1])._seen(kind, shape)
        if detail is None and shape == self.shape:
            return self
        return self._replace(views=(*self.views, _View(kind, shape, detail)))

    def narrowed(self, shape: Shape) -> "Condition":
        """For an operand that is broadcast: it matters if any element that it feeds does."""
        return self._seen("any", tuple(map(min, self.shape, shape)) if shape else ())

    def through(self, op: Op, position: int) -> "Condition":
        """The condition on an operand, from that on the result. It may still need narrowing."""
        if not self.shape or is_elementwise(op) or op.kind == "broadcast":
            return self
        shape = op.args[position].shape
        if isinstance(op, Opaque) and op.is_pointwise:
            narrow = self.narrowed(shape if len(shape) == len(self.shape) else ())
            return self if shape == op.result.shape else narrow
        axes = _axes(op, position)
        varying = [k for k, n in enumerate(self.shape) if n > 1]
        if not axes.keys() >= set(varying):
            if op.kind == "reshape":
                return self._seen("broadcast", op.result.shape)._seen("reshape", shape)
            if position in positions(definition(op).linear, len(op.args)):
                return self._seen("read", shape, (op, position))
        if not (kept := [k for k in varying if k in axes]):
            return self._seen("any", ())
        found = self.narrowed(tuple(n if k in kept else 1 for k, n in enumerate(self.shape)))
        if (order := sorted(kept, key=axes.__getitem__)) != kept:
            order += [k for k in range(len(self.shape)) if k not in kept]
            found = found._seen("transpose", tuple(found.shape[k] for k in order), tuple(order))
        own = {axes[k] for k in kept}
        return found._seen("reshape", tuple(n if k in own else 1 for k, n in enumerate(shape)))

    def built(self, b: Builder, env: Env) -> Value:
        x = env.get(self.test, self.test)
        x = x if self.wanted else b.emit("not", x)
        for kind, shape, detail in self.views:
            if kind == "any":
                axes = tuple(k for k, n in enumerate(x.shape) if not shape or shape[k] != n)
                x = b.reshape(_anywhere(b, x, axes), shape)
            elif kind == "transpose":
                x = b.emit("transpose", x, axes=detail)
            elif kind in ("read", "wins"):
                op, position = detail
                args = [env.get(arg, arg) for arg in op.args]
                x = (
                    _read(b, x, op, args, position)
                    if kind == "read"
                    else _wins(b, op, args, position)
                )
            else:
                x = b.broadcast(x, shape) if kind == "broadcast" else b.reshape(x, shape)
        return x


def _axes(op: Op, position: int) -> dict[int, int]:
    """For each axis of the result that `op` keeps apart, the operand's."""
    long = [k for k, n in enumerate(op.args[position].shape) if n > 1]
    if definition(op).kind != "custom_linear_solve":
        follow = partial(following_axis, op)
        if isinstance(op, Opaque) and op.body is not None:
            follow = partial(_followed, _captured(op.body, len(op.args)))
        found = {follow(position, k): k for k in long}
        return {out: k for out, k in found.items() if out is not None}
    # A solve keeps apart what the product with its matrix does. That takes the first operands.
    jaxpr, count = op.params["jaxprs"].matvec, op.params["const_lengths"].matvec + 1
    is_side = position == len(op.args) - 1
    if len(op.results) > 1 or (position >= count - 1 and not is_side):
        return {}
    product = _captured(jaxpr, count)
    apart = [k for k in range(len(op.result.shape)) if _followed(product, -1, k) == k]
    found = {_followed(product, -1 if is_side else position, k): k for k in long}
    return {out: found[out] for out in apart if out in found}


def _captured(jaxpr: Any, count: int) -> Region:
    return capture("f", jaxpr, [None] * count, [False] * count).body


def _followed(region: Region, position: int, axis: int) -> int | None:
    """Where an axis of a parameter goes in the result, if no operation mixes along it."""
    axes: dict[Value, int] = {region.params[position]: axis}
    for op in region.ops:
        if not axes.keys().isdisjoint(operands(op)):
            if (out := arrival(op, axes)) is None:
                return None
            axes[op.result] = out
    return axes.get(region.results[0])


def _wins(b: Builder, op: Op, args: list[Value], position: int) -> Value:
    result, entry = b.emit(op.kind, *args, **op.params), definition(op)
    if entry.combines:
        axes, entry = op.params["axes"], TABLE[entry.combines]
        result = b.reshape(result, [1 if k in axes else n for k, n in enumerate(args[0].shape)])
    assert entry.passes_over is not None
    return b.emit("not", b.emit(entry.passes_over, args[position], result))


def _anywhere(b: Builder, flags: Value, axes: Shape) -> Value:
    """A constant may hold somewhere in every row, as a causal mask does, and so guard nothing."""
    found = b.emit("any", flags, axes=axes)
    is_known = flags.is_const and compat.is_readable(flags.const)
    return b.full(found.type, True) if is_known and np.any(flags.const, axes).all() else found


def _read(b: Builder, taken: Value, op: Op, args: list[Value], position: int) -> Value:
    """The elements of an operand that a linear operation sends to where `taken` holds."""
    params, result = [Value(arg.type) for arg in op.args], Value(op.result.type)
    run = as_function([replace(op, args=params, results=[result])], params, [result])
    known = [k for k, arg in enumerate(args) if not arg.type.is_float]

    def pulled(taken: jax.Array, *indices: jax.Array) -> list[jax.Array]:
        given = [jnp.zeros(x.shape, x.dtype) for x in args]
        for k, index in zip(known, indices, strict=True):
            given[k] = index

        def of_operand(x: jax.Array) -> Any:
            return run(*given[:position], x, *given[position + 1 :])[0]

        weights = jnp.broadcast_to(taken, result.shape).astype(result.dtype)
        return [jax.vjp(of_operand, given[position])[1](weights)[0] != 0]

    return trace_into(b, pulled, [taken, *(args[k] for k in known)])[0]
