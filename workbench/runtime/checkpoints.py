"""Loops that reverse mode differentiates from a few stored states, recomputing the rest.

The trips are split into nested blocks, `radix` to a level, and only the state at the start of
each block is kept. Memory is `levels * radix` states; the forward work is done `levels` more
times. The trip count may be known only at run time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from workbench.runtime.linear import linear_map
from workbench.runtime.predicates import largest
from workbench.runtime.tangents import Perturbed, pulled_back, tangents_of

State = tuple[Array, ...]
Step = Callable[[State, State, State], tuple[State, State]]

MOST_TRIPS = 2**31 - 1


def radix_of(length: int | None, levels: int) -> int:
    """The least block size with which `levels` nested blocks cover `length` trips."""
    length = MOST_TRIPS if length is None else length
    radix = max(1, math.floor(length ** (1 / levels)))
    return radix if radix**levels >= length else radix + 1


def checkpointed(
    step: Step,
    shared: State,
    init: State,
    xs: State,
    *,
    length: int | None,
    levels: int,
    reverse: bool = False,
) -> tuple[State, State]:
    """A scan of `step(shared, state, x)`, which must not close over a traced value.

    With no `length`, the loop runs while the state's first element holds.
    """
    loop = _Loop(jax.jit(step), len(shared), len(init), length, levels, reverse)
    run = jax.custom_jvp(lambda *args: loop.run(*args)[1:])
    run.defjvp(loop.jvp, symbolic_zeros=True)
    results = run(*map(jnp.asarray, (*shared, *init, *xs)))
    return tuple(results[: len(init)]), tuple(results[len(init) :])


@dataclass(frozen=True)
class _Loop:
    """A loop as a function of one flat list: shared values, initial state, scanned arrays."""

    step: Step
    shared: int
    carries: int
    length: int | None
    levels: int
    reverse: bool

    def split(self, args: Sequence[Any]) -> tuple[Any, Any, Any]:
        end = self.shared + self.carries
        return tuple(args[: self.shared]), tuple(args[self.shared : end]), tuple(args[end:])

    def run(self, *args: Array) -> list[Array]:
        """The trip count, the final state and the stacked outputs."""
        shared, init, xs = self.split(args)
        if self.length is None:
            trips, final = lax.while_loop(
                lambda s: s[1][0],
                lambda s: (s[0] + 1, self.step(shared, s[1], ())[0]),
                (jnp.int32(0), init),
            )
            return [trips, *final]
        final, ys = lax.scan(partial(self.step, shared), init, xs, self.length, self.reverse)
        return [jnp.int32(self.length), *final, *ys]

    def jvp(self, args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        trips, *results = self.run(*args)
        moved = Perturbed.among(tangents)
        moving = self.reached(moved, args)

        def differentiable(args: Sequence[Array]) -> Callable[..., list[Array]]:
            return lambda *some: list(moving.take(self.run(*moved.put(some, args))[1:]))

        def forward(known: Sequence[Array], tangents: Sequence[Array]) -> Any:
            return jax.jvp(differentiable(known[1:]), moved.take(known[1:]), tuple(tangents))[1]

        def recomputing(known: Sequence[Array], cts: Sequence[Array]) -> Any:
            return self.pull_back(known[0], known[1:], moved, moving, cts)

        def taping(known: Sequence[Array], cts: Sequence[Array]) -> Any:
            return pulled_back(differentiable(known[1:]), moved.take(known[1:]), cts)

        backward: Any = recomputing
        if self.length is not None:
            # The sweep is made of while loops, which a second reverse pass could not go through.
            backward = jax.custom_jvp(recomputing)
            backward.defjvp(partial(jax.jvp, taping))
        pushed = linear_map(
            forward, backward, [trips, *args], moved.take(tangents), moving.take(results)
        )
        return results, tangents_of(results, moving, pushed)

    def reached(self, moved: Perturbed, args: Sequence[Array]) -> Perturbed:
        """Which of the results depend on the perturbed arguments. A perturbed start counts."""
        shared, init, xs = self.split(args)
        rows = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in xs)
        example, (in_shared, in_state, in_xs) = (*shared, *init, *rows), self.split(moved.flags)

        def step(*flat: Array) -> State:
            state, ys = self.step(*self.split(flat))
            return (*state, *ys)

        while True:
            flags = Perturbed(in_shared + in_state + in_xs).reach(step, example).flags
            wider = tuple(a or b for a, b in zip(in_state, flags, strict=False))
            if wider == in_state:
                return Perturbed(wider + flags[self.carries :])
            in_state = wider

    def pulled(self, moving: Perturbed, given: Perturbed, args: Sequence[Array]) -> Perturbed:
        """Which of the `moving` state gets a cotangent from the `given` results."""
        shared, init, xs = self.split(args)
        in_state = Perturbed(moving.flags[: self.carries])
        wanted, of_ys = given.flags[: self.carries], given.flags[self.carries :]

        def step(*some: Array) -> State:
            rows = tuple(jnp.zeros(x.shape[1:], x.dtype) for x in xs)
            state, ys = self.step(shared, in_state.put(some, init), rows)
            return (*state, *ys)

        while wanted != in_state.flags:
            found = Perturbed(wanted + of_ys).sources(step, in_state.take(init))
            flags = in_state.put(found.flags, wanted)
            wider = tuple(a or b for a, b in zip(wanted, flags, strict=True))
            if wider == wanted:
                break
            wanted = wider
        return Perturbed(wanted)

    def pull_back(
        self,
        trips: Array,
        args: Sequence[Array],
        moved: Perturbed,
        moving: Perturbed,
        cts: Sequence[Array | None],
    ) -> State:
        """The cotangents of the perturbed arguments, by a reverse sweep over the blocks."""
        shared, init, xs = self.split(args)
        in_shared, in_init, in_xs = map(Perturbed, self.split(moved.flags))
        cts = moving.put(cts, [None] * len(moving.flags))
        in_state = self.pulled(moving, Perturbed.given(cts), args)
        in_ys = Perturbed.given(cts[self.carries :])
        exits = (jnp.zeros_like(x) if ct is None else ct for x, ct in zip(init, cts, strict=False))
        ct_state, ct_ys = in_state.take(exits), in_ys.take(cts[self.carries :])
        radix = radix_of(self.length, self.levels)

        def position(trip: Array) -> Array:
            return trips - 1 - trip if self.reverse else trip

        def rows(arrays: State, trip: Array) -> State:
            return tuple(lax.dynamic_index_in_dim(a, position(trip), 0, False) for a in arrays)

        def if_taken(trip: Array, new: Any, old: Any) -> Any:
            """Under `vmap`, every lane goes through as many trips as the longest has."""
            keep = partial(jnp.where, trip < trips)
            return new if self.length is not None else jax.tree.map(keep, new, old)

        def advance(trip: Array, state: State) -> State:
            new: State = if_taken(trip, self.step(shared, state, rows(xs, trip))[0], state)
            return new

        def undo_trip(state: State, trip: Array, total: Any) -> Any:
            ct_shared, ct_state, ct_xs = total
            # A lane that has ended undoes its first trip with no cotangent. A choice between the
            # totals would copy all of a shared array, of which a trip may read one element.
            x, state = rows(xs, trip), if_taken(trip, state, init)
            given = if_taken(trip, ct_state, zeros(ct_state))

            def step(a: State, b: State, c: State) -> Any:
                new, ys = self.step(
                    in_shared.put(a, shared), in_state.put(b, state), in_xs.put(c, x)
                )
                return in_state.take(new), in_ys.take(ys)

            _, pull = jax.vjp(step, in_shared.take(shared), in_state.take(state), in_xs.take(x))
            more, earlier, ct_x = pull((given, rows(ct_ys, trip)))
            added = jax.tree.map(jnp.add, ct_shared, more)
            return added, if_taken(trip, earlier, ct_state), _stored(ct_xs, ct_x, position(trip))

        zeros = partial(jax.tree.map, jnp.zeros_like)
        total = zeros(in_shared.take(shared)), ct_state, zeros(in_xs.take(xs))
        ct_shared, ct_state, ct_xs = _backwards(
            advance, undo_trip, init, total, largest(trips), radix, self.levels
        )
        ct_shared = if_taken(jnp.int32(0), ct_shared, zeros(ct_shared))
        return (*ct_shared, *in_init.take(in_state.put(ct_state, zeros(init))), *ct_xs)


def _backwards(
    advance: Callable[[Array, State], State],
    undo: Callable[[State, Array, Any], Any],
    init: State,
    total: Any,
    trips: Array,
    radix: int,
    levels: int,
) -> Any:
    """Fold `undo` over the state before each trip, from the last to the first.

    A stack holds the states at the starts of the blocks still to be undone. The levels share one
    loop, so that the step is compiled once however many there are.
    """
    spans = [radix**level for level in range(1, levels) if radix**level <= MOST_TRIPS]
    depth = levels * (radix - 1) + 1

    def top_of(stack: State, top: Array) -> State:
        return tuple(lax.dynamic_index_in_dim(each, top, 0, False) for each in stack)

    def undo_last(done: Array, carry: Any) -> Any:
        last = trips - 1 - done

        def push(carry: Any) -> Any:
            top, stack, (start, *state) = carry
            span = jnp.int32(1)
            for longer in spans:
                span = jnp.where(longer <= last - start, longer, span)
            entry = (start + span, *lax.fori_loop(start, start + span, advance, tuple(state)))
            return top + 1, _stored(stack, entry, top + 1), entry

        top, stack, total = carry
        top, stack, (_, *state) = lax.while_loop(
            lambda carry: carry[2][0] < last, push, (top, stack, top_of(stack, top))
        )
        return top - 1, stack, undo(tuple(state), last, total)

    stack = tuple(lax.broadcast(x, (depth,)) for x in (jnp.int32(0), *init))
    return lax.fori_loop(jnp.int32(0), trips, undo_last, (jnp.int32(0), stack, total))[2]


def _stored(stacks: State, rows: State, index: Array) -> State:
    pairs = zip(stacks, rows, strict=True)
    return tuple(lax.dynamic_update_index_in_dim(stack, row, index, 0) for stack, row in pairs)
