"""What an option of a kernel's schedule is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.ir.nodes import Op, Region
from workbench.compiler.rewrite import Context, Decision
from workbench.compiler.rewrite.decisions import T

#: LLVM compiles about this many instructions in half a second.
MOST_CODE = 7000


@dataclass
class Draft:
    """A kernel while it is being scheduled. Its decisions are shown at the line of `at`."""

    region: Region
    schedule: Schedule
    at: Op
    context: Context

    def decide(self, decision: Decision[T], default: T) -> T:
        return self.context.decide(decision, self.at.site, default, at=self.at)


Apply = Callable[[Draft], None]


class Option(NamedTuple):
    rank: int
    decisions: tuple[Decision[Any], ...]
    apply: Apply
    processors: tuple[type, ...]


FOUND: list[Option] = []


def option(
    *decisions: Decision[Any], rank: int = 9, on: tuple[type, ...] = (Machine,)
) -> Callable[[Apply], Apply]:
    """A decorator for a function that makes these decisions. Those of lower rank run first.

    It is for a CPU's kernels, unless `on` has `Card`.
    """

    def add(apply: Apply) -> Apply:
        FOUND.append(Option(rank, decisions, apply, on))
        return apply

    return add


def width_of(region: Region, machine: Machine) -> int:
    is_double = any(x.dtype.char == "d" for op in region.walk() for x in op.results)
    return machine.vector_bytes // (8 if is_double else 4)
