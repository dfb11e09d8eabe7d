"""Running a program and its reverse pass an operation at a time, with each bad number stamped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.diagnostics.nans import taint
from workbench.diagnostics.nans.stamping import (
    MOST_OPERANDS,
    Clock,
    Sighting,
    Stamped,
    Stamper,
    signature_of,
)
from workbench.diagnostics.nans.taint import Tainted

Env = dict[Value, Tainted]

#: The iteration of each of the IR's loops around an operation, the outermost first.
Nest = tuple[Any, ...]


class State(NamedTuple):
    clock: Clock
    #: For each while loop, the most iterations that it has made.
    iterations: list[Array]
    #: For the operation that is `watched`, the elements at which it has ever made a bad number.
    spoilt: Any


class Watch:
    """What is `wanted` is a stamp to look for, and whether to be strict. With none, it gives none.

    What is `watched` is an elementwise operation, and whether it is its derivative.
    """

    def __init__(
        self,
        body: Region,
        stampers: Mapping[Op, Stamper],
        wanted: tuple[Array, Array] | None,
        bounds: Sequence[int] = (),
        watched: tuple[Op, bool] | None = None,
    ) -> None:
        self._body, self._stampers, self._is_stamping = body, stampers, wanted is not None
        self._sites = {op: np.int32(k) for k, op in enumerate(body.walk())}
        self._whiles = [op for op in self._sites if isinstance(op, Loop) and op.length is None]
        self._bounds, self._watched, zero = bounds, watched, jnp.zeros((), np.int32)
        self._zeros = (zero,) * _depth(body)
        unseen = Sighting(zero, jnp.asarray(False), self._zeros, zero, jnp.zeros(1 + MOST_OPERANDS))
        clock = Clock(zero, *wanted or (zero, zero), unseen)
        spoilt = watched and jnp.zeros(watched[0].result.shape, bool)
        self.state = State(clock, [zero] * len(self._whiles), spoilt)

    def value(self, args: Sequence[Any]) -> list[Tainted]:
        return self._run(self._body, {}, list(map(Tainted.of, args)), ())[:1]

    def trip_counts(self, args: Sequence[Any]) -> list[Array]:
        """For each while loop, the most iterations that it has."""
        self.value(args)
        return self.state.iterations

    def gradient(self, args: Sequence[Any]) -> list[Tainted]:
        """It needs the `bounds` on the iterations of while loops, which `trip_counts` finds."""
        body = self._body
        seed = Tainted.of(jnp.ones((), body.results[0].dtype))
        found = self._pull(body, {}, list(map(Tainted.of, args)), {0: seed}, ())
        return [found[x] for x in body.params if x in found]

    def _stamped(self, op: Op, nest: Nest, *args: Any, is_derivative: bool) -> list[Tainted]:
        stamper, (clock, iterations, spoilt) = self._stampers[op], self.state
        step = stamper.backward if is_derivative else stamper.forward
        found: Stamped = step(clock, self._sites[op], nest + self._zeros[len(nest) :], *args)
        if self._watched == (op, is_derivative):
            spoilt = reduce(jnp.logical_or, found.are_new, spoilt)
        self.state = State(found.clock, iterations, spoilt)
        return found.values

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
        self, region: Region, outer: Env, args: Sequence[Tainted], nest: Nest
    ) -> list[Tainted]:
        return _read(self._env(region, outer, args, nest), region.results)

    def _env(self, region: Region, outer: Env, args: Sequence[Tainted], nest: Nest) -> Env:
        env = outer | dict(zip(region.params, args, strict=True))
        for op in (op for op in region.ops if op.results):
            env.update(zip(op.results, self._results(op, env, nest), strict=True))
        return env

    def _results(self, op: Op, env: Env, nest: Nest) -> list[Tainted]:
        args = _read(env, op.args)
        if isinstance(op, Branch):
            arms = [partial(self._run, arm, env, [], nest) for arm in op.regions]
            return list(self._switch(args[0].value, arms))
        if isinstance(op, Loop) and op.length is None:
            return self._while(op, env, args, nest)
        if isinstance(op, Loop):
            last, (_, arrays) = self._sweep(op, env, args, op.length or 0, nest)
            return [*last, *arrays]
        if self._is_stamping:
            return self._stamped(op, nest, args, is_derivative=False)
        return list(map(Tainted.of, self._stampers[op].run(*(x.value for x in args))))

    def _while(self, loop: Loop, env: Env, init: list[Tainted], nest: Nest) -> list[Tainted]:
        def step(carry: Any) -> Any:
            state, (done, values) = carry
            run = partial(self._run, loop.body, env, values, (*nest, done))
            state, following = self._threaded(run)(state)
            return state, (done + 1, following)

        start = self.state, (jnp.zeros((), np.int32), init)
        state, (done, last) = lax.while_loop(lambda carry: carry[1][1][0].value, step, start)
        pairs = zip(self._whiles, state.iterations, strict=True)
        self.state = state._replace(
            iterations=[jnp.maximum(n, done * (x is loop)) for x, n in pairs]
        )
        return list(last)

    def _sweep(self, loop: Loop, env: Env, args: list[Tainted], length: int, nest: Nest) -> Any:
        """The last state, and for each iteration its first state and the rows that it writes."""

        def step(values: list[Tainted], row: Any) -> Any:
            run = partial(self._run, loop.body, env, [*values, *row[1]], (*nest, row[0]))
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
        nest: Nest,
    ) -> Env:
        """The cotangents of what a region reads, from those of its results by their positions."""
        env, found = self._env(region, outer, args, nest), Env()

        def add(x: Value, cotangent: Tainted) -> None:
            if x.active:
                found[x] = taint.added(found[x], cotangent) if x in found else cotangent

        for k, cotangent in given.items():
            add(region.results[k], cotangent)
        for op in reversed(region.ops):
            if own := {k: found.pop(x) for k, x in enumerate(op.results) if x in found}:
                pull = self._pull_loop if isinstance(op, Loop) else self._pull_plain
                pull = self._pull_branch if isinstance(op, Branch) else pull
                for x, cotangent in pull(op, env, own, nest):
                    add(x, cotangent)
        return found

    def _pull_plain(self, op: Any, env: Env, given: dict[int, Tainted], nest: Nest) -> Any:
        args, results = _read(env, op.args), _read(env, op.results)
        found = self._stamped(op, nest, args, results, given, is_derivative=True)
        return zip((x for x in op.args if x.active), found, strict=True)

    def _pull_branch(self, op: Any, env: Env, given: dict[int, Tainted], nest: Nest) -> Any:
        moved = _active(op)

        def through(arm: Region) -> list[Tainted]:
            return _or_zeros(self._pull(arm, env, [], given, nest), moved)

        arms = [partial(through, arm) for arm in op.regions]
        return zip(moved, self._switch(_read(env, op.args)[0].value, arms), strict=True)

    def _pull_loop(self, loop: Any, env: Env, given: dict[int, Tainted], nest: Nest) -> Any:
        body, args, count = loop.body, _read(env, loop.args), loop.carried
        length = self._bounds[self._whiles.index(loop)] if loop.length is None else loop.length
        carried = [k for k in range(count) if body.params[k].active]
        read = [k for k in range(count, len(args)) if body.params[k].active]
        shared = _active(replace(loop, args=[], results=[]))

        def step(carry: Any, row: Any) -> Any:
            (cotangents, totals), (iteration, values, rows, written) = carry, row

            def run() -> Any:
                own = dict(zip(carried, cotangents, strict=True)) | written
                found = self._pull(body, env, [*values, *rows], own, (*nest, iteration))
                sums = list(map(taint.added, totals, _or_zeros(found, shared)))
                entries, others = ([body.params[k] for k in x] for x in (carried, read))
                return (_or_zeros(found, entries), sums), _or_zeros(found, others)

            is_while = loop.length is None
            return self._switch(values[0].value, [lambda: (carry, []), run]) if is_while else run()

        _, (states, _) = self._sweep(loop, env, args, length, nest)
        exits = {loop.results[k]: x for k, x in given.items()}
        init = _or_zeros(exits, [loop.results[k] for k in carried]), _or_zeros({}, shared)
        written = {k: x for k, x in given.items() if k >= count}
        rows = _numbers(loop, length), states, args[count:], written
        (starts, totals), arrays = self._scan(step, init, rows, reverse=not loop.reverse)
        targets = [*(loop.args[k] for k in (*carried, *read)), *shared]
        return zip(targets, [*starts, *arrays, *totals], strict=True)


def stampers_for(body: Region) -> dict[Op, Stamper]:
    plain = {op: signature_of(op) for op in body.walk() if not isinstance(op, Loop | Branch)}
    shared = {key: Stamper(op) for key, op in {x: op for op, x in plain.items()}.items()}
    return {op: shared[key] for op, key in plain.items()}


def _read(env: Env, values: Sequence[Value]) -> list[Tainted]:
    return [Tainted.of(x.const) if x.is_const else env[x] for x in values]


def _active(op: Op) -> list[Value]:
    return [x for x in dict.fromkeys(operands(op)) if x.active]


def _or_zeros(found: Env, values: Sequence[Value]) -> list[Tainted]:
    return [found.get(x) or Tainted.of(jnp.zeros(x.shape, x.dtype)) for x in values]


def _depth(region: Region) -> int:
    inner = (isinstance(op, Loop) + _depth(x) for op in region.ops for x in op.regions)
    return max(inner, default=0)


def _numbers(loop: Loop, length: int) -> Array:
    """For each row, the iteration that reads it."""
    return jnp.arange(length, dtype=np.int32)[:: -1 if loop.reverse else 1]
