"""A program as it was captured, in operations that other systems can spell.

None of the compiler's passes runs. Constants are folded, repeated operations are shared, and dead
code is dropped, as a person who ported the program would do. All of that favours the rival.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from workbench import compat
from workbench.api.subject import Subject
from workbench.compiler.frontend.jaxprs import Reader, trace_into
from workbench.compiler.frontend.primitives import type_of
from workbench.compiler.ir.builder import Builder, rewritten
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition
from workbench.experiments.rivals import indexing, whole_calls


class Unsupported(Exception):
    """Why a program cannot be translated. It is a clause."""


@dataclass(frozen=True)
class Portable:
    """It can be pickled. Beside the native operations it has `put`, and primitives as kinds."""

    body: Region
    inputs: list[np.ndarray]
    #: The inputs by which the first result is differentiated, in the gradient's order.
    varied: list[int]


def portable(subject: Subject, calls: Collection[str]) -> Portable:
    """The `calls` stay whole."""
    if not subject.is_traceable:
        raise Unsupported("the function cannot be traced")
    traced, argnums = subject.traced, subject.pure.argnums
    active = traced.active(subject.positions)
    types = map(type_of, traced.jaxpr.in_avals)
    params = [Value(type, active=flag) for type, flag in zip(types, active, strict=True)]
    builder = Builder()
    body = pruned(builder.finish(params, _Reader(builder, calls).read(traced.jaxpr, params)))
    _check_types(body)
    body = pruned(rewritten(body, lambda b, op: _lowered(b, op, calls)))
    body = pruned(rewritten(body, indexing.with_rows))
    mark_activity(body)
    for value in (x for op in body.walk() for x in op.args if x.is_const and not foldable(x)):
        value.const = np.asarray(value.const)
    order = np.ravel(() if argnums is None else argnums) % max(len(subject.args), 1)
    return Portable(
        body,
        [np.array(x, y.dtype) for x, y in zip(traced.inputs(*subject.staged), params, strict=True)],
        [k for own in order for k, x in enumerate(traced.positions) if x == own and active[k]],
    )


def operations_run(region: Region) -> float:
    """In one call. There is no knowing it of a while loop, which counts as infinite."""

    def count(op: Op) -> float:
        inside = sum(map(operations_run, op.regions)) or 1
        if isinstance(op, Loop):
            return np.inf if op.length is None else op.length and op.length * inside
        return inside

    return sum(map(count, region.ops))


def block_length(count: int, most: int) -> int:
    """For `count` iterations in blocks. One that leaves none over may be half as long."""
    return next((k for k in range(most, most // 2, -1) if count % k == 0), most)


def _check_types(body: Region) -> None:
    for x in (*body.params, *(x for op in body.walk() for x in (*op.args, *op.results))):
        if not x.type.is_plain:
            is_key = x.dtype is not None and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)
            what = "JAX's random numbers" if is_key else f"values of the type {x.dtype or 'Ref'}"
            raise Unsupported(f"it computes with {what}")


class _Reader(Reader):
    def __init__(self, builder: Builder, calls: Collection[str]) -> None:
        super().__init__(builder, located=False)
        self._calls, self._meanings = calls, dict[Any, dict[str, Any] | None]()

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in ("jit", "custom_jvp_call") and (results := self._whole(eqn, args)):
            return results
        if name in ("name", "optimization_barrier"):
            return args
        if name in ("jit", *CHECKPOINTS):
            return self.read(params["jaxpr"], args)
        if name in ("cond", "custom_vmap_call") and (code := compat.plain_code(eqn, "cpu")):
            return self.read(code[0], [args[k] for k in code[1]])
        results = super().equation(eqn, args)
        # JAX's own rules change how a derivative is rounded, and not what it is.
        if results and isinstance(op := results[0].op, Opaque) and op.params is params and op.body:
            return self.read(op.body, args)
        return results

    def _whole(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value] | None:
        closed = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
        code = compat.open_jaxpr(closed)[0]
        name = compat.defined_at(code)[0].strip("_").removesuffix("_impl")
        is_real = all(x.type.is_float and x.size for x in args)
        if not (name in self._calls and name in whole_calls.KNOWN and is_real):
            return None
        if code not in self._meanings:
            is_own = compat.is_jax_own(code)
            self._meanings[code] = whole_calls.parameters_of(name, closed) if is_own else None
        if (params := self._meanings[code]) is None:
            return None
        results = [Value(type_of(x.aval)) for x in eqn.outvars]
        return self.b.append(Op(kind=name, args=args, results=results, params=params))


def _lowered(b: Builder, op: Op, calls: Collection[str]) -> list[Value] | None:
    """No `vmap` is still to come, so a mask is true."""
    if op.kind == "masked":
        return op.args[1:2]
    if op.kind == "any_member":
        return [b.emit("any", *op.args, axes=tuple(range(len(op.args[0].shape))))]
    if (result := indexing.lowered(b, op)) is not None:
        return [result]
    if not isinstance(op, Opaque):
        return None
    if op.primitive.startswith(("custom_jvp", "custom_vjp")):
        raise Unsupported(f"{spoken(op)} has a derivative rule of its own")
    if op.effects or definition(op).calls_host:
        raise Unsupported(f"it calls back to Python, by {spoken(op)}")
    decomposition = None if op.primitive in calls else definition(op).decomposition
    if decomposition and (pieces := decomposition(op)):
        inner, params = Builder(), [x.fresh() for x in op.args]
        region = inner.finish(params, trace_into(inner, pieces, params))
        return b.inline(region, op.args, lambda b, op: _lowered(b, op, calls))
    plain = {key: x for key, x in op.params.items() if isinstance(x, int) or _is_numbers(x)}
    results = [x.fresh() for x in op.results]
    return b.append(Op(kind=op.primitive, args=op.args, results=results, params=plain))


def _is_numbers(x: Any) -> bool:
    return isinstance(x, tuple) and all(
        isinstance(k, int | np.integer) or _is_numbers(k) for k in x
    )
