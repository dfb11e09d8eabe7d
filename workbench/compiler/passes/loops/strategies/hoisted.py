"""Hoisting sums over invariant data out of a loop.

A sum that is affine in a little state, such as Σ x·(x·w - y) or Xᵀ(X w - y), is A·w + b for an A
and a b that no iteration changes. This holds whether or not the rest of the loop is affine. A can
overflow, and can square the condition number of the data, so it is checked at run time.
"""

from collections.abc import Sequence
from functools import cached_property

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Values
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.nodes import Loop, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.passes.loops.transforms.fallback import guarded
from workbench.compiler.passes.loops.transforms.matrices import packed, times_vector, unpacked
from workbench.compiler.passes.loops.transforms.sums import (
    Sum,
    are_sound,
    matrix_and_offset,
    sums_in,
)
from workbench.compiler.rewrite import switch

HOISTING = Step("hoist sums", "Computes sums over invariant data once.")
HOISTED = rule("hoist", "invariant sum", "Σ (a[j]·x + b[j]) = (Σ a[j])·x + Σ b[j]")


def _estimates(found: Sum, loop: Loop, on: Target) -> tuple[Estimate, Estimate]:
    """The cost with the sums in the loop; and with their matrices built once before it."""
    columns, iterations = found.batch.width(found.sources), estimate.trip_count(loop)
    entries = found.target.size * columns
    once = estimate.work(found.ops, on, columns + 1) + iterations * entries * on.multiply_add
    return Estimate(iterations * estimate.work(found.ops, on)), Estimate(once, 8 * entries)


def _loses_digits(found: Sum) -> bool:
    state = sum(x.size for x in found.sources)
    return any(op.result.size > state for op in found.part.exact_offsets)


class Hoisted(Replacement):
    switch = switch("hoist_sums", "loop", "Compute sums and Gram matrices of invariant data once.")
    step, keeps_loop = HOISTING, True

    @cached_property
    def _sums(self) -> list[Sum]:
        return list(sums_in(self.loop))

    def _both(self, found: Sum) -> tuple[Estimate, Estimate]:
        return _estimates(found, self.loop, self.context.target)

    @cached_property
    def _chosen(self) -> list[Sum]:
        """Those that do not pay are asked about again, once the others are gone."""
        safe = [x for x in self._sums if not _loses_digits(x)]
        return [x for x in safe if self.context.quickest(dict(enumerate(self._both(x))))] or safe

    def concerns(self) -> bool:
        return bool(self._sums)

    def obstacle(self) -> str | None:
        why = "it sums differences that are exact as written, and would lose digits if split"
        return None if self._chosen else why

    def baseline(self) -> Estimate:
        return Estimate(sum(self._both(x)[0].seconds for x in self._chosen))

    def estimate(self) -> Estimate:
        each = [self._both(x)[1] for x in self._chosen]
        check = estimate.check(self.context.target)
        return Estimate(check + sum(x.seconds for x in each), sum(x.nbytes for x in each))

    def build(self, b: Builder) -> Sequence[Value]:
        loop, context = self.loop, self.context
        forms = [(found, *matrix_and_offset(b, found)) for found in reversed(self._chosen)]
        trusted = are_sound(b, forms)
        new_loop = LoopBuilder(b, loop)
        # If they are not sound, its results are dropped. It must send back no NaN, and end.
        first = loop.carries[0].init if loop.length is None else None

        def gated(x: Value) -> Value:
            return (
                b.emit("and" if x is first else "gate", trusted, x) if x.active or x is first else x
            )

        new_loop.keep(loop.carries, gated)
        new_loop.env |= {x: gated(x) for x in free_values(loop.body)}
        for (target, sources, _, batch, _), *form in forms:
            coefficient, offset = map(gated, form)
            inner = new_loop.body
            vector = times_vector(
                inner, coefficient, packed(inner, new_loop.compute(sources), batch)
            )
            new = new_loop.env[target] = inner.emit(
                "add", *unpacked(inner, vector, [target], batch), offset
            )
            context.rewrote(HOISTED, loop, Values([target], [target]), Values([new], [target]))
        context.did(loop, "its sums over the data are taken once, before it")
        results = new_loop.compute(loop.body.results)
        exits, arrays = new_loop.finish(results[: loop.carried], results[loop.carried :])
        return guarded(b, loop, range(len(loop.results)), [*exits, *arrays], trusted)
