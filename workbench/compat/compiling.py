"""What is asked of XLA in ways that JAX does not support."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import xla

from workbench.compat.private import private, switched_off

_hook_lock = threading.Lock()


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """Within this, JAX's persistent cache is neither read nor written."""
    # Some releases remember whether it was on at the first compilation.
    compilation_cache.reset_cache()
    try:
        with switched_off("enable_compilation_cache"):
            yield
    finally:
        compilation_cache.reset_cache()


@contextmanager
def editing_hlo(edit: Callable[[str], str]) -> Iterator[None]:
    """Within this, the text of each optimised CPU module goes through `edit`.

    The hook is global to the process, and JAX's persistent cache would skip it.
    """
    names = "HloPrintOptions", "HloModule", "hlo_module_from_text"
    options, module, parse = (private(f"jaxlib._hlo.{name}") for name in names)

    def transform(serialised: bytes) -> bytes | None:
        if not (options and module and parse):
            return None
        (own := options()).print_large_constants = True
        text = module.from_serialized_hlo_module_proto(serialised).to_string(own)
        edited = edit(text)
        return None if edited == text else bytes(parse(edited).as_serialized_hlo_module_proto())

    with _hook_lock, compiling_afresh():
        xla.register_hlo_module_transformation(transform, name=__name__, platforms="cpu")
        try:
            yield
        finally:
            xla.clear_hlo_module_transformation(__name__, platforms="cpu")


def profiled(run: Callable[[], None]) -> Any:
    """The `ProfileData` of `run()`. `jax.profiler.trace` would take ten times as long, on files."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    if (start := private("jaxlib._profiler.ProfilerSession")) is None:
        raise RuntimeError("this release of jaxlib has no ProfilerSession to take a profile with")
    session = start(options)
    try:
        run()
    finally:
        serialised = session.stop()
    return jax.profiler.ProfileData.from_serialized_xspace(serialised)
