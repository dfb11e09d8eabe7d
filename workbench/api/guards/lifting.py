"""Making an argument of a value that a function reads from a global, a closure or an attribute.

The user's objects are never given a tracer, which another thread or a cache could then hold. Those
that lead to the value are copied instead, and the copy of the function is what is traced.
"""

import copy
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from workbench.api.guards import state
from workbench.api.guards.reads import Key, Reads, code_in
from workbench.compiler.frontend.python.adapters import Adapter
from workbench.compiler.frontend.python.functions import converted
from workbench.compiler.frontend.python.heap import ATOMS
from workbench.compiler.frontend.python.holders import (
    UNBOUND,
    Attributes,
    attributes_of,
    holder_kind,
)
from workbench.compiler.frontend.python.session import current
from workbench.compiler.frontend.python.source import is_library_module
from workbench.compiler.frontend.python.tracing import as_users

#: The keyword that `Lifted` takes the values by.
KEYWORD = "changing"
#: What is handed to these runs after the trace, when its tracers are gone.
DEFERRED = frozenset(("callback", "defjvp", "defjvps", "defvjp", "io_callback", "pure_callback"))
_VALUES = (jax.Array, np.ndarray, np.number, Enum)


class Unliftable(Exception):
    """Something that leads to the value cannot be copied."""


def can_be_an_argument(value: Any) -> bool:
    """A pytree may hold functions beside its arrays, as a module of Equinox's does."""
    is_tree = jax.tree_util.is_tree_node(type(value))
    return all(
        type(x) in ATOMS or isinstance(x, _VALUES) or (is_tree and callable(x))
        for x in jax.tree.leaves(value)
    )


class Lifted(Adapter):
    """It takes one more keyword, with a value for each `lifted` key. It can only be traced."""

    lifted: tuple[Key, ...]
    #: `func`, before any conversion.
    _original: Any

    def __new__(cls, function: Any, lifted: Iterable[Key], original: Any = None) -> "Lifted":
        adapter = super().__new__(cls, function)
        adapter.lifted, adapter._original = tuple(lifted), original or function
        return adapter

    def around(self, function: Any) -> "Lifted":
        return Lifted(function, self.lifted, self._original)

    @property
    def __wrapped__(self) -> Any:
        return self.func

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not state.is_tracing():
            raise Unliftable("a change that the call makes to a copy would be lost")
        values = dict(zip(self.lifted, kwargs.pop(KEYWORD), strict=True))
        with as_users(self._original):
            function = _Copies(self._original, code_in((args, kwargs)), values).of(self._original)
        with state.watching_objects(function):
            is_converted = self.func is not self._original
            return ((is_converted and converted(function)) or function)(*args, **kwargs)


class _Copies:
    """Copies of the objects that lead to some places or arrays, which have other values there."""

    def __init__(self, function: Any, fixed: list[Any], values: Mapping[Key, Any]) -> None:
        reads = Reads(function, *fixed)
        self._values, self._made = values, {k: x for k, x in values.items() if type(k) is int}
        self._holders, leading = reads.holders, list(values)
        self._leading = set(leading)
        for key in leading:
            leading += (new := reads.referrers[key] - self._leading)
            self._leading |= new
        if not self._leading.isdisjoint(map(id, fixed)):
            raise Unliftable("an argument's own code reads it")
        usage = reads.usage
        imports = not all(map(is_library_module, usage.modules))
        if imports or not DEFERRED.isdisjoint(usage.attributes | usage.globals):
            raise Unliftable("it may be read in a way that a copy would miss")

    def of(self, thing: Any) -> Any:
        if id(thing) not in self._leading:
            return thing
        if id(thing) not in self._made:
            self._made.setdefault(id(thing), self._copied(thing))
        return self._made[id(thing)]

    def _at(self, holder: Any, key: Any, old: Any) -> Any:
        place = id(holder), key
        return self._values[place] if place in self._values else self.of(old)

    def _copied(self, thing: Any) -> Any:
        if isinstance(thing, Adapter):
            return thing.around(self.of(thing.func))
        match thing:
            case FunctionType():
                return self._function(thing)
            case MethodType():
                return MethodType(self.of(thing.__func__), self.of(thing.__self__))
            case partial() if type(thing) is partial:
                return partial(self.of(thing.func), *self.of(thing.args), **self.of(thing.keywords))
            case tuple():
                return tuple.__new__(self.of(type(thing)), map(self.of, thing))
            case staticmethod() | classmethod():
                return type(thing)(self.of(thing.__func__))
            case property():
                return property(self.of(thing.fget), self.of(thing.fset))
        return self._filled(thing)

    def _function(self, old: FunctionType) -> FunctionType:
        leading = (x.cell_contents for x in old.__closure__ or () if id(x) in self._leading)
        if not current().owns(old) and not all(map(callable, leading)):
            raise Unliftable("a library keeps it in a table, and perhaps in a cache too")
        cells = tuple(map(self.of, old.__closure__ or ()))
        variables = dict(old.__globals__)
        new = FunctionType(old.__code__, variables, old.__name__, self.of(old.__defaults__), cells)
        new.__kwdefaults__, self._made[id(old)] = self.of(old.__kwdefaults__), new
        vars(new).update({key: self._at(old, key, x) for key, x in vars(old).items()})
        variables.update(self._variables(old.__globals__))
        return new

    def _variables(self, old: dict[str, Any]) -> dict[str, Any]:
        known = self._holders[id(old)].before if id(old) in self._holders else {}
        return {key: self._at(old, key, x) for key, x in known.items()}

    def _filled(self, old: Any) -> Any:
        """The copy is made empty and is then filled, since what it holds may refer back to it."""
        if isinstance(old, ModuleType):
            new: Any = self._made.setdefault(id(old), ModuleType(old.__name__))
            vars(new).update(vars(old) | self._variables(vars(old)))
            return new
        if (holder := self._holders.get(id(old))) is None:
            raise Unliftable(f"a {type(old).__name__} cannot be copied")
        if isinstance(old, CellType):
            new = self._made[id(old)] = CellType()
            new.cell_contents = self._at(old, holder.name, old.cell_contents)
            return new
        new = self._made[id(old)] = self._shell(old)
        writer = (holder_kind(new) or Attributes)(new)
        for key, x in holder.before.items():
            if (own := self._at(old, key, x)) is not x and own is not UNBOUND:
                writer.write(key, own)
        return new

    def _shell(self, old: Any) -> Any:
        """A shallow copy."""
        if isinstance(old, type):
            is_plain = type(old) in (type, ABCMeta) and not jax.tree_util.is_tree_node(old)
            if not is_plain or "__slots__" in vars(old):
                raise Unliftable(f"the class {old.__name__} cannot be copied")
            own = {k: x for k, x in vars(old).items() if k not in ("__dict__", "__weakref__")}
            return type(old)(old.__name__, tuple(map(self.of, old.__bases__)), own)
        if not isinstance(self._holders[id(old)], Attributes) or hasattr(type(old), "__copy__"):
            if id(type(old)) in self._leading:
                raise Unliftable(f"the class {type(old).__name__} cannot be copied")
            return copy.copy(old)
        new = object.__new__(self.of(type(old)))
        for key, x in attributes_of(old).items():
            object.__setattr__(new, key, x)
        return new
