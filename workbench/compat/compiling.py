"""What is asked of XLA in ways that JAX does not support."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import config as _config
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core, xla
from jaxlib import _hlo, _profiler  # type: ignore[attr-defined]

from workbench import devices
from workbench.compat.jaxprs import open_jaxpr

_hook_lock = threading.Lock()


def in_one_thread(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for work on small arrays, in a call that XLA's CPU back end runs in order.

    Among large arrays, it would hand each tiny kernel to another thread.
    """
    if devices.backend() != "cpu":
        return fn(*args)
    # Traced beforehand, so that the attributes go on the call and not on all that is inside it.
    closed, shapes = jax.make_jaxpr(jax.jit(fn), return_shape=True)(*args)
    jaxpr, consts = open_jaxpr(closed)
    (call,) = jaxpr.eqns
    env = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *jax.tree.leaves(args)), strict=True)
    )

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else env[atom]

    with set_xla_metadata(inlineable="false"):
        results = call.primitive.bind(*map(read, call.invars), **call.params)
    env.update(zip(call.outvars, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """Within this, JAX's persistent cache is neither read nor written."""
    # Some releases remember whether it was on at the first compilation.
    compilation_cache.reset_cache()
    try:
        with _config.enable_compilation_cache(False):
            yield
    finally:
        compilation_cache.reset_cache()


@contextmanager
def editing_hlo(edit: Callable[[str], str]) -> Iterator[None]:
    """Within this, the text of each optimised CPU module goes through `edit`.

    The hook is global to the process, and JAX's persistent cache would skip it.
    """

    def transform(serialised: bytes) -> bytes | None:
        options = _hlo.HloPrintOptions()
        options.print_large_constants = True
        text = _hlo.HloModule.from_serialized_hlo_module_proto(serialised).to_string(options)
        edited = edit(text)
        if edited == text:
            return None
        return bytes(_hlo.hlo_module_from_text(edited).as_serialized_hlo_module_proto())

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
    session = _profiler.ProfilerSession(options)
    try:
        run()
    finally:
        serialised = session.stop()
    return jax.profiler.ProfileData.from_serialized_xspace(serialised)
