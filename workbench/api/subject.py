"""A function at given arguments, compiled ahead of time: for explaining, timing and tuning."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from workbench import devices
from workbench.api import launch, modules
from workbench.api.calls import Argnums, Call, Function, name_of, unwrapped, wrapped
from workbench.api.compiling import differentiated_positions
from workbench.api.data import unstaged
from workbench.api.numbers import is_too_fine
from workbench.api.traced import Traced, trace, traced_numbers
from workbench.api.transforms import coarsen, counted_from_first, value_and_grad
from workbench.compiler.passes.codegen.options import Options
from workbench.compiler.pipeline.compilation import Compilation, observed
from workbench.config import Config


class Executable(NamedTuple):
    """A function that is ready to call at the subject's arguments."""

    call: Callable[[], Any]
    #: From tracing to the executable.
    compile_s: float | None = None
    #: JAX's compiled object, and the workbench's record, where it has them.
    compiled: Any = None
    compilation: Compilation | None = None
    options: Options | None = None
    #: If the workbench compiled it: the closed jaxpr, and the arrays that `call` gives to that.
    jaxpr: Any = None
    args: Sequence[Any] = ()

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
    kwargs: dict[str, Any] = field(default_factory=dict, kw_only=True)
    #: What is done to the whole closed jaxpr before it is lowered.
    edit: Callable[[Any], Any] | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return name_of(self.f)

    def function(self, config: Config) -> Function:
        if self.argnums is None:
            return coarsen(self.f, config=config)
        return value_and_grad(self.f, self.argnums, self.has_aux, config=config)

    @cached_property
    def pure(self) -> "Subject":
        """What is compiled and timed. It changes no module, and JAX sees it with no summary."""
        call = modules.opened(self.args, self.kwargs, self.positions, False)
        if call is None:
            own: Any = {"has_aux": self.has_aux, "kwargs": self.kwargs}
            return Subject(unstaged(self.f), self.args, self.argnums, **own)
        count, is_varied = len(self.args), self.argnums is not None
        f = modules.Pure(unstaged(self.f), has_aux=self.has_aux if is_varied else None)
        argnums = None if self.argnums is None else counted_from_first(self.argnums, count)
        return Subject(f, call.args, argnums, has_aux=is_varied, kwargs=call.kwargs)

    def on_pure_args(self, f: Function) -> Function:
        """`f` takes the subject's own arguments."""
        own = self.pure.f
        return own.around(f) if isinstance(own, modules.Pure) else f

    def by_jax(self, f: Function) -> Function:
        """What JAX alone makes of `f`, which is the pure subject's function or its equal."""
        pure = self.pure
        return f if pure.argnums is None else jax.value_and_grad(f, pure.argnums, pure.has_aux)

    @property
    def positions(self) -> set[int]:
        return differentiated_positions(() if self.argnums is None else self.argnums, self.args)

    @cached_property
    def call(self) -> Call:
        return Call(self.pure.args, self.pure.kwargs, self.positions)

    @property
    def choices(self) -> list[Any]:
        """The arguments and keywords, wrapped: with the floats traced, and then static."""
        return [self.call.wrapped(x) for x in dict.fromkeys([self.call.floats, ()])]

    @cached_property
    def _tracing(self) -> tuple[Traced, int]:
        """With the first of the `choices` that keeps the function's meaning."""
        *others, last = self.choices
        for args in others:
            with suppress(Exception):
                traced = trace(self.pure.f, args[0], args[1], self.positions)
                if traced.arithmetic.is_exact(traced_numbers(args)):
                    return traced, 0
        return trace(self.pure.f, last[0], last[1], self.positions), -1

    @property
    def traced(self) -> Traced:
        return self._tracing[0]

    @property
    def staged(self) -> Any:
        """The arguments as `traced` has them."""
        return self.choices[self._tracing[1]]

    def fingerprint(self) -> str:
        return self.traced.fingerprint

    @cached_property
    def is_traceable(self) -> bool:
        with suppress(Exception):
            return bool(self.traced)
        return False

    @cached_property
    def spread(self) -> int:
        """The devices that its arguments are sharded over, or that JAX's mesh has."""
        arrays = (x for x in self.call.leaves if isinstance(x, jax.Array))
        concrete = (x for x in arrays if not isinstance(x, jax.core.Tracer))
        return max(
            [1, jax.sharding.get_abstract_mesh().size, *(len(x.devices()) for x in concrete)]
        )

    def _placed(self, arrays: Any) -> Any:
        """What is sharded stays as it is, and JAX puts the rest beside it."""
        return jax.device_put(arrays, devices.current() if self.spread == 1 else None)

    @cached_property
    def _on_device(self) -> "Subject":
        """With its arrays on the device, so that every executable shares them."""

        def moved(leaf: Any) -> Any:
            is_array = isinstance(wrapped(leaf), jax.Array | np.ndarray) and not is_too_fine(leaf)
            return self._placed(leaf) if is_array else leaf

        args, kwargs = jax.tree.map(moved, (self.pure.args, self.pure.kwargs))
        return Subject(self.pure.f, args, self.pure.argnums, kwargs=kwargs)

    def _traced(self, function: Function, choice: int) -> tuple[Any, list[Any]]:
        """`function` at the arguments, as a function of the traced ones; and those."""
        leaves, tree = jax.tree.flatten(self._on_device.choices[choice])
        leaves = self._placed(leaves)

        def measured(*leaves: Any) -> Any:
            args, kwargs = unwrapped(jax.tree.unflatten(tree, leaves))
            return wrapped(function(*args, **kwargs))

        def edited(*leaves: Any) -> Any:
            assert self.edit is not None
            jaxpr, shapes = jax.make_jaxpr(measured, return_shape=True)(*leaves)
            return jax.tree.unflatten(
                jax.tree.structure(shapes), jaxpr_as_fun(self.edit(jaxpr))(*leaves)
            )

        return jax.jit(edited if self.edit else measured).trace(*leaves), leaves

    def compiled(self, config: Config, *, every_site: bool = False) -> Executable:
        choice, start = self._tracing[1], time.perf_counter()
        with observed(every_site=every_site) as found, launch.enclosed_by(config):
            traced, leaves = self._traced(self.pure.function(config), choice)
            lowered = traced.lower()
        compilation = found[0] if found else Compilation.start(self.name, config, is_recorded=True)
        options = launch.options_for(config, compilation.context, offers=every_site)
        compiled = launch.compiled_with(lowered, config, compilation.context, options)
        took, call = time.perf_counter() - start, partial(compiled, *leaves)
        return Executable(call, took, compiled, compilation, options, traced.jaxpr, leaves)

    def jitted(self, function: Function) -> Executable | None:
        """`jax.jit(function)`, with floats static if it needs them so; None if JAX refuses it."""
        first = self._tracing[1] if self.is_traceable else 0
        for choice in dict.fromkeys([first, -1] if self.call.floats else [first]):
            start = time.perf_counter()
            # JAX refuses Python's control flow with the one, and reversing a while with the other.
            with suppress(TypeError, ValueError, jax.errors.JAXIndexError):
                traced, leaves = self._traced(function, choice)
                compiled = traced.lower().compile()
                return Executable(partial(compiled, *leaves), time.perf_counter() - start, compiled)
        return None
