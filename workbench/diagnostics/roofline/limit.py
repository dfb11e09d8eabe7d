"""The limit of an executable: the longest of the times of its arithmetic, traffic and chain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any
from weakref import WeakKeyDictionary

from workbench.api.subject import Executable
from workbench.compiler.backends.cpu.machine import host
from workbench.diagnostics.roofline import rates
from workbench.diagnostics.roofline.chain import chain_seconds
from workbench.diagnostics.roofline.iterations import runs_of
from workbench.diagnostics.roofline.operations import ADDITION, DIVISION, FUNCTION, MULTIPLICATION
from workbench.diagnostics.roofline.program import program_of
from workbench.diagnostics.roofline.work import work_of
from workbench.warning import warn


@dataclass(frozen=True)
class Limit:
    """The least time that each of three needs of a compiled program would take on this machine.

    Attributes:
        arithmetic_s: Its floating-point operations, with every core and vector lane at work.
        traffic_s: Reading its inputs and writing its results, once each.
        chain_s: Its longest chain of operations of which each waits for the one before.
        omitted: The operations whose arithmetic is not known, and so is left out.
    """

    arithmetic_s: float
    traffic_s: float
    chain_s: float
    omitted: tuple[str, ...] = ()

    @property
    def parts(self) -> dict[str, float]:
        return {"arithmetic": self.arithmetic_s, "traffic": self.traffic_s, "chain": self.chain_s}

    @property
    def seconds(self) -> float:
        return max(self.parts.values())

    @property
    def limited_by(self) -> str:
        """The part that takes longest: "arithmetic", "traffic" or "chain"."""
        return max(self.parts, key=self.parts.__getitem__)


def limit_at(jaxpr: Any, args: Sequence[Any], on: rates.Rates) -> Limit:
    """That of a closed jaxpr. It is run at `args` only to count the iterations of while loops."""
    program = program_of(jaxpr)
    runs = runs_of(program, args)
    work = work_of(program, runs)
    adding, multiplying, dividing, functions = (
        sum(count * on.throughput[key] for key, count in work.arithmetic.items() if key[0] is unit)
        for unit in (ADDITION, MULTIPLICATION, DIVISION, FUNCTION)
    )
    # Any product may be fused with a sum, and the divider works beside the other units.
    return Limit(
        float(max(max(adding, multiplying) + functions, dividing)),
        work.nbytes / on.bandwidth(work.nbytes),
        chain_seconds(program, runs, on.latency),
        tuple(sorted(work.omitted)),
    )


_known: WeakKeyDictionary[Any, Limit | None] = WeakKeyDictionary()


def limit_of(executable: Executable, seconds: float) -> Limit | None:
    """None unless the workbench compiled it, for a processor whose rates can be measured.

    If it ran in fewer `seconds` than its limit, the machine was slow while its rates were measured.
    """
    compilation, call = executable.compilation, executable.call
    if compilation is None or compilation.context.backend != "cpu" or host().obstacle:
        return None
    try:
        if call not in _known:
            _known[call] = limit_at(executable.jaxpr, executable.args, rates.measured())
        if (limit := _known[call]) and limit.seconds > seconds:
            _known[call] = limit_at(executable.jaxpr, executable.args, rates.measured(again=True))
    except Exception as error:
        # That is no reason to lose the measurement.
        _known[call] = None
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        warn(f"the limit of {compilation.name} is not known: {why}", RuntimeWarning)
    return _known[call]


def limit_and_share(
    executable: Executable, samples: Iterable[float]
) -> tuple[Limit | None, float | None]:
    """The share is the limit divided by the median of the times in `samples`."""
    limit = limit_of(executable, seconds := float(median(samples)))
    return limit, None if limit is None else limit.seconds / seconds
