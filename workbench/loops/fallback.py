"""The loop that runs when a faster form finds, at run time, that it cannot be trusted."""

import math

from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Value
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
