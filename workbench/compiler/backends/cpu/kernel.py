"""A region of the tensor IR as one call of machine code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from workbench.compiler.backends.cpu.loading import MOST_THREADS, load, with_handler
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.cpu.module import Module
from workbench.compiler.backends.cpu.render import render
from workbench.compiler.backends.kernel.ir import Block
from workbench.compiler.backends.kernel.lower import lowered
from workbench.compiler.backends.kernel.memory import placed, prune
from workbench.compiler.backends.kernel.prepare import prepared
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.ir.nodes import Region, Source, Type, Value


@dataclass(eq=False)
class Kernel:
    """Calling it with JAX's arrays gives the region's results."""

    machine: Machine
    #: LLVM IR.
    source: str
    operands: list[Type]
    constants: list[Value]
    results: list[Type]
    scratch_bytes: int
    instructions: int
    #: If it is for reading: its kernel IR, and the lines that the marks in its `source` number.
    located: tuple[Block, list[Source]] | None = None

    @classmethod
    def of(
        cls,
        region: Region,
        schedule: Schedule,
        machine: Machine,
        cores: int,
        is_located: bool = False,
    ) -> "Kernel":
        """`region` is spent. The `cores` have no bearing on the results."""
        operands, results = [x.type for x in region.params], [x.type for x in region.results]
        body, constants = lowered(prepared(region), schedule)
        prune(body)
        scratch, nodes = placed(body), list(body.walk())
        shared = (x.attribute[0].params[0].attribute for x in nodes if x.op == "parallel")
        threads = min(cores, MOST_THREADS, max(shared, default=1))
        count = len(operands) + len(constants) + len(results)
        lines = list[Source]()
        module = Module(scratch, threads, lines if is_located else None)
        source = with_handler(
            render(body, module, count, is_linux="linux" in machine.triple),
            count + 1,
            threads,
        )
        nbytes, located = scratch.nbytes(threads), (body, lines) if is_located else None
        return cls(machine, source, operands, constants, results, nbytes, len(nodes), located)

    def load(self) -> str:
        """Compile it, unless that has been done, and return the name under which XLA knows it."""
        return load(self.source, self.machine)

    def __call__(self, *args: Any) -> Sequence[jax.Array]:
        """XLA checks no shape, and the shapes are compiled in."""
        if (given := [Type(np.shape(x), x.dtype) for x in args]) != self.operands:
            wanted, got = (", ".join(map(str, own)) for own in (self.operands, given))
            raise TypeError(f"the kernel takes {wanted}, and is given {got}")
        types = [*self.results, Type((self.scratch_bytes,), np.dtype(np.uint8))]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
        call = jax.ffi.ffi_call(self.load(), shapes, vmap_method="sequential")
        return call(*args, *map(_as_operand, self.constants))[:-1]


def _as_operand(x: Value) -> Any:
    """A decomposition may have a 64-bit constant, which JAX would narrow while x64 is off."""
    is_kept = jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
    return x.const if is_kept else np.ascontiguousarray(x.const).view(np.uint32)
