"""A kernel as a function of JAX's arrays."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from workbench import devices
from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.cuda.kernel import CudaKernel
from workbench.compiler.backends.kernel import pairs
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.ir.nodes import Region

Processor = Machine | Card
#: A region as it is to be emitted, with its schedule.
Plan = tuple[Region, Schedule]


class KernelError(RuntimeError):
    """A kernel could not be built."""


class KernelCall:
    """Computes `region`. The code is generated at the first call, since many are never lowered.

    `planned` makes its plan from a compilation's context: now from `context`, and later from any
    that the tuner has. An error in that is raised at the first call.
    """

    def __init__(
        self, region: Region, planned: Callable[[Any], Plan], context: Any, machine: Processor
    ) -> None:
        self.region, self.planned, self._machine = region, planned, machine
        self._plan: Plan | Exception
        try:
            self._plan = planned(context)
        except Exception as error:
            self._plan = error

    def generated(self, plan: Plan, *, is_located: bool = False) -> Kernel | CudaKernel:
        """The code for a plan, which is spent."""
        if isinstance(self._machine, Card):
            return CudaKernel.of(*plan, self._machine, is_located)
        return Kernel.of(*plan, self._machine, devices.cores(), is_located)

    @cached_property
    def kernel(self) -> Kernel | CudaKernel:
        try:
            if isinstance(self._plan, Exception):
                raise self._plan
            kernel = self.generated(self._plan)
            kernel.load()
        except Exception as error:
            self._plan = error
            raise KernelError(f"{type(error).__name__}: {error}") from error
        return kernel

    def __call__(self, *args: Any) -> list[Any]:
        given = zip(args, self.region.params, strict=True)
        operands = (part for x, own in given for part in pairs.taken_apart(x, own.type))
        parts, types = iter(self.kernel(*operands)), [x.type for x in self.region.results]
        return [pairs.put_together([next(parts) for _ in pairs.part_types(x)], x) for x in types]
