"""The last passes, which run on what JAX's transformations have made of the generated code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.frontend.primitives import strong
from workbench.ir.nodes import Loop, Op, Opaque, Region
from workbench.pipeline.compilation import Compilation

Function = Callable[..., Sequence[Any]]


def _sweeps(op: Op) -> bool:
    if isinstance(op, Opaque):
        return op.holds_loop
    if isinstance(op, Loop):
        return not op.is_fallback
    return any(map(_has_sweeps, op.regions))


def _has_sweeps(region: Region) -> bool:
    return any(map(_sweeps, region.ops))


def has_work(compilation: Compilation) -> bool:
    """Whether the program is for a CPU, and has a loop other than a fallback."""
    is_on = compilation.context.backend == "cpu" and compilation.config.phi_calculus
    return is_on and compilation.module is not None and _has_sweeps(compilation.body)


class Lowering:
    """Rewrites each jaxpr that comes of a compilation's code. The trace is that of `first`."""

    def __init__(self, compilation: Compilation, failed: Callable[[Compilation, Exception], None]):
        self._compilation, self._failed = compilation, failed
        self._x64 = jax.enable_x64.value
        self._first: tuple[Any, Function] | None = None

    def first(self, jaxpr: Any) -> None:
        """Rewrite it now, in case that it is lowered as it is."""
        jaxpr = compat.expanded(jaxpr)
        self._first = jaxpr, self._rewritten(self._compilation, jaxpr)

    def __call__(self, jaxpr: Any, platforms: Sequence[str]) -> Function:
        if tuple(platforms) != ("cpu",):
            return _as_it_is(jaxpr)
        jaxpr = compat.expanded(jaxpr)
        if self._first is not None and self._first[0] is jaxpr:
            return self._first[1]
        compilation = self._compilation.fork(self._compilation.config)
        try:
            with jax.enable_x64(self._x64):
                return self._rewritten(compilation, jaxpr)
        except Exception as error:
            self._failed(compilation, error)
            return _as_it_is(jaxpr)

    @staticmethod
    def _rewritten(compilation: Compilation, jaxpr: Any) -> Function:
        if (module := compilation.lower(jaxpr)) is None:
            return _as_it_is(jaxpr)
        run = module.load()
        return _as_it_is(jax.make_jaxpr(lambda *xs: run(*map(strong, xs)))(*jaxpr.in_avals))


def _as_it_is(jaxpr: Any) -> Function:
    function: Function = jaxpr_as_fun(jaxpr)
    return function
