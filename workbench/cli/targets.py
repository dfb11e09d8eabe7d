"""The program that a command is about: one from the gallery, or a function in the user's file."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from workbench.api.calls import Function
from workbench.config import Config
from workbench.experiments.runs import labelled
from workbench.gallery import EXAMPLES, Example


class UsageError(Exception):
    """The command cannot do what it was asked. The message says why."""


class Target(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    baseline: Function | None


def example_named(name: str) -> Example:
    if name not in EXAMPLES:
        nearest = difflib.get_close_matches(name, EXAMPLES, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(EXAMPLES)}."
        raise UsageError(
            f"the gallery has no program {name!r}. {hint} For your own, write FILE.py:NAME."
        )
    return EXAMPLES[name]


@contextmanager
def target(spec: str, size: str | None) -> Iterator[Target]:
    """The gallery runs in float64, and a file as it sets JAX up."""
    if ":" in spec or spec.endswith(".py"):
        function, module = function_in(spec)
        with labelled(target=spec, size=size):
            yield Target(function, _arguments(module, spec, size), None)
        return
    example = example_named(spec)
    if size is not None and size not in example.sizes:
        raise UsageError(f"{spec} has no size {size!r}; it has: {', '.join(example.sizes)}")
    size = size or "large"
    with jax.enable_x64(True), labelled(target=spec, size=size, seed=0):
        yield Target(*example.at(size), example.baseline(size))


def function_in(spec: str) -> tuple[Function, ModuleType]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"name a function in the file, as in {file or spec}:loss")
    module = _imported(Path(file))
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{file} defines no function {name!r}")
    return function, module


def _arguments(module: ModuleType, spec: str, size: str | None) -> tuple[Any, ...]:
    file, _, name = spec.rpartition(":")
    holder = next((key for key in (f"{name}_args", "example_args") if hasattr(module, key)), None)
    if holder is None:
        raise UsageError(
            f"{file} supplies no example arguments: define {name}_args or example_args there, "
            "as a tuple or as a function that returns one"
        )
    given = getattr(module, holder)
    sizes = [] if size is None else [int(size) if size.isdecimal() else size]
    try:
        inspect.signature(given if callable(given) else lambda: given).bind(*sizes)
    except TypeError:
        remedy = "make it a function of the size" if sizes else "give --size"
        raise UsageError(
            f"{holder} in {file} takes {'no' if sizes else 'a'} size: {remedy}"
        ) from None
    args = given(*sizes) if callable(given) else given
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"{holder} in {file} must be a tuple of arguments, not {type(args).__name__}"
        )
    return tuple(args)


def _imported(path: Path) -> ModuleType:
    """As `python FILE` would, but its `__main__` block does not run."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"workbench_target_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module


def config_from(path: Path | None) -> Config:
    try:
        return Config() if path is None else Config.load(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
