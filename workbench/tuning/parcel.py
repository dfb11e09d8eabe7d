"""A problem packed for another process, which knows nothing of the notebook it came from."""

import io
import linecache
import marshal
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any

import cloudpickle
import jax
import numpy as np

from workbench import devices
from workbench.compiler.frontend.python.source import is_library_module
from workbench.compiler.passes import order
from workbench.tuning.evaluate import Evaluator
from workbench.tuning.problem import Problem

#: JAX's settings that change a program or its results.
_SETTINGS = """jax_enable_x64 jax_default_matmul_precision jax_default_prng_impl
    jax_threefry_partitionable jax_numpy_dtype_promotion jax_disable_most_optimizations
    jax_num_cpu_devices""".split()


class _Pickler(cloudpickle.Pickler):
    """cloudpickle would drop the file name of a notebook's function, and with it the source. And it
    would copy a library's function with a rule, such as `jax.nn.relu`, which is then not known.
    """

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, jax.custom_jvp | jax.custom_vjp):
            module, name = thing.__module__, getattr(thing, "__name__", "")
            if is_library_module(module) and getattr(sys.modules[module], name, None) is thing:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return super().reducer_override(thing)


@contextmanager
def _unimportable_by_value() -> Iterator[None]:
    """A file that was loaded by its path, as the command loads one, has no name to import it by."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if "." not in name and name != "__main__" and getattr(module, "__name__", None) == name
        if not is_library_module(name) and PathFinder.find_spec(name) is None
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def packed(problem: Problem, fingerprint: str, expected: list[np.ndarray]) -> bytes:
    cells = {
        file: entry
        for file, entry in linecache.cache.items()
        if len(entry) == 4 and not os.path.exists(file) and not file.startswith("<coarsened")
    }
    values = jax.config.values
    settings = {name: values[name] for name in _SETTINGS if name in values}
    added, own = io.BytesIO(), io.BytesIO()
    with _unimportable_by_value():
        _Pickler(added).dump(order.current().added)
        # A copy has none of what the problem has cached.
        _Pickler(own).dump(replace(problem))
    # They are read before the problem is, whose arrays, imports and config depend on them.
    setting = sys.path, settings, devices.name_of(devices.current()), cells, added.getvalue()
    return pickle.dumps((setting, fingerprint, expected, own.getvalue()))


def evaluator_from(parcel: bytes) -> Evaluator:
    (path, settings, device, cells, added), fingerprint, expected, inner = pickle.loads(parcel)
    sys.path[:0] = [entry for entry in path if entry not in sys.path]
    linecache.cache.update(cells)

    def configure() -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        jax.config.update("jax_default_device", devices.resolved(device))

    configure()
    for each in pickle.loads(added):
        order.register(*each)
    problem: Any = pickle.loads(inner)
    configure()
    if problem.fingerprint() != fingerprint:
        raise RuntimeError(
            "in another process it is another program, as when its module has changed"
        )
    return Evaluator(problem, expected)
