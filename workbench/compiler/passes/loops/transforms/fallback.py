"""The loop that runs when a faster form finds, at run time, that it cannot be trusted."""

from collections.abc import Sequence

from workbench.compiler.ir.bounds import bound_of
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.nodes import Branch, Loop, Region, Stacking, Value
from workbench.compiler.passes.loops.transforms.building import copy_of
from workbench.runtime.stacks import levels_for, radix_of

#: States kept at each level, so that memory grows only with the digits of the trip count.
_RADIX = 64


def recomputed(b: Builder, loop: Loop) -> list[Value]:
    """Append the loop as the user wrote it, with checkpoints in place of a tape."""
    bound = bound_of(loop)
    levels = levels_for(bound, _RADIX)
    stacking = Stacking(bound, radix_of(bound, levels)) if loop.length is None else None
    return copy_of(b, loop, levels=levels, stacking=stacking, is_settled=True)


def guarded(
    b: Builder, loop: Loop, positions: Sequence[int], fast: Sequence[Value], trusted: Value
) -> list[Value]:
    """`fast`, if it is `trusted`; or else the results of `loop` at these positions.

    `fast` is computed either way, so it must send back no NaN where it is wrong.
    """
    slow = b.nested()
    by_loop = recomputed(slow, loop)
    arms = [slow.finish([], [by_loop[k] for k in positions]), Region([], [], list(fast))]
    results = [loop.results[k].fresh() for k in positions]
    guard = Branch(args=[trusted], regions=arms, results=results, is_guard=True, is_settled=True)
    mark_activity(Region([], [guard], []))
    return b.append(guard)
