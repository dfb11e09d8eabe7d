"""Keeping XLA's compile time in proportion to a long tangle of scalar code, such as a table.

XLA copies a cheap operation into every kernel that uses it, and with it all that it comes from. It
does not copy a division, so a division by a one that it cannot see stops that.
"""

from collections import Counter

from workbench.driver import Context, Pass
from workbench.ir.analysis import operands
from workbench.ir.builder import Builder, Env, each_region
from workbench.ir.nodes import Region, Value
from workbench.ir.table import Cost, definition, is_native

_LARGEST_VALUE = 16
#: XLA takes some seconds over this many copies. A loop's body gains more from being left whole.
_MOST_COPIES, _MOST_IN_A_LOOP = 4000, 30_000
_LARGEST_CONE = 8


def _copies(region: Region, largest: float) -> tuple[int, set[Value]]:
    """How many operations XLA would copy, with fences after these values; and the values."""
    active = (op for op in region.ops if any(x.active for x in op.results))
    uses = Counter(x for op in active for x in set(operands(op)))
    cones: dict[Value, int] = {}
    total, fenced = 0, set()
    for k, op in enumerate(region.ops):
        if not is_native(op) or definition(op).cost > Cost.CHEAP or op.result.size > _LARGEST_VALUE:
            continue
        cone = 1 << k if definition(op).cost is Cost.CHEAP else 0
        for arg in op.args:
            cone |= cones.get(arg, 0)
        is_shared = op.result.active and uses[op.result] > 1
        if is_shared and cone.bit_count() > largest:
            fenced.add(op.result)
        else:
            cones[op.result] = cone
            total += is_shared * cone.bit_count()
    return total, fenced


def _fenced(region: Region, place: str) -> Region | None:
    most = _MOST_IN_A_LOOP if place else _MOST_COPIES
    if len(region.ops) ** 2 < most or _copies(region, len(region.ops))[0] <= most:
        return None
    b, env, fenced = Builder(), Env(), _copies(region, _LARGEST_CONE)[1]
    for op in region.ops:
        b.copy([op], env)
        env |= {x: b.emit("fence", env[x]) for x in op.results if x in fenced}
    return b.finish(region.params, region.results, env)


def _run(region: Region, context: Context) -> Region | None:
    return each_region(region, _fenced)


FENCES = Pass(
    "fences",
    "Keeps XLA from copying a tangle of scalar code many times.",
    _run,
    is_phi_calculus=False,
)
