"""A function at given arguments, compiled ahead of time: for explaining, timing and tuning."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench import devices
from workbench.api.calls import Traced, name_of, trace, unwrapped, wrapped
from workbench.api.transforms import (
    Argnums,
    Function,
    coarsen,
    differentiated_positions,
    value_and_grad,
    wrapped_call,
)
from workbench.config import Config
from workbench.pipeline import launch
from workbench.pipeline.compilation import Compilation, observed
from workbench.xla.options import Options


class Executable(NamedTuple):
    """A function that is ready to call at the subject's arguments."""

    call: Callable[[], Any]
    #: From tracing to the executable.
    compile_s: float | None = None
    #: JAX's compiled object, and the workbench's record, where it has them.
    compiled: Any = None
    compilation: Compilation | None = None
    options: Options | None = None

    @property
    def temp_bytes(self) -> int | None:
        memory = self.compiled and self.compiled.memory_analysis()
        return int(memory.temp_size_in_bytes) if memory else None


@dataclass(frozen=True)
class Subject:
    f: Function
    args: tuple[Any, ...]
    #: None if `f` is taken as it is, and not differentiated.
    argnums: Argnums | None
    has_aux: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return name_of(self.f)

    def function(self, config: Config) -> Function:
        if self.argnums is None:
            return coarsen(self.f, config=config)
        return value_and_grad(self.f, self.argnums, self.has_aux, config=config)

    def by_jax(self, f: Function) -> Function:
        """What JAX alone makes of `f`, which is the subject's function or its equal."""
        return f if self.argnums is None else jax.value_and_grad(f, self.argnums, self.has_aux)

    def wrapped_arguments(self, numbers_too: bool) -> Any:
        positions = differentiated_positions(
            () if self.argnums is None else self.argnums, self.args
        )
        return wrapped_call(self.args, {}, positions, numbers_too)[0]

    @cached_property
    def traced(self) -> tuple[Traced, bool]:
        """The function, and whether its floats are static. They are only if it needs them so."""
        with suppress(Exception):
            return trace(self.f, self.wrapped_arguments(False), {}), False
        return trace(self.f, self.wrapped_arguments(True), {}), True

    def fingerprint(self) -> str:
        return self.traced[0].fingerprint

    @cached_property
    def is_traceable(self) -> bool:
        with suppress(Exception):
            return bool(self.traced)
        return False

    @cached_property
    def _on_device(self) -> "Subject":
        """With its arrays on the device, so that every executable shares them."""

        def moved(leaf: Any) -> Any:
            is_array = isinstance(wrapped(leaf), jax.Array | np.ndarray)
            return jax.device_put(leaf, devices.current()) if is_array else leaf

        return Subject(self.f, jax.tree.map(moved, self.args), self.argnums)

    def _lowered(self, function: Function, numbers_too: bool) -> tuple[Any, list[Any]]:
        """`function` at the arguments, as a function of the traced ones; and those."""
        leaves, tree = jax.tree.flatten(self._on_device.wrapped_arguments(numbers_too))
        leaves = jax.device_put(leaves, devices.current())

        def measured(*leaves: Any) -> Any:
            return wrapped(function(*unwrapped(jax.tree.unflatten(tree, leaves))))

        return jax.jit(measured).lower(*leaves), leaves

    def compiled(self, config: Config, *, every_site: bool = False) -> Executable:
        numbers_too, start = self.traced[1], time.perf_counter()
        with observed(every_site=every_site) as found:
            lowered, leaves = self._lowered(self.function(config), numbers_too)
        compilation = found[0] if found else Compilation.start(self.name, config, is_recorded=True)
        options = launch.options_for(config, compilation.context, offers=every_site)
        compiled = launch.compiled_with(lowered, config, compilation.context, options)
        took = time.perf_counter() - start
        return Executable(partial(compiled, *leaves), took, compiled, compilation, options)

    def jitted(self, function: Function) -> Executable | None:
        """`jax.jit(function)`, with floats static if it needs them so; None if JAX refuses it."""
        for numbers_too in (False, True):
            start = time.perf_counter()
            # JAX refuses Python's control flow with the one, and reversing a while with the other.
            with suppress(TypeError, ValueError, jax.errors.JAXIndexError):
                lowered, leaves = self._lowered(function, numbers_too)
                compiled = lowered.compile()
                return Executable(partial(compiled, *leaves), time.perf_counter() - start, compiled)
        return None
