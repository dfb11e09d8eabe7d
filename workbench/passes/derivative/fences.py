"""Keeping XLA's compile time in proportion to a long tangle of scalar code, such as a table."""

from workbench.driver import Context, Pass
from workbench.ir.builder import each_region
from workbench.ir.nodes import Region
from workbench.loops.copies import Tangle

#: XLA takes some seconds over this many copies. A loop's body gains more from being left whole.
_MOST_COPIES, _MOST_IN_A_LOOP = 4000, 30_000
_LARGEST_CONE = 8


def _fenced(region: Region, place: str) -> Region | None:
    most, tangle = _MOST_IN_A_LOOP if place else _MOST_COPIES, Tangle(region, lambda x: x.active)
    if len(region.ops) ** 2 < most or tangle.copies() <= most:
        return None
    return tangle.fenced(_LARGEST_CONE)


def _run(region: Region, context: Context) -> Region | None:
    return each_region(region, _fenced)


FENCES = Pass(
    "fences",
    "Keeps XLA from copying a tangle of scalar code many times.",
    _run,
    is_phi_calculus=False,
)
