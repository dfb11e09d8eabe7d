"""A kernel as a function of JAX's arrays."""

from functools import cached_property
from typing import Any

from workbench import devices
from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.kernel import pairs
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.ir.nodes import Region


class KernelError(RuntimeError):
    """A kernel could not be built."""


class KernelCall:
    """Computes `region`. The code is generated at the first call, since many are never lowered.

    `plan` is the region as it is to be emitted, with its schedule; or the error in making that.
    """

    def __init__(
        self, region: Region, plan: tuple[Region, Schedule] | Exception, machine: Machine
    ) -> None:
        self.region, self._plan, self._machine = region, plan, machine

    @cached_property
    def kernel(self) -> Kernel:
        try:
            if isinstance(self._plan, Exception):
                raise self._plan
            kernel = Kernel.of(*self._plan, self._machine, devices.cores())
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
