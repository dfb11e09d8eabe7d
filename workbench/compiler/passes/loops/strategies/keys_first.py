"""A random key that is split in each iteration gets a loop of its own.

Its splits depend on nothing else. With them known, each iteration's draws can be made ahead, and a
loop that carried only the key from iteration to iteration is a map or a sum.
"""

from collections.abc import Sequence
from functools import cached_property

import jax

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.memory import LITTLE_MEMORY
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.nodes import Carry, Op, Opaque, Region, Value
from workbench.compiler.passes.loops.strategies.base import Replacement, Step
from workbench.compiler.passes.loops.transforms.building import LoopBuilder
from workbench.compiler.rewrite import switch

KEYS = Step("keys", "Splits a loop's random keys before it, so that its draws can be made at once.")
SPLIT_AHEAD = rule("keys", "random keys", "keys that depend only on the last are split beforehand")


def _splits(ops: list[Op]) -> bool:
    inside = (op for op in Region([], ops, []).walk() if isinstance(op, Opaque))
    return any(op.primitive in ("random_split", "random_fold_in") for op in inside)


def _keys(state: State) -> list[Carry]:
    loop = state.loop
    own = (c for c in loop.carries if not c.entry.active and state.sources(c.next) == [c])
    return [carry for carry in own if _splits(cone(loop.body.ops, [carry.next]))]


def _as_data(b: Builder, x: Value) -> Value:
    """The rules for loops work on rows of numbers."""
    is_key = jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)
    return trace_into(b, lambda key: [jax.random.key_data(key)], [x])[0] if is_key else x


def _as(b: Builder, data: Value, like: Value) -> Value:
    """A loop is open only if it splits keys of this kind."""
    if data.type == like.type:
        return data
    return trace_into(b, lambda x: [jax.random.wrap_key_data(x, impl="threefry2x32")], [data])[0]


class KeysFirst(Replacement):
    switch = switch("keys_first", "loop", "Split its random keys in a loop of their own.")
    step, keeps_loop = KEYS, True

    @cached_property
    def _keys(self) -> list[Carry]:
        return _keys(self.state)

    @cached_property
    def _wanted(self) -> list[Value]:
        others = (carry.next for carry in self.loop.carries if carry not in self._keys)
        return [*others, *(row for _, row in self.loop.writes)]

    @cached_property
    def _parts(self) -> tuple[list[Op], list[Value]]:
        """The work that is left in the loop, and what that needs of the splits."""
        body = self.loop.body.ops
        chain = cone(body, [carry.next for carry in self._keys])
        known = {*(carry.entry for carry in self._keys), *(x for op in chain for x in op.results)}
        rest = cone(body, self._wanted, stop=known)
        return rest, [x for x in inputs_of(rest, self._wanted) if x in known]

    @property
    def is_plainer(self) -> bool:
        """Its gain comes later, when the draws are made at once."""
        return True

    def concerns(self) -> bool:
        is_splitting = (self.loop.length or 0) > 1 and _splits(self.loop.body.ops)
        return bool(is_splitting and self._keys and self._parts[0])

    def baseline(self) -> Estimate:
        return Estimate(estimate.value_sweep(self.loop, self.on).seconds(self.on))

    def estimate(self) -> Estimate:
        """The same work, with the keys' way through memory."""
        nbytes = estimate.trip_count(self.loop) * sum(x.type.nbytes for x in self._parts[1])
        doubt = f"its keys would take {nbytes / 2**20:,.0f} MiB" if nbytes > LITTLE_MEMORY else None
        return Estimate(self.baseline().seconds + nbytes * self.on.byte, nbytes, doubt)

    def build(self, b: Builder) -> Sequence[Value]:
        loop, context, keys, (_, handed) = self.loop, self.context, self._keys, self._parts
        others = [carry for carry in loop.carries if carry not in keys]
        first = LoopBuilder(b, loop)
        first.keep(keys)
        nexts = first.compute([carry.next for carry in keys])
        rows = [_as_data(first.body, x) for x in first.compute(handed)]
        lasts, stacks = first.finish(nexts, rows, site="", is_settled=True)

        second = LoopBuilder(b, loop)
        second.keep(others)
        for x, stack in zip(handed, stacks, strict=True):
            second.env[x] = _as(second.body, second.read(stack, x.name), x)
        results = second.compute(self._wanted)
        exits, arrays = second.finish(results[: len(others)], results[len(others) :])
        context.did(loop, "its random keys are split first, in a loop of their own")
        context.rewrote(SPLIT_AHEAD, loop, "a key that each iteration splits", "an array of keys")
        found = dict(zip([*keys, *others], [*lasts, *exits], strict=True))
        return [*map(found.__getitem__, loop.carries), *arrays]
