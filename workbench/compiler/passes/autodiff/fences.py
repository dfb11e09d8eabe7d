"""Keeping XLA's work in proportion to a long tangle of scalar code, or a long chain of sums.

XLA copies a cheap operation into every kernel that uses it, and with it all that it comes from. It
does not copy a division, so a division by a one that it cannot see stops that.
"""

import math
from collections import Counter

from workbench.compiler.analysis.dense import UNCACHED
from workbench.compiler.ir.builder import Builder, Env, each_region
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Region, Value
from workbench.compiler.ir.table import Cost, definition, is_native
from workbench.compiler.rewrite import Context, Pass

#: XLA takes some seconds over this many copies. A loop's body gains more from being left whole.
_MOST_COPIES, _MOST_IN_A_LOOP = 4000, 30_000
_LARGEST_CONE, _LARGEST_VALUE = 8, 16
#: A chain of sums is cut after every so many links.
_LINKS = 2


def _cut(region: Region, largest: float) -> tuple[int, set[Value]]:
    """How many operations XLA would copy, given fences after the values that are returned too.

    Those are the shared values that would bring more than `largest` operations with them.
    """
    counted = (op for op in region.ops if any(x.active for x in op.results))
    uses = Counter(x for op in counted for x in set(operands(op)))
    cones: dict[Value, int] = {}
    total, chosen = 0, set()
    for k, op in enumerate(region.ops):
        cost = definition(op).cost
        if not is_native(op) or cost > Cost.CHEAP or op.result.size > _LARGEST_VALUE:
            continue
        cone = 1 << k if cost is Cost.CHEAP else 0
        for arg in op.args:
            cone |= cones.get(arg, 0)
        is_shared = op.result.active and uses[op.result] > 1
        if is_shared and cone.bit_count() > largest:
            chosen.add(op.result)
        else:
            cones[op.result] = cone
            total += is_shared * cone.bit_count()
    return total, chosen


def _links(region: Region) -> set[Value]:
    """Where to cut a long chain of sums of large arrays, such as a network's residual stream.

    Reverse mode makes such a chain too, which XLA would compute again for each reader of a link.
    """
    uses = Counter(x for op in region.ops for x in set(operands(op)))
    depths, chosen, deepest = Counter[Value](), set[Value](), 0
    for op in region.ops:
        if op.kind in ("add", "sub") and op.result.active and op.result.type.nbytes >= UNCACHED:
            depths[op.result] = max(depths[x] for x in op.args) + (uses[op.result] > 1)
            deepest = max(deepest, depths[op.result])
            if uses[op.result] > 1 and not depths[op.result] % _LINKS:
                chosen.add(op.result)
    return chosen if deepest > 2 * _LINKS else set()


def _fenced(region: Region, place: str) -> Region | None:
    most = _MOST_IN_A_LOOP if place else _MOST_COPIES
    chosen = set() if place else _links(region)
    if len(region.ops) ** 2 >= most and _cut(region, math.inf)[0] > most:
        chosen |= _cut(region, _LARGEST_CONE)[1]
    if not chosen:
        return None
    b, env = Builder(), Env()
    for op in region.ops:
        b.copy([op], env)
        env |= {x: b.emit("fence", env[x]) for x in op.results if x in chosen}
    return b.finish(region.params, region.results, env)


def _run(region: Region, context: Context) -> Region | None:
    return each_region(region, _fenced)


FENCES = Pass(
    "fences",
    "Keeps XLA from copying a tangle of scalar code, or a chain of sums, many times.",
    _run,
    is_phi_calculus=False,
)
