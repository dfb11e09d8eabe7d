"""The arithmetic and the memory traffic of one call of a program."""

from collections import defaultdict
from dataclasses import dataclass, field

from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.table import definition
from workbench.diagnostics.roofline.iterations import Runs
from workbench.diagnostics.roofline.operations import FUNCTION, Unit, counts_of, precision_of


@dataclass
class Work:
    #: By the unit, and by the bytes of its numbers.
    arithmetic: dict[tuple[Unit, int], float] = field(default_factory=lambda: defaultdict(float))
    #: Each input that is needed is read once, and each result is written once. Any other traffic,
    #: such as a tape's, could be traded for arithmetic.
    nbytes: float = 0
    #: The names of the operations whose arithmetic is not known.
    omitted: set[str] = field(default_factory=set)


def work_of(program: Region, runs: Runs) -> Work:
    """What is constant, loop-invariant or sliced away counts as a compiler could leave it."""
    demand, work = _Demand(program, runs), Work()
    calls = defaultdict[tuple[Value, int], float](float)
    for op, times in demand.evaluations.items():
        if (counts := counts_of(op)) is None:
            work.omitted.add(spoken(op))
        elif precision := precision_of(op):
            for unit, count in counts.items():
                if unit is FUNCTION:
                    # Functions of one argument, such as its sine and cosine, share their work.
                    key = max(op.args, key=lambda x: not x.is_const), precision
                    calls[key] = max(calls[key], times * count)
                else:
                    work.arithmetic[unit, precision] += times * count
    for (_, precision), count in calls.items():
        work.arithmetic[FUNCTION, precision] += count
    # A small constant may become part of the code.
    inputs = [*program.params, *(x for x in demand.elements if x.is_const and not foldable(x))]
    work.nbytes = sum(x.type.nbytes * min(1, demand.elements[x] / x.size) for x in inputs if x.size)
    work.nbytes += sum(x.type.nbytes for x in set(program.results) if x.op)
    return work


class _Demand:
    """How many elements of each value are needed, summed over all the iterations around it."""

    def __init__(self, program: Region, runs: Runs) -> None:
        self._runs = runs
        #: The times that a value has to be computed, which is 0 for a constant.
        self._versions = defaultdict[Value, float](float)
        self.elements = defaultdict[Value, float](float)
        #: For each operation that is needed, how many times its whole result.
        self.evaluations: dict[Op, float] = {}
        self._forward(program, {})
        self._backward(program)

    def _forward(self, region: Region, invariants: dict[Value, Value]) -> None:
        versions, runs = self._versions, self._runs[region]
        versions |= {x: versions[invariants[x]] if x in invariants else runs for x in region.params}
        for op in region.ops:
            carries = op.carries if isinstance(op, Loop) else []
            for inner in op.regions:
                self._forward(inner, {c.entry: c.init for c in carries if c.next is c.entry})
            most = runs if op.regions else max((versions[x] for x in op.args), default=0)
            versions |= dict.fromkeys(op.results, min(runs, most))

    def _need(self, values: list[Value], times: float) -> None:
        for x in values:
            self.elements[x] += times * x.size

    def _backward(self, region: Region) -> None:
        self._need(region.results, self._runs[region])
        for op in reversed(region.ops):
            if op.regions:
                for inner in op.regions:
                    self._backward(inner)
                reads = op.reads if isinstance(op, Loop) else []
                self._need(op.args[: len(op.args) - len(reads)], self._runs[region])
                for array, row in reads:
                    self.elements[array] += self._needed(row) * row.size
            elif times := max(map(self._needed, op.results), default=0):
                self.evaluations[op] = times
                is_selection = definition(op).selects
                self._need(op.args[is_selection:], times)
                if is_selection:
                    self.elements[op.args[0]] += times * op.result.size

    def _needed(self, x: Value) -> float:
        return min(self._versions[x], self.elements[x] / x.size) if x.size else 0
