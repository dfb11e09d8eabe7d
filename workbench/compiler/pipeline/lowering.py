"""The last passes, which run on what JAX's transformations have made of the generated code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from workbench import compat
from workbench.compiler.backends.call import KernelCall, KernelError
from workbench.compiler.cost import target
from workbench.compiler.cost.kernels import has_large_arrays
from workbench.compiler.frontend.primitives import strong
from workbench.compiler.ir.emit import Module
from workbench.compiler.ir.nodes import Region
from workbench.compiler.pipeline.compilation import Compilation
from workbench.runtime.late import as_it_is

Function = Callable[..., Sequence[Any]]


def has_work(compilation: Compilation) -> bool:
    """Whether the program has large arrays that a kernel may take, or has a loop or had one."""
    context = compilation.context
    is_on = compilation.config.phi_calculus
    # A config that changes the layout, fusion or tiling was made for XLA's code.
    is_free = compilation.scheduled is None or compilation.config.decides("kernel")
    is_dense = is_free and context.fuses_arrays and has_large_arrays(compilation.body)
    return is_on and compilation.module is not None and (context.has_loops or is_dense)


class Lowering:
    """Rewrites each jaxpr that comes of a compilation's code. The trace is that of `first`."""

    def __init__(self, compilation: Compilation, failed: Callable[[Compilation, Exception], None]):
        self._compilation, self._failed = compilation, failed
        self._x64 = jax.enable_x64.value
        self._first: tuple[Any, Module | None] | None = None
        #: The region of each kernel that has been built, by the name of its target.
        self.kernels: dict[str, Region] = {}

    def first(self, jaxpr: Any) -> None:
        """Rewrite the untransformed jaxpr eagerly, since it is usually the one that is lowered."""
        self._first = jaxpr, self._compilation.lower(compat.expanded(jaxpr))

    def region(self, jaxpr: Any) -> Region:
        """The IR that runs in place of `jaxpr`."""
        if self._first and compat.is_pruned_from(jaxpr, self._first[0]):
            return self._compilation.body
        compilation = self._compilation.fork(self._compilation.config)
        with jax.enable_x64(self._x64), compat.classic_primitives():
            compilation.lower(compat.expanded(jaxpr))
        return compilation.body

    def __call__(self, jaxpr: Any, destination: compat.Destination) -> Function:
        platform, *others = destination.platforms
        if others:
            return as_it_is(jaxpr)
        with jax.enable_x64(self._x64), compat.classic_primitives():
            return self._rewritten(jaxpr, platform, _kernels_obstacle(destination))

    def _rewritten(self, jaxpr: Any, platform: str, obstacle: str | None) -> Function:
        compilation = self._compilation.fork(self._compilation.config)
        context = compilation.context
        context.kernels_obstacle = obstacle
        # Its arguments may be on another kind of device than the default one.
        if is_elsewhere := platform != context.target.lowering:
            context.target = target.for_lowering(platform)
        first = None if is_elsewhere or obstacle else self._first
        try:
            if first and compat.is_pruned_from(jaxpr, first[0]):
                return self._traced(first[1], jaxpr)
            return self._traced(compilation.lower(compat.expanded(jaxpr)), jaxpr)
        except Exception as error:
            self._failed(compilation, error)
            if isinstance(error, KernelError):
                return self._rewritten(jaxpr, platform, str(error))
            return as_it_is(jaxpr)

    def _traced(self, module: Module | None, jaxpr: Any) -> Function:
        if module is None:
            return as_it_is(jaxpr)
        run = module.load()
        traced = jax.make_jaxpr(lambda *xs: run(*map(strong, xs)))(*jaxpr.in_avals)
        calls = (x for x in module.namespace.values() if isinstance(x, KernelCall))
        self.kernels |= {call.kernel.load(): call.region for call in calls}
        return as_it_is(traced)


def _kernels_obstacle(destination: compat.Destination) -> str | None:
    if destination.is_exported:
        return "it is being exported, and a kernel exists only in this process"
    return "its arrays are divided among devices" if destination.is_partitioned else None
