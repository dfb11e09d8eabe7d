"""Loops that reverse mode differentiates from stored states, recomputing the rest.

`stacks.py` says which states are kept. The trip count may be known only at run time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from workbench.runtime.linear import linear_map
from workbench.runtime.members import any_member, masked
from workbench.runtime.stacks import Stack, State, radix_of, rows_at, stored
from workbench.runtime.tangents import Perturbed, pulled_back, tangents_of

MOST_ITERATIONS = 2**31 - 1

Step = Callable[[State, State, State], tuple[State, State]]


def checkpointed(
    step: Step,
    shared: State,
    init: State,
    xs: State,
    *,
    length: int | None,
    levels: int,
    reverse: bool = False,
    bound: int = MOST_ITERATIONS,
    radix: int = 0,
    passive: Sequence[int] = (),
    stores_forward: bool = False,
) -> tuple[State, State]:
    """A scan of `step(shared, state, x)`, which must not close over a traced value.

    With no `length`, the loop runs while the state's first element holds, at most `bound` times.
    The derivative does not depend on the `passive` elements of the state, so they are not stored.
    If it `stores_forward`, the sweep that gives the value fills the stack, which saves a sweep.
    """
    bound = bound if length is None else length
    stack = Stack(bound, levels, radix or radix_of(bound, levels), is_while=length is None)
    kept = Perturbed(tuple(k not in passive for k in range(len(init))))
    loop = _Loop(
        jax.jit(step), len(shared), len(init), length, reverse, stack, kept, stores_forward
    )
    run = jax.custom_jvp(loop.run)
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
    reverse: bool
    stack: Stack
    kept: Perturbed
    stores_forward: bool

    def split(self, args: Sequence[Any]) -> tuple[Any, Any, Any]:
        end = self.shared + self.carries
        return tuple(args[: self.shared]), tuple(args[self.shared : end]), tuple(args[end:])

    def if_running(self, state: State, new: Any, old: Any) -> Any:
        """Under `vmap`, every member goes through as many iterations as the longest has."""
        return jax.tree.map(partial(masked, state[0]), new, old) if self.length is None else new

    def next_state(self, shared: State, state: State, x: State = ()) -> State:
        found: State = self.if_running(state, self.step(shared, state, x)[0], state)
        return found

    def run(self, *args: Array) -> list[Array]:
        """The final state and the stacked outputs."""
        shared, init, xs = self.split(args)
        if self.length is None:
            step = partial(self.next_state, shared)
            return list(lax.while_loop(lambda state: any_member(state[0]), step, init))
        final, ys = lax.scan(partial(self.step, shared), init, xs, self.length, self.reverse)
        return [*final, *ys]

    def swept(self, args: Sequence[Array]) -> tuple[list[Array], State]:
        """The results, and the trip count followed by the stack, if they are to be kept."""
        if not self.stores_forward:
            return self.run(*args), ()
        shared, init, _ = self.split(args)
        count, final, stack = self.stack.sweep(
            lambda _, state: self.next_state(shared, state),
            self.kept.take,
            (jnp.int32(0), jnp.int32(self.stack.bound)),
            init,
            self.stack.empty(self.kept.take(init)),
        )
        return list(final), (count, *stack)

    def jvp(self, args: Sequence[Array], tangents: Sequence[Any]) -> Any:
        (results, swept), count = self.swept(args), len(args)
        moved = Perturbed.among(tangents)
        moving = self.reached(moved, args)

        def differentiable(args: Sequence[Array]) -> Callable[..., list[Array]]:
            return lambda *some: list(moving.take(self.run(*moved.put(some, args[:count]))))

        def forward(known: Sequence[Array], tangents: Sequence[Array]) -> Any:
            return jax.jvp(differentiable(known), moved.take(known), tuple(tangents))[1]

        def recomputing(known: Sequence[Array], cts: Sequence[Array]) -> Any:
            return self.pull_back(known[:count], known[count:], moved, moving, cts)

        def taping(known: Sequence[Array], cts: Sequence[Array]) -> Any:
            return pulled_back(differentiable(known), moved.take(known), cts)

        backward: Any = recomputing
        if self.length is not None:
            # The sweep is made of while loops, which a second reverse pass could not go through.
            backward = jax.custom_jvp(recomputing)
            backward.defjvp(partial(jax.jvp, taping))
        pushed = linear_map(
            forward, backward, [*args, *swept], moved.take(tangents), moving.take(results)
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
        args: Sequence[Array],
        swept: Sequence[Array],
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
        zeros = partial(jax.tree.map, jnp.zeros_like)

        def position(count: Array) -> Array:
            return self.stack.bound - 1 - count if self.reverse else count

        def advance(count: Array, kept: State) -> State:
            state = self.kept.put(kept, zeros(init))
            return self.kept.take(self.next_state(shared, state, rows_at(xs, position(count))))

        def undo(kept: State, count: Array, total: Any) -> Any:
            ct_shared, ct_state, ct_xs = total
            # A member that has ended undoes its first iteration with no cotangent. A choice between
            # the totals would copy all of a shared array, of which an iteration may read little.
            state = self.kept.put(self.if_running(kept, kept, self.kept.take(init)), zeros(init))
            x, given = (
                rows_at(xs, position(count)),
                self.if_running(kept, ct_state, zeros(ct_state)),
            )

            def step(a: State, b: State, c: State) -> Any:
                new, ys = self.step(
                    in_shared.put(a, shared), in_state.put(b, state), in_xs.put(c, x)
                )
                return in_state.take(new), in_ys.take(ys)

            _, pull = jax.vjp(step, in_shared.take(shared), in_state.take(state), in_xs.take(x))
            more, earlier, ct_x = pull((given, rows_at(ct_ys, position(count))))
            added = jax.tree.map(jnp.add, ct_shared, more)
            return (
                added,
                self.if_running(kept, earlier, ct_state),
                stored(ct_xs, ct_x, position(count)),
            )

        total = zeros(in_shared.take(shared)), ct_state, zeros(in_xs.take(xs))
        ct_shared, ct_state, ct_xs = self.stack.backwards(
            advance,
            undo,
            self.kept.take(init),
            total,
            (swept[0], tuple(swept[1:])) if swept else None,
        )
        ct_shared = self.if_running(init, ct_shared, zeros(ct_shared))
        return (*ct_shared, *in_init.take(in_state.put(ct_state, zeros(init))), *ct_xs)
