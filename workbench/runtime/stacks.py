"""The states that reverse mode keeps of a loop, and the order in which it visits them.

The iterations form nested blocks, `radix` to a level. Each state is stored once, in a slot of the
highest level at which it starts a block. So a sweep leaves behind all the states of its last block,
and the starts of the blocks around that, from which the earlier ones are computed again.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from workbench.runtime.members import any_member

State = tuple[Array, ...]

#: It is zero, but a kernel need not write it.
unspecified_p = core.Primitive("unspecified")
unspecified_p.def_impl(lambda zero: zero)
unspecified_p.def_abstract_eval(lambda zero: zero)
mlir.register_lowering(unspecified_p, lambda _, zero: [zero])
ad.defjvp(unspecified_p, None)
batching.defvectorized(unspecified_p)


def unspecified(zero: Array) -> Array:
    """What fills an array that is written before it is read."""
    found: Array = unspecified_p.bind(zero)
    return found


def radix_of(bound: int, levels: int) -> int:
    """The least block size with which `levels` nested blocks cover `bound` iterations."""
    radix = max(1, math.floor(bound ** (1 / levels)))
    return radix if radix**levels >= bound else radix + 1


def levels_for(bound: int, radix: int) -> int:
    """The fewest levels of blocks of this size that cover `bound` iterations."""
    return next(n for n in itertools.count(1) if radix**n >= bound)


def slots_of(bound: int, levels: int, radix: int) -> int:
    return (levels - 1) * radix + max(1, -(-bound // radix ** (levels - 1)))


@dataclass(frozen=True)
class Stack:
    """For a loop of at most `bound` iterations. A while loop's first variable is its test."""

    bound: int
    levels: int
    radix: int
    is_while: bool

    @property
    def _spans(self) -> list[int]:
        """The iterations in a block of each level above the first."""
        return [self.radix**k for k in range(1, self.levels) if self.radix**k < self.bound]

    def _slot(self, count: Array) -> Array:
        slot, spans = count, self._spans
        for level, span in enumerate([1, *spans]):
            digit = lax.div(count, jnp.int32(span))
            digit = lax.rem(digit, jnp.int32(self.radix)) if level < len(spans) else digit
            is_start = lax.rem(count, jnp.int32(span)) == 0
            slot = lax.select(is_start, digit + level * self.radix, slot) if level else digit
        return slot

    def empty(self, like: State) -> State:
        def filler(x: Array) -> Array:
            is_number = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
            return lax.broadcast(unspecified(jnp.zeros((), x.dtype)), x.shape) if is_number else x

        slots = slots_of(self.bound, len(self._spans) + 1, self.radix)
        return tuple(lax.broadcast(filler(x), (slots,)) for x in like)

    def sweep(
        self,
        advance: Callable[[Array, State], State],
        kept: Callable[[State], State],
        span: tuple[Array, Array],
        state: State,
        stack: State,
    ) -> tuple[Array, State, State]:
        """Run the iterations in `span`, or until the loop ends, and store the `kept` of each state.

        Returns the number of the next iteration, the state and the stack.
        """

        def test(carry: Any) -> Array:
            more: Array = carry[0] < span[1]
            return more & any_member(carry[1][0]) if self.is_while else more

        def step(carry: Any) -> Any:
            count, state, stack = carry
            return count + 1, advance(count, state), stored(stack, kept(state), self._slot(count))

        found: tuple[Array, State, State] = lax.while_loop(test, step, (span[0], state, stack))
        return found

    def backwards(
        self,
        advance: Callable[[Array, State], State],
        undo: Callable[[State, Array, Any], Any],
        init: State,
        total: Any,
        swept: tuple[Array, State] | None,
    ) -> Any:
        """Fold `undo` over the state before each iteration, from the last to the first.

        `swept` has the trip count and the stack that a sweep left, if there has been one.
        Each loop's test has a constant limit, from which the later passes know that it ends.
        """
        zero, radix = jnp.int32(0), jnp.int32(self.radix)

        def undone(first: Array, end: Array, stack: State, total: Any) -> Any:
            def step(carry: Any) -> Any:
                count = end - 1 - carry[0]
                return carry[0] + 1, undo(rows_at(stack, self._slot(count)), count, carry[1])

            size = end - first
            return lax.while_loop(lambda x: (x[0] < size) & (x[0] < radix), step, (zero, total))[1]

        def block(carry: Any) -> Any:
            blocks, start, stop, state, stack, total = carry
            end, _, stack = self.sweep(advance, tuple, (start, stop), state, stack)
            first = lax.div(end - 1, radix) * radix if self._spans else zero
            start = first
            for span in self._spans:
                is_start = lax.rem(first, jnp.int32(span)) == 0
                start = lax.select(is_start, jnp.maximum(first - span, 0), start)
            total = undone(first, end, stack, total)
            return blocks + 1, start, first, rows_at(stack, self._slot(start)), stack, total

        count, stack = swept or (jnp.int32(self.bound), self.empty(init))
        carry = zero, count if swept else zero, count, init, stack, total
        if not self._spans:
            return undone(zero, count, stack, total) if swept else block(carry)[-1]
        most = -(-self.bound // self.radix)
        return lax.while_loop(lambda x: (x[0] < most) & (x[2] > 0), block, carry)[-1]


def rows_at(arrays: State, index: Array) -> State:
    return tuple(
        lax.dynamic_index_in_dim(x, index, 0, keepdims=False, allow_negative_indices=False)
        for x in arrays
    )


def stored(arrays: State, rows: State, index: Array) -> State:
    return tuple(
        lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)
        for x, row in zip(arrays, rows, strict=True)
    )
