"""Which library calls may be made in a traced block, which runs once whatever the data say."""

import io
import random
from types import ModuleType
from typing import Any

import numpy as np

from workbench.compiler.frontend.python.session import StateFound, current, here, refusal
from workbench.compiler.frontend.python.streams import GENERATORS

_RANDOM = ("random", "_random", "numpy.random", "secrets", "uuid")
_OUTPUT = ("logging", "warnings", "time", "tqdm", "matplotlib", "IPython", "subprocess", "_io")
#: With no seed, these take one from the system.
_SEEDED = (np.random.default_rng, np.random.RandomState, random.Random)
#: By a function's name, the packages in which one of that name reads what is outside the process.
_READERS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys(("monotonic", "perf_counter", "time", "time_ns"), ("time",)),
    **dict.fromkeys(("now", "today"), ("datetime",)),
    **dict.fromkeys(("fromfile", "genfromtxt", "load", "loadtxt"), ("numpy", "jax")),
    "open": ("_io", "io"),
    "read_": ("pandas", "pathlib"),
    "urandom": ("nt", "posix"),
    "uuid4": ("uuid",),
}
_IMPURE_BUILTINS = {"print", "input", "open", "breakpoint"}

#: A trial may call nothing else: any other library might count or remember its calls.
_PURE = ("jax", "jaxlib", "numpy", "math", "cmath", "operator", "_operator", "workbench")
_PURE_BUILTINS = """complex dict divmod enumerate frozenset len list map reversed set slice sorted
    tuple zip""".split()


def _is_in(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in packages)


def is_for_output(module: str) -> bool:
    return _is_in(module, _OUTPUT)


def home_of(function: Any) -> str:
    """The module that a callable's code is in, or that of the object whose method it is."""
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        return str((owner if isinstance(owner, type) else type(owner)).__module__)
    if hasattr(function, "__globals__"):
        return str(function.__globals__.get("__name__"))
    named = isinstance(function, type) or owner is not None
    return str(function.__module__ if named else type(function).__module__)


def check_repeatable(function: Any, *args: Any, **kwargs: Any) -> None:
    """Raise, before it moves any stream on, if a call would give another result each time."""
    streams, owner = current().streams, getattr(function, "__self__", None)
    if function is next and args and id(args[0]) in streams:
        raise StateFound.of("an iterator")
    is_unseeded = function in _SEEDED and all(x is None for x in (*args, *kwargs.values()))
    if id(owner) in streams or is_unseeded or isinstance(owner, random.SystemRandom):
        raise StateFound.of("a random generator")
    if _reads_the_system(function):
        raise StateFound(
            f"{function.__name__} may give another result in each call, and compiled code would "
            "call it only once. Call it beforehand, and pass in its result",
            here(),
        )


def may_be_unrepeatable(function: Any) -> bool:
    is_draw = isinstance(getattr(function, "__self__", None), GENERATORS)
    return is_draw or any(function is x for x in (next, *_SEEDED)) or _reads_the_system(function)


def _reads_the_system(function: Any) -> bool:
    """Whether it reads the clock, a file or the system's randomness."""
    name = getattr(function, "__name__", "")
    packages = _READERS.get("read_" if str(name).startswith("read_") else name, ())
    return bool(packages) and _is_in(home_of(function), packages)


def check_call(function: Any) -> None:
    """Raise if a function that is not converted may not be called here."""
    session, home = current(), home_of(function)
    name, owner = getattr(function, "__name__", "this"), getattr(function, "__self__", None)
    is_method = owner is not None and not isinstance(owner, ModuleType)
    if _is_in(home, _RANDOM):
        raise refusal(
            f"{name} would draw once, while tracing, and not each time that this block runs. Draw "
            "beforehand into an array, or use jax.random with a key"
        )
    is_builtin = home == "builtins" and not is_method
    if (
        _is_in(home, _OUTPUT)
        or isinstance(owner, io.IOBase)
        or (is_builtin and name in _IMPURE_BUILTINS)
    ):
        raise refusal(
            f"{name} is a side effect under a traced test. Move it out, or use jax.debug.print or "
            "jax.debug.callback"
        )
    is_container = is_method and isinstance(owner, list | tuple | dict | set)
    is_record = isinstance(function, type) and (
        issubclass(function, tuple) or hasattr(function, "__dataclass_fields__")
    )
    is_pure = (
        _is_in(home, _PURE) or is_container or is_record or (is_builtin and name in _PURE_BUILTINS)
    )
    if session.is_trial and not is_pure:
        raise refusal(f"{name} may have a side effect")
