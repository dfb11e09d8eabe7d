"""The programs that are named in a command or a sweep: the gallery's, and those in users' files."""

import difflib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from workbench.api.calls import Function
from workbench.experiments.runs import labelled
from workbench.gallery import EXAMPLES, Example


class ProgramError(ValueError):
    """A program cannot be found, or cannot be had at the size that is asked for."""


class Case(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    #: What JAX is given in its place.
    baseline: Function | None = None


@dataclass(frozen=True)
class Program:
    """A function, with its arguments at each size and seed."""

    #: As a command names it, if one can.
    spec: str | None
    make: Callable[[str | None, int], Case]
    x64: bool
    #: Those that it has; or None if it takes any. With none, it has only one.
    sizes: tuple[str, ...] | None
    usual_size: str | None = None

    @contextmanager
    def at(self, size: str | None = None, seed: int = 0) -> Iterator[Case]:
        """Within this, JAX has the program's precision, and rows of the log name it."""
        size = size or self.usual_size
        with jax.enable_x64(self.x64), labelled(target=self.spec, size=size, seed=seed):
            yield self.make(size, seed)


def program_named(spec: str) -> Program:
    """The gallery runs in float64, and a file as it sets JAX up."""
    if ":" not in spec and not spec.endswith(".py"):
        return of_example(example_named(spec))
    file, name = _parts(spec)
    before = jax.enable_x64.value
    try:
        module, x64 = imported(Path(file)), jax.enable_x64.value
    finally:
        if jax.enable_x64.value != before:
            jax.config.update("jax_enable_x64", before)
    function = _function(module, spec)
    holder = next((key for key in (f"{name}_args", "example_args") if hasattr(module, key)), None)
    if holder is None:
        raise ProgramError(
            f"{file} supplies no example arguments: define {name}_args or example_args there, "
            "as a tuple or as a function that returns one"
        )
    return of_function(function, getattr(module, holder), f"{holder} in {file}", spec, x64=x64)


def example_named(name: str) -> Example:
    if name not in EXAMPLES:
        nearest = difflib.get_close_matches(name, EXAMPLES, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(EXAMPLES)}."
        raise ProgramError(
            f"the gallery has no program {name!r}. {hint} For your own, write FILE.py:NAME."
        )
    return EXAMPLES[name]


def of_example(example: Example) -> Program:
    def make(size: str | None, seed: int) -> Case:
        if size is None or size not in example.sizes:
            listed = ", ".join(example.sizes)
            raise ProgramError(f"{example.name} has no size {size!r}; it has: {listed}")
        return Case(*example.at(size, seed), example.baseline(size))

    return Program(example.name, make, True, tuple(example.sizes), "large")


def of_function(f: Function, given: Any, holder: str, spec: str | None, *, x64: bool) -> Program:
    """`given` is a tuple of arguments, or a function to one. That may take a size, and a `seed`."""
    supply: Callable[..., Any] = given if callable(given) else lambda: given
    parameters = inspect.signature(supply).parameters

    def make(size: str | None, seed: int) -> Case:
        seeded = partial(supply, seed=seed) if "seed" in parameters else supply
        sizes = [] if size is None else [int(size) if size.isdecimal() else size]
        try:
            inspect.signature(seeded).bind(*sizes)
        except TypeError:
            remedy = "make it a function of the size" if sizes else "give --size"
            raise ProgramError(f"{holder} takes {'no' if sizes else 'a'} size: {remedy}") from None
        if not isinstance(args := seeded(*sizes), tuple | list):
            raise ProgramError(f"{holder} must be a tuple of arguments, not {type(args).__name__}")
        return Case(f, tuple(args))

    return Program(spec, make, x64, None if set(parameters) - {"seed"} else ())


def at_sizes(
    programs: Sequence[Program], sizes: Sequence[str] | None
) -> list[tuple[Program, str | None]]:
    """Each program at those of the sizes that it has. One that takes no size is taken as it is."""
    if not sizes:
        return [(program, None) for program in programs]
    found: list[tuple[Program, str | None]] = []
    for program in programs:
        own = [size for size in sizes if program.sizes is None or size in program.sizes]
        if program.sizes and not own:
            wanted, listed = " or ".join(map(repr, sizes)), ", ".join(program.sizes)
            raise ProgramError(f"{program.spec} has no size {wanted}; it has: {listed}")
        found += [(program, size) for size in own] or [(program, None)]
    for size in set(sizes).difference(size for _, size in found):
        raise ProgramError(f"none of these programs has the size {size!r}")
    return found


def function_in(spec: str) -> Function:
    return _function(imported(Path(_parts(spec)[0])), spec)


def _parts(spec: str) -> tuple[str, str]:
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise ProgramError(f"name a function in the file, as in {file or spec}:loss")
    return file, name


def _function(module: ModuleType, spec: str) -> Function:
    file, name = _parts(spec)
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        raise ProgramError(f"{file} defines no function {name!r}")
    return function


def imported(path: Path) -> ModuleType:
    """As `python FILE` would, but its `__main__` block does not run."""
    if not path.is_file():
        raise ProgramError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"workbench_target_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise ProgramError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module
