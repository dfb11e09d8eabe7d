"""Generated code that XLA calls through its foreign function interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from workbench.compiler.backends.kernel.ir import Block
from workbench.compiler.ir.nodes import Source, Type, Value


@dataclass(eq=False)
class Generated(ABC):
    """Calling it with JAX's arrays gives the results of the region that it was made from."""

    #: LLVM IR.
    source: str
    operands: list[Type]
    constants: list[Value]
    results: list[Type]
    scratch_bytes: int
    instructions: int
    #: If it is for reading: its kernel IR, and the lines that the marks in its `source` number.
    located: tuple[Block, list[Source]] | None

    @abstractmethod
    def load(self) -> str:
        """Compile it, unless that has been done, and return the name under which XLA knows it."""

    def layouts(self) -> dict[str, Any]:
        """The options of `ffi_call` for the arrays that are not in row-major order."""
        return {}

    def __call__(self, *args: Any) -> Sequence[jax.Array]:
        """XLA checks no shape, and the shapes are compiled in."""
        if (given := [Type(np.shape(x), x.dtype) for x in args]) != self.operands:
            wanted, got = (", ".join(map(str, own)) for own in (self.operands, given))
            raise TypeError(f"the kernel takes {wanted}, and is given {got}")
        types = [*self.results, Type((self.scratch_bytes,), np.dtype(np.uint8))]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
        call = jax.ffi.ffi_call(self.load(), shapes, vmap_method="sequential", **self.layouts())
        return call(*args, *map(_as_operand, self.constants))[:-1]


def _as_operand(x: Value) -> Any:
    """A decomposition may have a 64-bit constant, which JAX would narrow while x64 is off."""
    is_kept = jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
    return x.const if is_kept else np.ascontiguousarray(x.const).view(np.uint32)
