"""Reverse mode from stored states, for a loop that is too long to tape, or that its data end."""

import math
from collections.abc import Sequence
from functools import cached_property

from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.bounds import bound_of
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import conjuncts
from workbench.compiler.ir.nodes import Loop, Stacking, Value
from workbench.compiler.ir.prune import passive_positions
from workbench.compiler.passes.loops.strategies.base import Mode
from workbench.compiler.passes.loops.strategies.taped import sweeps
from workbench.compiler.passes.loops.transforms.building import copy_of
from workbench.compiler.rewrite import Context, Decision
from workbench.runtime.stacks import levels_for, radix_of, slots_of

_MOST_LEVELS = 16
#: The stack of states has about this many kernels of its own in each iteration.
_BOOKKEEPING = 8
#: A while loop's block holds at least so many states, and more if they fit in these bytes.
_FEWEST_STATES, _BLOCK_BYTES = 64, 2**19
#: A kernel takes a batch in chunks of about so many members, and has a stack for each thread.
_CHUNK, _MOST_CHUNKS = 16, 32

INTERVAL: Decision[int] = Decision(
    "checkpoint_interval",
    "loop",
    tuple(2**k for k in range(2, 15)),
    "About how many iterations lie between two checkpoints, and so are held at once.",
)


def interval(loop: Loop, context: Context, planned: int, most: int) -> int:
    """`planned`, unless the config has another power of two than the nearest to that."""
    choices = [n for n in INTERVAL.choices if n < 2 * most] or INTERVAL.choices[:1]
    default = min(choices, key=lambda n: abs(math.log(n / planned)))
    chosen = context.decide(INTERVAL, loop.site, default, choices=choices, at=loop)
    return planned if chosen == default else max(min(chosen, most), 1)


class Checkpointed(Mode):
    name, rank, decisions = "checkpoints", 2, (INTERVAL,)

    @cached_property
    def _state(self) -> int:
        passive = passive_positions(self.loop)
        kept = (c.entry for k, c in enumerate(self.loop.carries) if k not in passive)
        return max(1, sum(x.type.nbytes for x in kept))

    @cached_property
    def _plan(self) -> tuple[int, Stacking]:
        """The fewest levels that fit, or else those that save the most memory."""
        loop, bound = self.loop, bound_of(self.loop)
        plans = [(n, Stacking(bound, radix_of(bound, n))) for n in range(1, _MOST_LEVELS + 1)]
        if loop.length is None:
            block = min(bound, max(_FEWEST_STATES, self._cached_states()))
            fewest = levels_for(bound, block)
            plans = [(fewest, Stacking(bound, block)), *plans[fewest - 1 :]]
        fitting = (x for x in plans if self._bytes(*x) <= self.context.settings.memory_limit)
        return next(fitting, None) or min(plans, key=lambda x: self._bytes(*x))

    def _cached_states(self) -> int:
        tests = (x.made_by("any_member") for x in conjuncts(self.loop.carries[0].next))
        members = max((op.args[0].size for op in tests if op), default=1)
        chunks = min(max(1, members // _CHUNK), _MOST_CHUNKS) if self.on.is_kernel else 1
        return chunks * _BLOCK_BYTES // self._state

    def _bytes(self, levels: int, stacking: Stacking) -> int:
        return slots_of(stacking.bound, levels, stacking.radix) * self._state

    @property
    def _stores_forward(self) -> bool:
        """A stack is worth keeping only between sweeps that share a kernel."""
        return self.loop.length is None and self.context.is_whole and self.is_outermost

    def estimate(self) -> Estimate:
        (levels, stacking), on = self._plan, self.on
        forward, backward = sweeps(self.loop, on, "state")
        # Only the levels whose blocks are shorter than the loop are run.
        runs = sum(stacking.radix**k < forward.iterations for k in range(levels))
        stack = forward.iterations * _BOOKKEEPING * on.launch
        code = 2 * on.compiling * estimate.operations(self.loop.body.ops)
        seconds = (1 + runs - self._stores_forward) * forward.seconds(on) + backward.seconds(on)
        return Estimate(seconds + stack + code, self._bytes(levels, stacking))

    def build(self, b: Builder) -> Sequence[Value]:
        levels, stacking = self._plan
        bound, planned = stacking.bound, stacking.radix
        # For a loop of known length, it is the mode "blocks" that has an interval.
        radix = planned if self.loop.length else interval(self.loop, self.context, planned, bound)
        if radix != planned:
            levels, stacking = levels_for(bound, radix), Stacking(bound, radix)
        step = f"reverse mode recomputes it from {levels} levels of checkpoints"
        if levels == 1:
            step = "its states are stored for the backward pass"
        elif self._stores_forward:
            step = f"the backward pass stores {stacking.radix:,} states, and recomputes any more"
        self.context.did(self.loop, step, closed=False)
        own = stacking._replace(stores_forward=self._stores_forward)
        return copy_of(
            b, self.loop, levels=levels, stacking=None if self.loop.length is not None else own
        )
