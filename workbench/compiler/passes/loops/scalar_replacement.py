"""Holding a loop's small arrays as scalars, so that their zeros, ones and repeats fold away."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Carry, Loop, Region, Value, kind_of
from workbench.compiler.ir.table import definition, is_elementwise
from workbench.compiler.passes.loops.dead_state import without_dead_state
from workbench.compiler.passes.loops.strategies.base import looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.passes.loops.transforms.elements import Splitter, filled
from workbench.compiler.rewrite import Context, Pass, switch

SCALARS = switch("scalars", "loop", "Hold the loop's small arrays as separate scalars.")
SCALARISED = rule(
    "scalars", "small arrays as scalars", "a small array is its elements, with 0·x = 0 and 1·x = x"
)

#: XLA would take over a few seconds to compile more operations: before zeros fold, and after.
_MOST_TRIED, _MOST_OPERATIONS = 3000, 400
_FEWEST_LANES = 16
_MOST_GUESSES = 8

#: An element of a variable.
Place = tuple[Carry, int]
#: For each, the constant that it is in every iteration, or else the first element that it is equal
#: to.
Guess = Mapping[Place, Value | Place]


def _lanes(loop: Loop) -> int:
    """The length of an axis that is to stay whole, as a batch is; or 0."""
    longest = max((n for carry in loop.carries for n in carry.entry.shape), default=0)
    return longest if longest >= _FEWEST_LANES else 0


def _operations(loop: Loop, splitter: Splitter) -> float:
    """How many the body would have, if no zero folded."""
    arithmetic = (op for op in loop.body.ops if op.kind == "dot" or is_elementwise(op))
    return sum(
        definition(op).units(op) / max(n if n == splitter.lanes else 1 for n in (1, *shapes))
        for op in arithmetic
        if splitter.can_split(op) and (shapes := [n for x in op.args for n in (1, *x.shape)])
    )


def _has_arrays(loop: Loop, splitter: Splitter) -> bool:
    def is_array(x: Value) -> bool:
        return bool(x.shape) and (not splitter.lanes or math.prod(splitter.outline(x.shape)) > 1)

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


def _scalarised(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not loop.body.ops or not any(result.active for result in loop.results):
        return None
    splitters = (Splitter(b, lanes) for lanes in (_lanes(loop), 0))
    splitter = next((x for x in splitters if _has_arrays(loop, x)), None)
    if splitter is None or (SCALARS.name, loop.site) in context.applied:
        return None
    if _fills_buffer(loop, splitter):
        context.decline(SCALARS, loop, "it writes to an array at indices that vary")
        return None
    # How many zeros fold away is known only by trying. What is not used is pruned.
    old, built = looped(loop, context, b.ops), None
    if (count := _operations(loop, splitter)) > _MOST_TRIED:
        new = Estimate(count * context.target.flop * estimate.trip_count(loop))
    elif count * context.target.compiling > old.seconds:
        new = Estimate(count * context.target.compiling)
    else:
        built = _split(splitter, loop)
        new, count = looped(built[0], context, b.ops), estimate.operations(built[0].body.ops)
    if count > max(_MOST_OPERATIONS, 2 * estimate.operations(loop.body.ops)):
        new = new._replace(doubt=f"it would take up to {count:,.0f} operations on scalars")
    if not context.weigh(SCALARS, loop, old, new):
        return None
    split, results = built or _split(splitter, loop)
    held = f"vectors along its axis of {splitter.lanes}" if splitter.lanes else "scalars"
    context.did(loop, f"its small arrays are held as {held}")
    after = f"{len(split.body.ops)} operations on {split.carried} {held}"
    context.rewrote(SCALARISED, loop, f"{len(loop.body.ops)} operations on arrays", after)
    return results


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
        self.inner = inner = Splitter(new_loop.body, outer.lanes, outer, own)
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
                    start = outer.in_every_lane(inits[carry, k], carry.entry)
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
            else inner.in_every_lane(self.nexts[x], x[0].entry)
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


def _run(region: Region, context: Context) -> Region | None:
    split = each_loop(region, partial(_scalarised, context))
    return None if split is None else without_dead_state(split, context)


SCALARISATION = Pass(
    "scalars", "Does scalar replacement of a loop's small arrays.", _run, (SCALARS,)
)
