"""Holding a loop's small arrays as scalars, so that their zeros, ones and repeats fold away."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone
from workbench.compiler.ir.nodes import Carry, Loop, Value, kind_of
from workbench.compiler.ir.table import definition, is_elementwise
from workbench.compiler.passes.loops.dead_state import without_dead_state
from workbench.compiler.passes.loops.strategies.base import Replacement, Step, looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.elements import Splitter, filled
from workbench.compiler.rewrite import switch

SCALARISATION = Step(
    "scalars", "Does scalar replacement of a loop's small arrays.", without_dead_state
)
SCALARISED = rule(
    "scalars", "small arrays as scalars", "a small array is its elements, with 0·x = 0 and 1·x = x"
)

#: XLA would take over a few seconds to compile more operations: before zeros fold, and after.
_MOST_TRIED, _MOST_OPERATIONS = 3000, 400
_FEWEST_MEMBERS = 16
_MOST_GUESSES = 8

#: An element of a variable.
Place = tuple[Carry, int]
#: For each, the constant that it is in every iteration, or else the first element that it is equal
#: to.
Guess = Mapping[Place, Value | Place]


def _batch_size(loop: Loop) -> int:
    """The length of an axis that is to stay whole, as a batch is; or 0."""
    longest = max((n for carry in loop.carries for n in carry.entry.shape), default=0)
    return longest if longest >= _FEWEST_MEMBERS else 0


def _operations(loop: Loop, splitter: Splitter) -> float:
    """How many the body would have, if no zero folded."""
    arithmetic = (op for op in loop.body.ops if op.kind == "dot" or is_elementwise(op))
    return sum(
        definition(op).units(op) / max(n if n == splitter.members else 1 for n in (1, *shapes))
        for op in arithmetic
        if splitter.can_split(op) and (shapes := [n for x in op.args for n in (1, *x.shape)])
    )


def _has_arrays(loop: Loop, splitter: Splitter) -> bool:
    def is_array(x: Value) -> bool:
        return bool(x.shape) and (not splitter.members or math.prod(splitter.outline(x.shape)) > 1)

    sums = (
        op
        for op in loop.body.ops
        if (op.kind == "dot" or definition(op).combines) and splitter.can_split(op)
    )
    held = [
        *(c.entry for c in loop.carries if splitter.is_small(c.entry)),
        *(x.args[0] for x in sums),
    ]
    return any(map(is_array, held))


def _fills_buffer(loop: Loop, splitter: Splitter) -> bool:
    """Such an array would be put together for each write, and taken apart again."""
    held = {c.entry.type for c in loop.carries if splitter.is_small(c.entry)}
    writes = (op for op in loop.body.walk() if kind_of(op) in ("scatter", "update"))
    return any(op.result.type in held and not splitter.can_split(op) for op in writes)


class Scalarised(Replacement):
    switch = switch("scalars", "loop", "Hold the loop's small arrays as separate scalars.")
    step, keeps_loop = SCALARISATION, True

    @cached_property
    def _splitter(self) -> Splitter:
        """One that keeps the batch whole, unless the loop then has nothing to take apart."""
        whole = Splitter(Builder(), _batch_size(self.loop))
        return whole if _has_arrays(self.loop, whole) else Splitter(Builder())

    @cached_property
    def _trial(self) -> tuple[Loop, list[Value]]:
        """How many zeros fold away is known only by trying."""
        return _split(self._splitter, self.loop)

    @cached_property
    def _old(self) -> Estimate:
        return super().baseline()

    def concerns(self) -> bool:
        loop = self.loop
        if not loop.body.ops or (self.switch.name, loop.site) in self.context.applied:
            return False
        return any(x.active for x in loop.results) and _has_arrays(loop, self._splitter)

    def obstacle(self) -> str | None:
        is_buffer = _fills_buffer(self.loop, self._splitter)
        return "it writes to an array at indices that vary" if is_buffer else None

    def baseline(self) -> Estimate:
        return self._old

    def estimate(self) -> Estimate:
        loop, on = self.loop, self.context.target
        if (count := _operations(loop, self._splitter)) > _MOST_TRIED:
            new = Estimate(count * on.flop * estimate.trip_count(loop))
        elif count * on.compiling > self._old.seconds:
            new = Estimate(count * on.compiling)
        else:
            split = self._trial[0]
            new = looped(split, self.context, [*self.earlier, *self._splitter.b.ops])
            count = estimate.operations(split.body.ops)
        is_long = count > max(_MOST_OPERATIONS, 2 * estimate.operations(loop.body.ops))
        doubt = f"it would take up to {count:,.0f} operations on scalars"
        return new._replace(doubt=doubt) if is_long else new

    def build(self, b: Builder) -> Sequence[Value]:
        (split, results), loop, members = self._trial, self.loop, self._splitter.members
        held = f"vectors along its axis of {members}" if members else "scalars"
        self.context.did(loop, f"its small arrays are held as {held}")
        after = f"{len(split.body.ops)} operations on {split.carried} {held}"
        self.context.rewrote(SCALARISED, loop, f"{len(loop.body.ops)} operations on arrays", after)
        env = b.copy(cone(self._splitter.b.ops, results), {})
        return [env.get(x, x) for x in results]


def _refined(guess: Guess, values: Mapping[Place, Value]) -> Guess:
    """The part of a guess that these values bear out."""
    firsts: dict[object, Place] = {}
    return {
        place: own
        if own is values[place]
        else firsts.setdefault((own, values[place], place[0]), place)
        for place, own in guess.items()
    }


def _split(outer: Splitter, loop: Loop) -> tuple[Loop, list[Value]]:
    """Append the loop on elements. Returns it, and the old loop's results.

    Elements that start as one constant, or equal, are taken to stay so unless an iteration shows
    not. That finds the zeros of a covariance, and the halves of one that is kept symmetric.
    """
    small = [c for c in loop.carries if outer.is_small(c.entry)]
    inits = {(c, k): x for c in small for k, x in enumerate(outer.elements(c.init).flat)}
    apart: Guess = {place: place for place in inits}
    is_array = {place: place[0].entry.size > 1 and x.type.is_float for place, x in inits.items()}
    hopes = {
        p: (x if x.is_const and not x.shape else (p[0], 0)) if is_array[p] else p
        for p, x in inits.items()
    }
    guess = _refined(hopes, inits)
    for _ in range(_MOST_GUESSES):
        trial = _Trial(outer, loop, inits, guess)
        if (better := _refined(guess, trial.nexts)) == guess:
            return trial.finished()
        guess = better
    return _Trial(outer, loop, inits, apart).finished()


class _Trial:
    """The body of a loop on elements, under a guess."""

    def __init__(self, outer: Splitter, loop: Loop, inits: Mapping[Place, Value], guess: Guess):
        self.outer, self.loop, self.guess = outer, loop, guess
        self.new_loop = new_loop = LoopBuilder(outer.b, loop)
        own = (*loop.body.params, *(result for op in loop.body.ops for result in op.results))
        self.inner = inner = Splitter(new_loop.body, outer.members, outer, own)
        #: What the new loop carries: elements, and the variables that are too large to have any.
        self.carried: list[Place | Carry] = []
        entries: dict[Place | Carry, Value] = {}
        for carry in loop.carries:
            if (carry, 0) not in inits:
                self.carried.append(carry)
                inner.whole[carry.entry] = new_loop.carry(carry.init, carry.entry.name)
                continue
            for k, index in enumerate(np.ndindex(outer.outline(carry.entry.shape))):
                if guess[carry, k] == (carry, k):
                    self.carried.append((carry, k))
                    name = "_".join([carry.entry.name or "state", *map(str, index)])
                    start = outer.for_every_member(inits[carry, k], carry.entry)
                    entries[carry, k] = new_loop.carry(start, name)
            inner.split[carry.entry] = self._elements(carry, entries)
        inner.whole |= {row: new_loop.read(array, row.name) for array, row in loop.reads}
        for op in loop.body.ops:
            inner.apply(op)
        self.nexts = {(c, k): inner.elements(c.next).flat[k] for c, k in inits}

    def _elements(self, carry: Carry, values: Mapping[Place | Carry, Value]) -> np.ndarray:
        outline = self.outer.outline(carry.entry.shape)
        own = (self.guess[carry, k] for k in range(math.prod(outline)))
        return filled(outline, (x if isinstance(x, Value) else values[x] for x in own))

    def finished(self) -> tuple[Loop, list[Value]]:
        inner = self.inner
        nexts = [
            inner.joined(x.next)
            if isinstance(x, Carry)
            else inner.for_every_member(self.nexts[x], x[0].entry)
            for x in self.carried
        ]
        rows: Sequence[Value] = [inner.joined(row) for _, row in self.loop.writes]
        exits, stacked = self.new_loop.finish(nexts, rows)
        found, split = dict(zip(self.carried, exits, strict=True)), self.new_loop.built()
        results = [
            found.get(c) or self.outer.put_together(self._elements(c, found), c.exit)
            for c in self.loop.carries
        ]
        return split, [*results, *stacked]
