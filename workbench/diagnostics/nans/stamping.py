"""One operation, or its reverse, with a new stamp for each bad number that it makes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.diagnostics.nans import taint
from workbench.diagnostics.nans.taint import NONE, Tainted

MOST_OPERANDS = 3


class Sighting(NamedTuple):
    """Where the stamp that is looked for was given."""

    site: Any
    is_derivative: Any
    #: The iterations of the loops around it, padded with zeros.
    nest: Any
    #: The position of the element in the flattened result.
    position: Any
    #: The bad number, and then one element of each operand.
    numbers: Any


class Clock(NamedTuple):
    now: Array
    wanted: Array
    #: If not, a zero cotangent stays zero, and moving a bad number is no fault.
    is_strict: Array
    sighting: Sighting


class Stamped(NamedTuple):
    clock: Clock
    values: list[Tainted]
    #: For each, the elements that have a new stamp.
    are_new: list[Array]


def signature_of(op: Op) -> Any:
    what = op.identity if isinstance(op, Opaque) else repr(op.params)
    return op.kind, what, *((x.type, x.active) for x in (*op.args, *op.results))


class Stamper:
    """Operations of one signature share their code, so an unrolled loop is compiled only once."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self.run = _function(op)
        self.forward, self.backward = jax.jit(self._forward), jax.jit(self._backward)

    def _forward(self, clock: Clock, site: Any, nest: Any, args: Sequence[Tainted]) -> Stamped:
        results = map(jnp.asarray, self.run(*(x.value for x in args)))
        pairs = zip(results, taint.inherited(self._op, self.run, args), strict=True)
        return self._stamped(clock, (site, False, nest), list(pairs), args)

    def _backward(
        self,
        clock: Clock,
        site: Any,
        nest: Any,
        args: Sequence[Tainted],
        results: Sequence[Tainted],
        given: dict[int, Tainted],
    ) -> Stamped:
        """The cotangents of the active operands, from those `given` for some of the results."""
        op, run = self._op, self.run
        moved = [k for k, x in enumerate(op.args) if x.active]
        values, cotangents = [x.value for x in args], list(given.values())
        if is_pointwise := taint.is_pointwise(op) and not op.regions:
            values = [jnp.broadcast_to(x, op.result.shape) for x in values]
            run = _function(op, is_widened=True)

        def function(*some: Array) -> list[Array]:
            own = dict(zip(moved, some, strict=True))
            found = run(*(own.get(k, x) for k, x in enumerate(values)))
            return [found[k] for k in given]

        _, pull = jax.vjp(function, *(values[k] for k in moved))
        pulled = pull([x.value for x in cotangents])
        involved = [*cotangents, *args, *results]
        if op.kind == "select":
            stamps = [cotangents[0].stamps] * len(moved)
        elif is_pointwise:
            stamps = [taint.each_of(involved)] * len(moved)
        elif taint.linear_positions(op):
            stamps = taint.through_linear(pull, cotangents)
        else:
            stamps = [taint.first_of(involved)] * len(moved)
        matters = cotangents[0].value != 0
        if not is_pointwise:
            matters = jnp.stack([jnp.any(x.value != 0) for x in cotangents]).any()
        kept = (jnp.where(matters | clock.is_strict, x, 0) for x in pulled)
        found = self._stamped(clock, (site, True, nest), list(zip(kept, stamps, strict=True)), args)
        pairs = zip(found.values, moved, strict=True)
        return found._replace(values=[taint.summed_to(x, op.args[k].shape) for x, k in pairs])

    def _stamped(
        self,
        clock: Clock,
        place: tuple[Any, bool, Any],
        pairs: list[tuple[Any, Array]],
        args: Sequence[Tainted],
    ) -> Stamped:
        """Each of the `pairs` is an array, and the stamps that its bad elements would inherit."""
        values, are_new = [], []
        for x, stamps in pairs:
            if not jnp.issubdtype(x.dtype, jnp.inexact) or not x.size:
                values.append(Tainted.of(x))
            else:
                is_bad = ~jnp.isfinite(x)
                is_new = is_bad & (stamps == NONE)
                is_new &= clock.is_strict if taint.only_moves(self._op) else True
                are_new.append(is_new)
                fresh = clock.now - 1 + jnp.cumsum(is_new.ravel(), dtype=np.int32).reshape(x.shape)
                is_wanted = is_new & (fresh == clock.wanted)
                at = jnp.argmax(is_wanted.ravel()).astype(np.int32)
                own = Sighting(*place, at, self._numbers(x, at, args))
                seen = jax.tree.map(partial(jnp.where, is_wanted.any()), own, clock.sighting)
                now = jnp.minimum(fresh.ravel()[-1] + 1, NONE // 2)
                clock = clock._replace(now=now, sighting=seen)
                values.append(Tainted(x, jnp.where(is_new, fresh, jnp.where(is_bad, stamps, NONE))))
        return Stamped(clock, values, are_new)

    def _numbers(self, x: Array, at: Array, args: Sequence[Tainted]) -> Array:
        def element(y: Any) -> Array:
            if not jnp.issubdtype(y.dtype, jnp.number) or not y.size:
                return jnp.zeros(())
            if y is x or taint.is_pointwise(self._op):
                return jnp.real(jnp.broadcast_to(y, x.shape).ravel()[at]).astype(float)
            return jnp.real(y.ravel()[jnp.argmax(abs(y.ravel()))]).astype(float)

        numbers = [element(y) for y in (x, *(arg.value for arg in args[:MOST_OPERANDS]))]
        return jnp.pad(jnp.stack(numbers), (0, 1 + MOST_OPERANDS - len(numbers)))


def _function(op: Op, *, is_widened: bool = False) -> Callable[..., Sequence[Array]]:
    """`op` as a function of all its operands, constants too."""
    args = [Value(x.type.with_shape(op.result.shape) if is_widened else x.type) for x in op.args]
    own = replace(op, args=args, results=[x.fresh() for x in op.results])
    return as_function([own], args, own.results)
