"""The loop that runs when a faster form finds, at run time, that it cannot be trusted."""

import math
from collections.abc import Sequence

from workbench.ir.analysis import mark_activity
from workbench.ir.builder import Builder
from workbench.ir.nodes import Branch, Loop, Region, Value
from workbench.loops.building import copy_of

#: States kept at each level, so that memory grows only with the digits of the trip count.
_RADIX = 64
_LEVELS_WITHOUT_BOUND = 5


def levels_for(loop: Loop) -> int:
    if loop.length is None:
        return _LEVELS_WITHOUT_BOUND
    return max(1, math.ceil(math.log(max(loop.length, 1), _RADIX)))


def recomputed(b: Builder, loop: Loop) -> list[Value]:
    """Append the loop as the user wrote it, with checkpoints in place of a tape."""
    return copy_of(b, loop, levels=levels_for(loop), is_settled=True)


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
