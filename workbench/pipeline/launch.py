"""`jax.jit`, with the compiler options and kernel partitions of a config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from workbench import compat
from workbench.config import Config
from workbench.cost import target
from workbench.driver import Context
from workbench.passes.schedule.fusion import FUSE
from workbench.passes.schedule.layout import DOT_FORM
from workbench.xla.options import FLAGS, Options, compiler_options
from workbench.xla.partitions import PARTITIONS, with_partitions

Function = Callable[..., Any]


def options_for(config: Config, context: Context, *, offers: bool = False) -> Options:
    has_barriers = config.decides(FUSE.name, DOT_FORM.name)
    return compiler_options(context, offers=offers, has_barriers=has_barriers)


def compiled_with(lowered: Any, config: Config, context: Context, options: Options) -> Any:
    if not config.decides(PARTITIONS.name) or context.backend != "cpu":
        return lowered.compile(compiler_options=options)
    with compat.editing_hlo(partial(with_partitions, context)):
        return lowered.compile(compiler_options=options)


def signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(jax.typeof, leaves))


def jitted(function: Function, config: Config) -> Function:
    """XLA takes options only for a whole executable, so inside another they do not apply."""
    nested = jax.jit(function)
    names = (FUSE.name, DOT_FORM.name, PARTITIONS.name, *(flag.decision.name for flag in FLAGS))
    if not config.decides(*names):
        return nested
    context = Context(config, target.current())
    options = options_for(config, context)
    executables: dict[Any, Function] = {}

    def partitioned(*args: Any, **kwargs: Any) -> Any:
        if (key := signature((args, kwargs))) not in executables:
            executables[key] = compiled_with(
                nested.lower(*args, **kwargs), config, context, options
            )
        return executables[key](*args, **kwargs)

    is_partitioned = config.decides(PARTITIONS.name)
    whole = partitioned if is_partitioned else jax.jit(function, compiler_options=options)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (whole if compat.is_top_level() else nested)(*args, **kwargs)

    return call
