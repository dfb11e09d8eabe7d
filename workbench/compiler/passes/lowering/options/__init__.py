"""The options of a kernel's schedule: a function in a file for each.

Every file here is read, so a new one needs no mention. The tuner times their decisions on the
kernel alone.
"""

import importlib
import pkgutil

from workbench.compiler.backends.call import Processor
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.ir.nodes import Op, Region
from workbench.compiler.passes.lowering.options.base import FOUND, Draft, width_of
from workbench.compiler.rewrite import Context

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

_OPTIONS = sorted(FOUND, key=lambda option: option.rank)
SCHEDULE_DECISIONS = tuple(decision for option in _OPTIONS for decision in option.decisions)


def scheduled(
    region: Region, at: Op, machine: Processor, context: Context
) -> tuple[Region, Schedule]:
    """`region` is spent."""
    width = width_of(region, machine) if isinstance(machine, Machine) else 1
    plain = Schedule(width, machine.registers, unrolled=1, is_threaded=False)
    kernel = Draft(region, plain, at, context)
    for option in _OPTIONS:
        if isinstance(machine, option.processors):
            option.apply(kernel)
    return kernel.region, kernel.schedule
