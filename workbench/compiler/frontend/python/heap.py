"""The objects that some Python code can reach, and what has changed in them since they were met.

Only the globals and attributes that the code names are followed. So what the rest of the program
keeps beside them, and changes from another thread, is left alone.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.compiler.frontend.python.holders import (
    Attributes,
    Globals,
    Holder,
    Named,
    Place,
    Variable,
    holder_kind,
)
from workbench.compiler.frontend.python.session import current
from workbench.compiler.frontend.python.source import is_library_module
from workbench.compiler.frontend.python.streams import Streams
from workbench.compiler.frontend.python.usage import Usage, usage_of

ATOMS = frozenset((int, float, bool, str, type(None)))

#: Python calls these only when a class is called.
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))
#: A dataclass's own versions of these read every field, and have no part in arithmetic.
_SELDOM_CALLED = _CONSTRUCTORS | {"__eq__", "__hash__", "__repr__", "__str__", "__wrapped__"}

_locked: set[int] = set()


class Reached(NamedTuple):
    thing: Any
    label: str
    #: The variable, attribute or key that it was found under, if code gets at it only by that.
    name: Any = None
    #: It is the class of another object, or a base, and so is not called.
    is_implicit: bool = False


class Heap:
    """All that some functions or objects can reach, outside library code."""

    def __init__(self, *roots: Any) -> None:
        self.usage = Usage()
        self._known_at: int | None = -1
        # Code that is met late may name an attribute of an object that was met early.
        while self._known_at not in (None, len(self.usage)):
            self._walk(roots)
        if not (self.usage.is_reflective or self.usage.may_read_any_global):
            for holder in self.holders.values():
                if isinstance(holder, Named) and holder.keys is not None:
                    holder.assigned = self.usage.stored

    def _walk(self, roots: Iterable[Any]) -> None:
        self.holders: dict[int, Holder] = {}
        self.arrays: list[Reached] = []
        self.streams, self._known_at = Streams(), None
        self._seen: dict[int, Any] = {}
        stack = [Reached(root, "") for root in (*roots, current().failed)]
        while stack:
            if self._is_new(reached := stack.pop()):
                self._seen[id(reached.thing)] = reached.thing
                stack += self._met(reached)

    def _is_new(self, reached: Reached) -> bool:
        thing = reached.thing
        if isinstance(thing, type) and not reached.is_implicit and current().owns(thing):
            self.usage.attributes |= _CONSTRUCTORS
            self.usage.read_attributes |= _CONSTRUCTORS
        is_leaf = type(thing) in ATOMS or isinstance(thing, jax.Array)
        return not is_leaf and id(thing) not in self._seen

    def _usage_so_far(self) -> Usage:
        if self._known_at is None:
            self._known_at = len(self.usage)
        return self.usage

    def _met(self, reached: Reached) -> Iterator[Reached]:
        thing, label = reached[:2]
        self.streams.add(thing)
        if isinstance(thing, np.ndarray):
            self.arrays.append(reached)
        elif isinstance(thing, FunctionType) and current().owns(thing):
            yield from self._reached_by(thing)
        elif isinstance(thing, ModuleType):
            yield from self._in_module(thing, label)
            return
        if (holder := self._holder(reached)) is not None:
            self.holders[id(thing)] = holder
            yield from self._inside(holder, holder.before, reached)
        yield from (Reached(x, label) for x in _parts(thing))
        yield from (Reached(x, label, is_implicit=True) for x in _classes(thing))

    def _inside(self, holder: Holder, keys: Iterable[Any], owner: Reached) -> Iterator[Reached]:
        """What `owner` reaches under these keys."""
        is_cell = isinstance(holder, Variable)
        is_by_name = owner.name is not None if is_cell else holder.keys is not None
        for key in keys:
            if type(x := holder.before[key]) not in ATOMS:
                yield Reached(x, holder.label(key), key if is_by_name else None)

    def _holder(self, reached: Reached) -> Holder | None:
        thing, label = reached[:2]
        if isinstance(thing, CellType):
            return Variable(thing, label)
        if (kind := holder_kind(thing)) is not Attributes:
            return None if kind is None else kind(thing, label)
        if isinstance(thing, FunctionType) and not vars(thing):
            return Attributes(thing, label)
        return Attributes(thing, label, self._attributes_of(thing))

    def _attribute_names(self) -> set[str]:
        return self._usage_so_far().attributes

    def _attributes_of(self, thing: Any) -> Collection[str] | None:
        """Those that count, or None if a library or reflection may get at any."""
        kind, names = thing if isinstance(thing, type) else type(thing), self._attribute_names()
        is_open = self.usage.is_reflective or _is_known_to_a_library(kind)
        if kind is not thing:
            return None if is_open else names
        special = {x for x, own in vars(kind).items() if x[:2] == "__" and callable(own)}
        others = {x for x in vars(kind) if x[:2] != "__"} | _CONSTRUCTORS if is_open else set()
        return names | (special - _SELDOM_CALLED) | others

    def _variables_of(self, function: FunctionType) -> Collection[str]:
        return {*usage_of(function.__code__).globals, *function.__code__.co_freevars}

    def _reached_by(self, function: FunctionType) -> Iterator[Reached]:
        code, names = function.__code__, self._variables_of(function)
        self.usage.add(own := usage_of(code))
        cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
        yield from (Reached(cell, name, name) for cell, name in cells if name in names)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            yield Reached(defaults, "a default argument")
        for name in own.modules:
            yield from (Reached(sys.modules.get(x), x) for x in (name, name.partition(".")[0]))
        variables, named = function.__globals__, own.globals.intersection(names)
        if own.may_read_any_global:
            named = {name for name in list(variables) if name[:1] != "_"}
        yield from self._in_globals(variables, named, function)

    def _in_module(self, module: ModuleType, label: str) -> Iterator[Reached]:
        if not is_library_module(module.__name__):
            names = self._attribute_names()
            every = {x for x in list(vars(module)) if x[:2] != "__"}
            yield from self._in_globals(
                vars(module), every if self.usage.is_reflective else names, module
            )

    def _in_globals(self, variables: dict[str, Any], names: set[str], by: Any) -> Iterator[Reached]:
        holder = self.holders.get(id(variables))
        keys = {*names, *(holder.keys or ())} if holder else set(names)
        if holder is None or keys != holder.keys:
            holder = self.holders[id(variables)] = Globals(variables, "", keys)
        return self._inside(holder, sorted(names & holder.before.keys()), Reached(by, ""))

    def changes(self) -> dict[Place, Any]:
        return {
            Place(holder, key): value
            for holder in self.holders.values()
            for key, value in holder.changes().items()
        }

    def restore(self) -> None:
        for holder in self.holders.values():
            if holder.changes():
                holder.restore()

    @contextmanager
    def arrays_locked(self) -> Iterator[None]:
        """NumPy arrays are too large to copy, so a write to one is made to raise."""
        arrays = [x.thing for x in self.arrays if x.thing.flags.writeable]
        for array in arrays:
            _locked.add(id(array))
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(arrays, key=lambda each: each.base is not None):
                array.flags.writeable = True
                _locked.discard(id(array))


def is_writeable(array: np.ndarray) -> bool:
    """Whether it is so for the user, though a block that is being traced may have locked it."""
    return id(array) in _locked or array.flags.writeable


def is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def _is_known_to_a_library(kind: type) -> bool:
    bases = (x for x in kind.__mro__ if not is_standard(x))
    return jax.tree_util.is_tree_node(kind) or not all(map(current().owns, bases))


def _parts(thing: Any) -> Iterable[Any]:
    """What an object refers to for good."""
    if isinstance(thing, tuple | frozenset):
        return thing
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, staticmethod | classmethod):
        return (thing.__func__,)
    if isinstance(thing, property):
        return thing.fget, thing.fset
    # A built-in method, such as a list's `append`, knows its object.
    return (getattr(thing, "__self__", None),) if type(thing) is type(len) else ()


def _classes(thing: Any) -> Iterable[type]:
    if isinstance(thing, type):
        return thing.__bases__ if current().owns(thing) else ()
    return (type(thing),)
