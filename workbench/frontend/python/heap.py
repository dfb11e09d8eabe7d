"""What a block of Python changed: the objects that it can reach, compared before and after.

Variables are closure cells, so one mechanism covers them, the items of lists and dicts, and
attributes, whether the block changes them itself or a function that it calls does.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import is_
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import jax
import numpy as np

from workbench.frontend.python.session import current
from workbench.frontend.python.source import codes_in, is_library_module
from workbench.frontend.python.streams import Streams
from workbench.ir.nodes import Source

#: The value of a variable that has not been set.
UNBOUND: Any = type("Unbound", (), {})()

_ATOMS = frozenset((int, float, bool, str, type(None)))


class Lost(NamedTuple):
    """The value of a variable that the paths to here disagree on. It is an error only if read."""

    name: str
    problem: str
    where: Source | None


class Holder:
    """An object whose contents can change, with those contents as they were when it was met."""

    def __init__(self, thing: Any, name: str = "") -> None:
        self.thing, self.name = thing, name
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(self.thing)

    def write(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            del self.thing[key]
        else:
            self.thing[key] = value

    def label(self, key: Any) -> str:
        return f"{self.name}[{key!r}]"

    def changes(self) -> dict[Any, Any]:
        now, before = self.read(), self.before
        if now.keys() == before.keys() and all(map(is_, now.values(), before.values())):
            return {}
        pairs = ((key, now.get(key, UNBOUND)) for key in before | now)
        return {key: value for key, value in pairs if value is not before.get(key, UNBOUND)}

    def restore(self) -> None:
        self.thing.clear()
        self.thing.update(self.before)


class Items(Holder):
    """A list or a deque."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.thing))

    def write(self, key: int, value: Any) -> None:
        if value is UNBOUND:
            while len(self.thing) > key:
                self.thing.pop()
        elif key == len(self.thing):
            self.thing.append(value)
        else:
            self.thing[key] = value

    def restore(self) -> None:
        self.thing.clear()
        self.thing.extend(self.before.values())


class Members(Holder):
    """A set."""

    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self.thing)

    def write(self, key: Any, value: Any) -> None:
        (self.thing.discard if value is UNBOUND else self.thing.add)(key)


class _Named(Holder):
    def label(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def restore(self) -> None:
        for key in self.changes():
            self.write(key, self.before.get(key, UNBOUND))


class Attributes(_Named):
    def read(self) -> dict[Any, Any]:
        return attributes_of(self.thing)

    def write(self, key: str, value: Any) -> None:
        owner: Any = type if isinstance(self.thing, type) else object
        if value is UNBOUND:
            owner.__delattr__(self.thing, key)
        else:
            owner.__setattr__(self.thing, key, value)


class Globals(_Named):
    """The variables of a module. Its other contents are not followed unless code names them."""

    def changes(self) -> dict[Any, Any]:
        return {key: value for key, value in super().changes().items() if key[:2] != "__"}


class Variable(_Named):
    def read(self) -> dict[Any, Any]:
        try:
            return {self.name: self.thing.cell_contents}
        except ValueError:
            lost = current().lost.get(id(self.thing))
            return {self.name: lost} if lost else {}

    def write(self, key: str, value: Any) -> None:
        current().lost.pop(id(self.thing), None)
        self.thing.cell_contents = value
        if value is UNBOUND or isinstance(value, Lost):
            del self.thing.cell_contents
        if isinstance(value, Lost):
            current().lost[id(self.thing)] = value
            # Its identity must not pass to another cell.
            current().cells.append(self.thing)

    def label(self, key: Any) -> str:
        return self.name


class Place(NamedTuple):
    holder: Holder
    key: Any

    @property
    def before(self) -> Any:
        return self.holder.before.get(self.key, UNBOUND)

    def __str__(self) -> str:
        return self.holder.label(self.key)


def attributes_of(thing: Any) -> dict[str, Any]:
    found = dict(getattr(thing, "__dict__", ()))
    for name in () if isinstance(thing, type) else _slots(type(thing)):
        if hasattr(thing, name):
            found[name] = getattr(thing, name)
    return found


def _slots(kind: type) -> list[str]:
    own = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for base in own for k, v in vars(base).items() if type(v) is MemberDescriptorType]


def is_record(thing: Any) -> bool:
    """Whether its attributes are the user's own data."""
    return isinstance(thing, SimpleNamespace) or current().owns(type(thing))


def holder_of(thing: Any, name: str = "") -> Holder | None:
    for kinds, holder in ((dict, Holder), (list | deque, Items), (set, Members)):
        if isinstance(thing, kinds):
            return holder(thing, name)
    is_own = isinstance(thing, type | FunctionType) and current().owns(thing)
    return Attributes(thing, name) if is_own or is_record(thing) else None


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in codes_in(code) for name in each.co_names)


class Heap:
    """All that some functions or objects can reach, outside library code."""

    def __init__(self, *roots: Any) -> None:
        self.holders: dict[int, Holder] = {}
        self.streams = Streams()
        self._arrays: list[np.ndarray] = []
        seen: dict[int, Any] = {}
        stack = [(root, "") for root in (*roots, current().overflowed)]
        while stack:
            thing, name = stack.pop()
            if id(thing) not in seen and not isinstance(thing, jax.Array):
                seen[id(thing)] = thing
                stack += self._met(thing, name)

    def _met(self, thing: Any, name: str) -> Iterator[tuple[Any, str]]:
        holder = Variable(thing, name) if isinstance(thing, CellType) else holder_of(thing, name)
        if holder is not None:
            self.holders.setdefault(id(thing), holder)
            inner = holder.before.items()
            yield from ((x, holder.label(key)) for key, x in inner if type(x) not in _ATOMS)
        self.streams.add(thing)
        if isinstance(thing, np.ndarray):
            self._arrays.append(thing)
        elif isinstance(thing, FunctionType):
            yield from self._reached_by(thing) if holder else ()
        else:
            yield from ((x, name) for x in _parts(thing) if type(x) not in _ATOMS)

    def _reached_by(self, function: FunctionType) -> Iterator[tuple[Any, str]]:
        yield from zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from ((default, "a default argument") for default in defaults)
        names, modules = _names_in(function.__code__), [function.__globals__]
        for module in modules:
            if id(module) not in self.holders:
                self.holders[id(module)] = Globals(module)
            for name in sorted(names & module.keys()):
                value = module[name]
                if not isinstance(value, ModuleType):
                    yield value, name
                elif not is_library_module(value.__name__) and vars(value) not in modules:
                    modules.append(vars(value))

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
        arrays = [array for array in self._arrays if array.flags.writeable]
        for array in arrays:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(arrays, key=lambda each: each.base is not None):
                array.flags.writeable = True


def _parts(thing: Any) -> Iterable[Any]:
    """What an object refers to for good."""
    if isinstance(thing, tuple | frozenset):
        return (*thing, type(thing))
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, staticmethod | classmethod):
        return (thing.__func__,)
    if isinstance(thing, property):
        return thing.fget, thing.fset
    if isinstance(thing, type):
        return thing.__bases__ if current().owns(thing) else ()
    # A built-in method, such as a list's `append`, knows its object.
    return type(thing), getattr(thing, "__self__", None) if type(thing) is type(len) else None
