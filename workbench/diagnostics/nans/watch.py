"""Running a program and its reverse pass an operation at a time, with each bad number stamped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.diagnostics.nans import taint
from workbench.diagnostics.nans.taint import NONE, Tainted

Env = dict[Value, Tainted]

OUTSIDE, MOST_OPERANDS = -1, 3


class Sighting(NamedTuple):
    """Where the stamp that is looked for was given."""

    site: Any
    is_derivative: Any
    iteration: Any
    #: The bad number, and then one element of each operand.
    numbers: Any


class State(NamedTuple):
    clock: Array
    sighting: Sighting
    #: For each while loop, the most iterations that it has made.
    iterations: list[Array]


class Watch:
    """Unless it `is_strict`, a zero cotangent stays zero, and moving a bad number is no fault.

    With no stamp that is `wanted`, it gives none.
    """

    def __init__(
        self,
        body: Region,
        wanted: Array | None,
        is_strict: bool = False,
        bounds: Sequence[int] = (),
    ) -> None:
        self._body, self._wanted, self._is_strict = body, wanted, is_strict
        self._sites = {op: k for k, op in enumerate(body.walk())}
        self._whiles = [op for op in self._sites if isinstance(op, Loop) and op.length is None]
        self._bounds, self._function = bounds, cache(_function)
        zero = jnp.zeros((), np.int32)
        unseen = Sighting(zero, jnp.asarray(False), zero, jnp.zeros(1 + MOST_OPERANDS))
        self.state = State(zero, unseen, [zero] * len(self._whiles))

    def value(self, args: Sequence[Any]) -> list[Tainted]:
        return self._run(self._body, {}, list(map(Tainted.of, args)), OUTSIDE)[:1]

    def trip_counts(self, args: Sequence[Any]) -> list[Array]:
        """For each while loop, the most iterations that it has."""
        self.value(args)
        return self.state.iterations

    def gradient(self, args: Sequence[Any]) -> list[Tainted]:
        """It needs the `bounds` on the iterations of while loops, which `trip_counts` finds."""
        body = self._body
        seed = Tainted.of(jnp.ones((), body.results[0].dtype))
        found = self._pull(body, {}, list(map(Tainted.of, args)), {0: seed}, OUTSIDE)
        return [found[x] for x in body.params if x in found]

    def _stamped(
        self,
        op: Op,
        x: Any,
        stamps: Array,
        args: Sequence[Tainted],
        iteration: Any,
        is_derivative: bool,
    ) -> Tainted:
        """`x`, with a new stamp for each bad element that inherits none."""
        if not jnp.issubdtype(x.dtype, jnp.inexact) or not x.size:
            return Tainted.of(x)
        is_bad, (clock, seen, iterations) = ~jnp.isfinite(x), self.state
        if taint.only_moves(op) and not self._is_strict:
            return Tainted(x, jnp.broadcast_to(stamps, x.shape))
        is_new = is_bad & (stamps == NONE)
        fresh = clock - 1 + jnp.cumsum(is_new.ravel(), dtype=np.int32).reshape(x.shape)
        is_wanted = is_new & (fresh == self._wanted)
        at = jnp.argmax(is_wanted.ravel())

        def element(y: Any) -> Array:
            if not jnp.issubdtype(y.dtype, jnp.number) or not y.size:
                return jnp.zeros(())
            if y is x or taint.is_pointwise(op):
                return jnp.real(jnp.broadcast_to(y, x.shape).ravel()[at]).astype(float)
            return jnp.real(y.ravel()[jnp.argmax(abs(y.ravel()))]).astype(float)

        numbers = [element(y) for y in (x, *(arg.value for arg in args[:MOST_OPERANDS]))]
        padded = jnp.pad(jnp.stack(numbers), (0, 1 + MOST_OPERANDS - len(numbers)))
        own = Sighting(
            np.int32(self._sites[op]), is_derivative, jnp.asarray(iteration, np.int32), padded
        )
        seen = jax.tree.map(partial(jnp.where, is_wanted.any()), own, seen)
        self.state = State(jnp.minimum(fresh.ravel()[-1] + 1, NONE // 2), seen, iterations)
        return Tainted(x, jnp.where(is_new, fresh, jnp.where(is_bad, stamps, NONE)))

    def _threaded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For JAX's control flow: it takes and gives the state too."""

        def own(state: State, *args: Any) -> Any:
            self.state = state
            results = function(*args)
            return self.state, results

        return own

    def _scan(self, step: Callable[..., Any], init: Any, rows: Any, **options: Any) -> Any:
        def own(carry: Any, row: Any) -> Any:
            state, (following, written) = self._threaded(step)(*carry, row)
            return (state, following), written

        (self.state, last), arrays = lax.scan(own, (self.state, init), rows, **options)
        return last, arrays

    def _switch(self, index: Array, arms: Sequence[Callable[[], Any]]) -> Any:
        threaded = list(map(self._threaded, arms))
        self.state, results = lax.switch(index.astype(np.int32), threaded, self.state)
        return results

    def _run(
        self, region: Region, outer: Env, args: Sequence[Tainted], iteration: Any
    ) -> list[Tainted]:
        return _read(self._env(region, outer, args, iteration), region.results)

    def _env(self, region: Region, outer: Env, args: Sequence[Tainted], iteration: Any) -> Env:
        env = outer | dict(zip(region.params, args, strict=True))
        for op in (op for op in region.ops if op.results):
            env.update(
                zip(op.results, self._results(op, env, _iteration(op, iteration)), strict=True)
            )
        return env

    def _results(self, op: Op, env: Env, iteration: Any) -> list[Tainted]:
        args = _read(env, op.args)
        if isinstance(op, Branch):
            arms = [partial(self._run, arm, env, [], iteration) for arm in op.regions]
            return list(self._switch(args[0].value, arms))
        if isinstance(op, Loop) and op.length is None:
            return self._while(op, env, args)
        if isinstance(op, Loop):
            last, (_, arrays) = self._sweep(op, env, args, op.length or 0)
            return [*last, *arrays]
        run = self._function(op)
        if self._wanted is None:
            return list(map(Tainted.of, run(*(x.value for x in args))))
        pairs = zip(run(*(x.value for x in args)), taint.inherited(op, run, args), strict=True)
        return [self._stamped(op, jnp.asarray(x), own, args, iteration, False) for x, own in pairs]

    def _while(self, loop: Loop, env: Env, init: list[Tainted]) -> list[Tainted]:
        def step(carry: Any) -> Any:
            state, (done, values) = carry
            run = partial(self._run, loop.body, env, values, done + _skipped(loop))
            state, following = self._threaded(run)(state)
            return state, (done + 1, following)

        start = self.state, (jnp.zeros((), np.int32), init)
        state, (done, last) = lax.while_loop(lambda carry: carry[1][1][0].value, step, start)
        pairs = zip(self._whiles, state.iterations, strict=True)
        self.state = state._replace(
            iterations=[jnp.maximum(n, done * (x is loop)) for x, n in pairs]
        )
        return list(last)

    def _sweep(self, loop: Loop, env: Env, args: list[Tainted], length: int) -> Any:
        """The last state, and for each iteration its first state and the rows that it writes."""

        def step(values: list[Tainted], row: Any) -> Any:
            run = partial(self._run, loop.body, env, [*values, *row[1]], row[0])
            if loop.length is None:
                return self._switch(values[0].value, [lambda: values, run]), (values, [])
            found = run()
            return found[: loop.carried], (values, found[loop.carried :])

        rows = _numbers(loop, length), args[loop.carried :]
        return self._scan(step, args[: loop.carried], rows, reverse=loop.reverse)

    def _pull(
        self,
        region: Region,
        outer: Env,
        args: Sequence[Tainted],
        given: Mapping[int, Tainted],
        iteration: Any,
    ) -> Env:
        """The cotangents of what a region reads, from those of its results by their positions."""
        env, found = self._env(region, outer, args, iteration), Env()

        def add(x: Value, cotangent: Tainted) -> None:
            if x.active:
                found[x] = taint.added(found[x], cotangent) if x in found else cotangent

        for k, cotangent in given.items():
            add(region.results[k], cotangent)
        for op in reversed(region.ops):
            if own := {k: found.pop(x) for k, x in enumerate(op.results) if x in found}:
                pull = self._pull_loop if isinstance(op, Loop) else self._pull_plain
                pull = self._pull_branch if isinstance(op, Branch) else pull
                for x, cotangent in pull(op, env, own, _iteration(op, iteration)):
                    add(x, cotangent)
        return found

    def _pull_plain(self, op: Any, env: Env, given: dict[int, Tainted], iteration: Any) -> Any:
        args, run = _read(env, op.args), self._function(op)
        moved = [k for k, x in enumerate(op.args) if x.active]
        values, cotangents = [x.value for x in args], list(given.values())
        if is_pointwise := taint.is_pointwise(op) and not op.regions:
            values = [jnp.broadcast_to(x, op.result.shape) for x in values]
            run = self._function(op, is_widened=True)

        def function(*some: Array) -> list[Array]:
            own = dict(zip(moved, some, strict=True))
            results = run(*(own.get(k, x) for k, x in enumerate(values)))
            return [results[k] for k in given]

        _, pull = jax.vjp(function, *(values[k] for k in moved))
        pulled = pull([x.value for x in cotangents])
        involved = [*cotangents, *args, *_read(env, op.results)]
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
        for k, x, own in zip(moved, pulled, stamps, strict=True):
            kept = x if self._is_strict else jnp.where(matters, x, 0)
            stamped = self._stamped(op, kept, own, args, iteration, True)
            yield op.args[k], taint.summed_to(stamped, op.args[k].shape)

    def _pull_branch(self, op: Any, env: Env, given: dict[int, Tainted], iteration: Any) -> Any:
        moved = _active(op)

        def through(arm: Region) -> list[Tainted]:
            return _or_zeros(self._pull(arm, env, [], given, iteration), moved)

        arms = [partial(through, arm) for arm in op.regions]
        return zip(moved, self._switch(_read(env, op.args)[0].value, arms), strict=True)

    def _pull_loop(self, loop: Any, env: Env, given: dict[int, Tainted], _: Any) -> Any:
        body, args, count = loop.body, _read(env, loop.args), loop.carried
        length = self._bounds[self._whiles.index(loop)] if loop.length is None else loop.length
        carried = [k for k in range(count) if body.params[k].active]
        read = [k for k in range(count, len(args)) if body.params[k].active]
        shared = _active(replace(loop, args=[], results=[]))

        def step(carry: Any, row: Any) -> Any:
            (cotangents, totals), (iteration, values, rows, written) = carry, row

            def run() -> Any:
                own = dict(zip(carried, cotangents, strict=True)) | written
                found = self._pull(body, env, [*values, *rows], own, iteration)
                sums = list(map(taint.added, totals, _or_zeros(found, shared)))
                entries, others = ([body.params[k] for k in x] for x in (carried, read))
                return (_or_zeros(found, entries), sums), _or_zeros(found, others)

            is_while = loop.length is None
            return self._switch(values[0].value, [lambda: (carry, []), run]) if is_while else run()

        _, (states, _) = self._sweep(loop, env, args, length)
        exits = {loop.results[k]: x for k, x in given.items()}
        init = _or_zeros(exits, [loop.results[k] for k in carried]), _or_zeros({}, shared)
        written = {k: x for k, x in given.items() if k >= count}
        rows = _numbers(loop, length), states, args[count:], written
        (starts, totals), arrays = self._scan(step, init, rows, reverse=not loop.reverse)
        targets = [*(loop.args[k] for k in (*carried, *read)), *shared]
        return zip(targets, [*starts, *arrays, *totals], strict=True)


def _function(op: Op, *, is_widened: bool = False) -> Callable[..., Sequence[Array]]:
    """`op` as a function of all its operands, constants too."""
    args = [Value(x.type.with_shape(op.result.shape) if is_widened else x.type) for x in op.args]
    own = replace(op, args=args, results=[x.fresh() for x in op.results])
    return as_function([own], args, own.results)


def _read(env: Env, values: Sequence[Value]) -> list[Tainted]:
    return [Tainted.of(x.const) if x.is_const else env[x] for x in values]


def _active(op: Op) -> list[Value]:
    return [x for x in dict.fromkeys(operands(op)) if x.active]


def _or_zeros(found: Env, values: Sequence[Value]) -> list[Tainted]:
    return [found.get(x) or Tainted.of(jnp.zeros(x.shape, x.dtype)) for x in values]


def _iteration(op: Op, outer: Any) -> Any:
    return outer if (own := getattr(op.source, "iteration", None)) is None else own


def _skipped(loop: Loop) -> int:
    return getattr(loop.source, "skipped", 0)


def _numbers(loop: Loop, length: int) -> Array:
    """For each row, the iteration that reads it."""
    return jnp.arange(length, dtype=np.int32)[:: -1 if loop.reverse else 1] + _skipped(loop)
