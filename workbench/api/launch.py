"""`jax.jit`, with the compiler options and kernel partitions of a config."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from workbench import compat
from workbench.compiler.cost import target
from workbench.compiler.passes.codegen.options import FLAGS, Options, compiler_options
from workbench.compiler.passes.codegen.partitions import PARTITIONS, with_partitions
from workbench.compiler.passes.schedule.fusion import FUSE
from workbench.compiler.passes.schedule.layout import DOT_FORM
from workbench.compiler.rewrite import Context
from workbench.config import Config, ConfigWarning, decision_named, listed
from workbench.warning import warn

Function = Callable[..., Any]

#: These put barriers in, which some releases of XLA keep only when an option asks them to.
_WITH_BARRIERS = (FUSE.name, DOT_FORM.name)

#: The configs of the executables that are being traced.
_enclosing: ContextVar[tuple[Config, ...]] = ContextVar("enclosing", default=())
_may_trace = ContextVar("may_trace", default=True)


@contextmanager
def enclosed_by(config: Config) -> Iterator[None]:
    """What is traced within this is part of an executable that has the options of `config`."""
    token = _enclosing.set((*_enclosing.get(), config))
    try:
        yield
    finally:
        _enclosing.reset(token)


def options_for(config: Config, context: Context, *, offers: bool = False) -> Options:
    return compiler_options(context, offers=offers, has_barriers=config.decides(*_WITH_BARRIERS))


def compiled_with(lowered: Any, config: Config, context: Context, options: Options) -> Any:
    if not config.decides(PARTITIONS.name) or context.backend != "cpu":
        return lowered.compile(compiler_options=options)
    with compat.editing_hlo(functools.partial(with_partitions, context)):
        return lowered.compile(compiler_options=options)


def executable_decisions(*, has_barriers: bool = True) -> list[str]:
    """Those that XLA takes only for a whole executable."""
    names = [PARTITIONS.name, *(flag.decision.name for flag in FLAGS)]
    if has_barriers and not target.current().facts["keeps_barriers"]:
        names += _WITH_BARRIERS
    return names


def _of_executable(config: Config) -> list[str]:
    """The keys of such decisions."""
    names = executable_decisions(has_barriers=config.decides(*_WITH_BARRIERS))
    return [
        key
        for key, choice in config.decisions.items()
        if key.partition("@")[0] in names and choice != decision_named(key).choices[0]
    ]


class _Unseen(Exception):
    """The arguments have a new signature, which is to be compiled with the HLO being edited."""


class Jitted:
    """`whole` has the config's XLA options. Inside another trace, `nested` is called instead."""

    def __init__(self, function: Function, config: Config, **options: Any) -> None:
        self._config, self._keys = config, _of_executable(config)

        @functools.wraps(function, updated=())
        def enclosed(*args: Any, **kwargs: Any) -> Any:
            if not _may_trace.get():
                raise _Unseen
            with enclosed_by(config):
                return function(*args, **kwargs)

        self.nested = self.whole = jax.jit(enclosed, **options)
        self._is_partitioned = False
        if self._keys:
            self._context = Context(config, target.current())
            self._is_partitioned = (
                config.decides(PARTITIONS.name) and self._context.backend == "cpu"
            )
            given = options.pop("compiler_options", None) or {}
            self.nested = jax.jit(enclosed, **options)
            own = options_for(config, self._context) | given
            self.whole = jax.jit(enclosed, **options, compiler_options=own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.whole is self.nested:
            return self.nested(*args, **kwargs)
        if not compat.is_top_level():
            self._warn_of_lost()
            return self.nested(*args, **kwargs)
        if not self._is_partitioned:
            return self.whole(*args, **kwargs)
        token = _may_trace.set(False)
        try:
            return self.whole(*args, **kwargs)
        except _Unseen:
            pass
        finally:
            _may_trace.reset(token)
        self.whole.trace(*args, **kwargs)
        self._context.used.clear()
        with compat.editing_hlo(functools.partial(with_partitions, self._context)):
            results = self.whole(*args, **kwargs)
        kernels = (key for key in self._keys if key.startswith(f"{PARTITIONS.name}@"))
        if lost := [key for key in kernels if key not in self._context.used]:
            message = f"XLA splits no kernel here that matches {listed(self._config, lost)}"
            warn(f"{message}. The rest of the config applies", ConfigWarning)
        return results

    def _warn_of_lost(self) -> None:
        own, outer = self._config.decisions, _enclosing.get()
        lost = [key for key in self._keys if all(x.decisions.get(key) != own[key] for x in outer)]
        if lost:
            warn(
                f"{listed(self._config, lost)} cannot apply under jax.jit, jax.grad or another "
                "transformation, since XLA takes options only for a whole executable. Compile the "
                "outermost function with wb.jit(step, config=config)",
                ConfigWarning,
            )
