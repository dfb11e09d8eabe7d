"""Storing what a sweep's kernels share, where each would else compute most of it again.

That is so in the sweeps of a second derivative, whose values have many more users than a first's.
"""

from dataclasses import replace
from functools import partial

from workbench.driver import Context, Pass, switch
from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Value
from workbench.loops.building import each_loop
from workbench.loops.copies import Tangle

STORE_SHARED = switch(
    "store_shared", "loop", "Store what a sweep's kernels share, so that none repeats it.", "fusion"
)

#: A fence costs a division. A smaller body does not repay it, nor do fewer copies of it.
_FEWEST_OPERATIONS, _MOST_COPIES = 800, 3
_LARGEST_CONE = 4


def _stored(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    tangle, size = Tangle(loop.body, lambda x: x.type.is_float), len(loop.body.ops)
    is_repeated = size >= _FEWEST_OPERATIONS and tangle.copies() > _MOST_COPIES * size
    if not is_repeated or not context.approve(STORE_SHARED, loop, None):
        return None
    context.did(loop, "the values that its kernels share are stored")
    return b.append(replace(loop, regions=[tangle.fenced(_LARGEST_CONE)]))


SHARED_VALUES = Pass(
    "shared values",
    "Keeps XLA from repeating a sweep's arithmetic in each of its kernels.",
    lambda region, context: each_loop(region, partial(_stored, context)),
    (STORE_SHARED,),
)
