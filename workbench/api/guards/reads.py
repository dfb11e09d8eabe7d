"""All that a call may read besides its arguments, as a graph of Python's objects."""

import argparse
import os
from array import array
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from workbench.api.data import WithData
from workbench.api.statics import Static
from workbench.compiler.frontend.python.adapters import Adapter
from workbench.compiler.frontend.python.effects import is_for_output
from workbench.compiler.frontend.python.heap import ATOMS, Heap, Reached, is_standard
from workbench.compiler.frontend.python.holders import (
    Attributes,
    Holder,
    attributes_of,
    holder_kind,
    is_record,
)
from workbench.compiler.frontend.python.session import current
from workbench.compiler.frontend.python.source import is_library_module
from workbench.compiler.frontend.python.streams import GENERATORS
from workbench.compiler.frontend.python.usage import usage_of

#: The identity of an object, or that of a holder with one of its keys.
Key = int | tuple[int, Any]

_CONTAINERS: tuple[type, ...] = (dict, list, set, deque, defaultdict, OrderedDict, Counter)
_STANDARD_DATA = (
    argparse.Namespace,
    array,
    bytearray,
    ChainMap,
    UserDict,
    UserList,
    type(os.environ),
)
_CUSTOM_RULES = (jax.custom_jvp, jax.custom_vjp)
_NUMPY_FUNCTIONS = (np.ufunc, type(np.sum))


class Reads(Heap):
    """Unlike a `Heap`, it enters libraries' objects, and leaves out what is only written to."""

    def __init__(self, *roots: Any) -> None:
        #: What a copy of the function takes as arguments, and so does not read.
        self._without = set[Key]()
        super().__init__(*roots)

    def _walk(self, roots: Iterable[Any]) -> None:
        #: The identities of the objects that refer to each object, and that read each place.
        self.referrers: dict[Key, set[int]] = defaultdict(set)
        self.functions: list[Reached] = []
        #: Libraries' objects whose state only pickling shows, such as a DataFrame.
        self.opaque: list[Reached] = []
        #: The cells of libraries' functions, which only lead on to other objects.
        self.trusted = set[int]()
        super()._walk(roots)

    def _is_new(self, reached: Reached) -> bool:
        thing, holder = reached.thing, self.holders.get(id(reached.thing))
        if type(thing) in _CONTAINERS and holder and holder.keys is not None:
            # It has been met under another name, by which other keys may be read.
            keys = self._keys_of(reached)
            return keys is None or not keys.issubset(holder.keys)
        return super()._is_new(reached) and id(thing) not in self._without

    def _keys_of(self, reached: Reached) -> set[Any] | None:
        return None if reached.name is None else self._usage_so_far().keys_read(reached.name)

    def _met(self, reached: Reached) -> Iterator[Reached]:
        for found in self._all_in(reached):
            self.referrers[id(found.thing)].add(id(reached.thing))
            yield found

    def _all_in(self, reached: Reached) -> Iterator[Reached]:
        thing, label = reached[:2]
        if isinstance(thing, WithData):
            # Its data are a copy that nothing else can change.
            leaves = filter(callable, jax.tree.leaves(thing.keywords))
            yield from (Reached(x, label) for x in (thing.func, *leaves))
            return
        if isinstance(thing, Adapter):
            self._without.update(getattr(thing, "lifted", ()))
        elif isinstance(thing, FunctionType) and current().owns(thing):
            self.functions.append(reached)
            if "getenv" in thing.__code__.co_names:
                yield Reached(os.environ, "os.environ")
        elif isinstance(thing, FunctionType):
            # A decorator, or a transformation such as `vmap`, keeps the user's function here.
            cells = zip(thing.__closure__ or (), thing.__code__.co_freevars, strict=True)
            self.trusted.update(map(id, thing.__closure__ or ()))
            yield from (Reached(cell, name) for cell, name in cells)
        elif _has_more_than_bytes(thing) or (_has_state(thing) and not _shows_attributes(thing)):
            self.opaque.append(reached)
        yield from super()._met(reached)

    def _inside(self, holder: Holder, keys: Iterable[Any], owner: Reached) -> Iterator[Reached]:
        keys = [key for key in keys if (id(holder.thing), key) not in self._without]
        for key in keys:
            self.referrers[id(holder.thing), key].add(id(owner.thing))
        return super()._inside(holder, keys, owner)

    def _holder(self, reached: Reached) -> Holder | None:
        thing, label = reached[:2]
        if type(thing) in _CONTAINERS and (kind := holder_kind(thing)):
            keys, known = self._keys_of(reached), self.holders.get(id(thing))
            return kind(thing, label, keys and {*keys, *(known.keys or () if known else ())})
        if _has_state(thing) and _shows_attributes(thing):
            return Attributes(thing, label)
        return super()._holder(reached)

    def _attribute_names(self) -> set[str]:
        return self._usage_so_far().read_attributes

    def _variables_of(self, function: FunctionType) -> Collection[str]:
        return usage_of(function.__code__).read_variables

    def _in_module(self, module: ModuleType, label: str) -> Iterator[Reached]:
        """A library's functions are trusted to stay as they are, and its settings are not."""
        if not is_library_module(module.__name__):
            return super()._in_module(module, label)
        variables = vars(module)
        names = {x for x in self._attribute_names() if not callable(variables.get(x, callable))}
        return self._in_globals(variables, names, module)


def _has_more_than_bytes(thing: Any) -> bool:
    """Whether it is a NumPy array with a mask, or one that holds objects."""
    has_objects = type(thing) is np.ndarray and thing.dtype.hasobject
    return has_objects or isinstance(thing, np.ma.MaskedArray)


def _has_state(thing: Any) -> bool:
    """Whether it is a library's object from which a result might be computed."""
    kind = type(thing)
    if isinstance(thing, (type, Iterator, np.ndarray, np.generic, np.dtype, partial, *GENERATORS)):
        return False
    if isinstance(thing, tuple) or holder_kind(thing) or is_for_output(str(kind.__module__)):
        return False
    if is_standard(kind):
        return isinstance(thing, _STANDARD_DATA)
    is_constant = str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "workbench")
    return isinstance(thing, _CUSTOM_RULES) or not (is_constant or kind in _NUMPY_FUNCTIONS)


def _shows_attributes(thing: Any) -> bool:
    """Whether its attributes are all of its state."""
    kind = type(thing)
    if hasattr(kind, "__array__") and not jax.tree_util.is_tree_node(kind):
        return False
    return bool(attributes_of(thing))


def code_in(arguments: Any) -> list[Any]:
    """The user's classes and functions among some arguments, less all that the signature has.

    A function comes with empty cells and no defaults, so only its globals are left to read.
    """
    held = [x for x in jax.tree.leaves(arguments) if not isinstance(x, np.ndarray)]
    pending: list[Any] = [jax.tree.structure(arguments)]
    fields = []
    for node in pending:
        pending += node.children()
        kind, data = node.node_data() or (None, Static(None))
        held += [data.value] if isinstance(data, Static) else [kind, data]
        # A signature has such a static field of a pytree only by its identity or its equality.
        fields += [x for x in _parts_of(data) if is_record(x) and not isinstance(x, type)]
    held = [x for x in held if type(x) not in ATOMS]
    reads = Reads(*held)
    classes = [x.thing for x in reads.holders.values() if isinstance(x.thing, type)]
    modules = [x for x in held if isinstance(x, ModuleType)]
    return [*classes, *modules, *fields, *(_bare(x.thing) for x in reads.functions)]


def _parts_of(data: Any) -> list[Any]:
    return [x for part in data for x in _parts_of(part)] if isinstance(data, tuple) else [data]


def _bare(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__code__.co_freevars)
    return FunctionType(function.__code__, function.__globals__, closure=cells)
