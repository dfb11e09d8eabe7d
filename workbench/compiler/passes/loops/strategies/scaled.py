"""Scaled: a loop that is linear in the log semiring runs on probabilities.

Each variable is log(mantissa) + offset + scale. The offset holds what was last added to it, such as
an emission, still in log space, so that it may have any size and be minus infinity. The mantissa
comes of a matrix product, and is at least the matrix's smallest entry over its column's largest.
So nothing that matters underflows if that ratio is moderate, which is checked before the loop runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate, memory
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, mark_activity, needs
from workbench.compiler.ir.nodes import Branch, Carry, Loop, Region, Shape, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step, looped
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, copy_of
from workbench.compiler.passes.loops.transforms.fission import batched_over_iterations
from workbench.compiler.passes.loops.transforms.logarithms import Form, Scaler, Term, total
from workbench.compiler.rewrite import switch

SCALED = rule(
    "scaled", "log semiring", "log Σ exp(a[i] + A[i, j]) = log((exp(a)·exp(A))[j]), kept in range"
)
SCALING = Step("semirings", "Runs recurrences in log space as scaled products.")


class _Built(NamedTuple):
    loop: Loop
    results: list[Value]
    #: The logarithms of the matrices in its body.
    matrices: list[Value]
    #: The shape of the scale of each variable that has a mantissa again at the end of an iteration.
    scales: dict[Carry, Shape]


def _scaled(outer: Builder, b: Builder, loop: Loop, scales: dict[Carry, Shape]) -> _Built:
    """Append the loop to `b`, with a mantissa for these variables. It starts from `outer`."""
    new_loop, plain = LoopBuilder(b, loop), [c for c in loop.carries if c not in scales]
    new_loop.keep(plain)
    inner, scaler = new_loop.body, Scaler(new_loop.body, new_loop.env)
    for carry, shape in scales.items():
        name, type = carry.entry.name or "state", carry.entry.type
        mantissa = new_loop.carry(outer.full(type, 1), f"{name}_mantissa")
        offset = new_loop.carry(carry.init, f"{name}_offset")
        scale = new_loop.carry(outer.full(type.with_shape(shape), 0), f"{name}_scale")
        scaler.define(carry.entry, Form(mantissa, (Term(offset), Term(scale, is_scale=True))))
    for op in loop.body.ops:
        scaler.apply(op)
    nexts, found = new_loop.compute([carry.next for carry in plain]), {}
    for carry, shape in scales.items():
        form = scaler.form(carry.next)
        offset, scale = (
            total(inner, [x for x in form.terms if x.is_scale == is_scale], carry.next)
            for is_scale in (False, True)
        )
        if form.mantissa is not None and scale.size < carry.next.size:
            found[carry] = scale.shape if scale.size > 1 else ()
        if found.get(carry) != shape:
            offset, scale = (
                inner.emit("add", offset, scale),
                inner.full(scale.type.with_shape(shape), 0),
            )
        whole = (form.mantissa or inner.full(carry.next.type, 1), offset)
        nexts += [
            *(inner.broadcast(x, carry.next.shape) for x in whole),
            inner.reshape(scale, shape),
        ]
    exits, arrays = new_loop.finish(nexts, new_loop.compute([row for _, row in loop.writes]))
    results = dict(zip(plain, exits, strict=False))
    for k, carry in enumerate(scales):
        mantissa, offset, scale = exits[len(plain) + 3 * k :][:3]
        results[carry] = b.emit("add", b.emit("add", b.emit("log", mantissa), offset), scale)
    built = new_loop.built()
    live = needs(built.body.ops, built.body.results)
    matrices = [x for x in scaler.matrices if x in live]
    return _Built(built, [*map(results.__getitem__, loop.carries), *arrays], matrices, found)


class Scaled(Replacement):
    switch = switch("scale", "loop", "Run a log-sum-exp recurrence as scaled products.")
    step = SCALING

    @cached_property
    def _trial(self) -> _Built:
        """A first try shows which variables keep a mantissa, and the shapes of their scales."""
        loop = self.loop
        floats = (c for c in loop.carries if c.entry.type.is_float and c.entry.size > 1)
        first = _scaled(Builder(), Builder(), loop, dict.fromkeys(floats, ()))
        return _scaled(Builder(), Builder(), loop, first.scales) if first.scales else first

    def concerns(self) -> bool:
        has_sum = {"exp", "log"} <= {op.kind for op in self.loop.body.ops}
        is_long = (self.loop.length or 0) > 1 and any(x.active for x in self.loop.results)
        return has_sum and is_long and bool(self._trial.scales and self._trial.matrices)

    def obstacle(self) -> str | None:
        if all(map(State(self._trial.loop).is_parallel, self._trial.matrices)):
            return None
        return "its matrix depends on its state, so that its range is not known in advance"

    def estimate(self) -> Estimate:
        """What does not depend on a mantissa is later done for all iterations at once."""
        loop, on = self._trial.loop, self.on
        state, iterations = State(loop), estimate.trip_count(loop)
        own = loop.carries[loop.carried - 3 * len(self._trial.scales) :: 3]
        core = [
            op
            for op in cone(loop.body.ops, [c.next for c in own])
            if not state.is_parallel(op.results[0])
        ]
        rest = [op for op in loop.body.ops if op not in core and state.varies(op.results[0])]
        kept = replace(
            loop,
            regions=[Region(loop.body.params, core, loop.body.results)],
            results=[x.fresh() for x in loop.results],
        )
        seconds = looped(kept, self.context).seconds + estimate.gradient(rest, on, iterations)
        seconds += 2 * estimate.check(self.context.target)
        return Estimate(seconds, memory.at_once(rest, loop).nbytes)

    def build(self, b: Builder) -> Sequence[Value]:
        fast, slow = b.nested(), b.nested()
        built = _scaled(b, fast, self.loop, self._trial.scales)
        batcher = batched_over_iterations(b, State(built.loop))
        flags = []
        for matrix in built.matrices:
            least = float(np.log(np.finfo(matrix.dtype).tiny)) / 3
            every = b.emit("stop_gradient", batcher.same(matrix) or batcher.rows(matrix))
            is_moderate = b.emit("and", b.emit("ge", every, least), b.emit("le", every, 0))
            flags.append(b.emit("everywhere", is_moderate))
        # JAX clears the tape of the arm that does not run, so that one's is kept small.
        arms = [
            slow.finish([], copy_of(slow, self.loop, stores="state")),
            fast.finish([], built.results),
        ]
        results = [result.fresh() for result in self.loop.results]
        branch = Branch(args=[reduce(partial(b.emit, "and"), flags)], regions=arms, results=results)
        mark_activity(Region([], [branch], []))
        self.context.did(
            self.loop, "it runs on scaled probabilities, unless its matrix has too wide a range"
        )
        self.context.rewrote(
            SCALED,
            self.loop,
            "a log-sum-exp in each iteration",
            "a matrix product in each iteration",
        )
        return b.append(branch)
