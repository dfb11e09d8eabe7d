"""Checking, before each call, that what a traced function read is as it was."""

import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from operator import call, eq, getitem, is_
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from workbench.api.guards.reads import Key, Reads
from workbench.compiler.frontend.python.heap import ATOMS, is_writeable
from workbench.compiler.frontend.python.holders import Attributes, Holder, Items, Members, Variable
from workbench.compiler.frontend.python.tracing import as_users

#: A longer list of numbers is compared whole, which is far quicker.
_LONGEST_BY_ITEM = 64


class Guard(NamedTuple):
    """It holds while `probe(subject, operand)` is `expected`."""

    label: str
    probe: Callable[[Any, Any], Any]
    subject: Any
    operand: Any
    expected: Any = True

    def value(self) -> Any:
        """What the place or the array that it watches holds now."""
        return self.subject if self.probe is _has_contents else self.probe(*self[2:4])

    def holds(self) -> bool:
        """An equal number or string will do."""
        with suppress(LookupError, AttributeError, ValueError):
            now, old = self.probe(self.subject, self.operand), self.expected
            return now is old or (type(now) is type(old) in ATOMS and repr(now) == repr(old))
        return False


class Guards:
    """One on a value has its `Key`. Any other, such as one on a list's length, has a triple."""

    def __init__(self, guards: dict[Any, Guard] | None = None, roots: Sequence[Any] = ()) -> None:
        self.by_key, self.roots = guards or {}, roots
        self._arrange()

    @classmethod
    def on(cls, f: Any, *others: Any) -> "Guards":
        """On all that a function reads, and that these other functions and classes do."""
        with as_users(f):
            reads = Reads(f, *others)
        holders = (x for key, x in reads.holders.items() if key not in reads.trusted)
        found = {key: x for holder in holders for key, x in _on(holder, reads)}
        for function, label, *_ in reads.functions:
            for name in ("__code__", "__defaults__"):
                own = Guard(label or function.__name__, getattr, function, name)
                found[id(function), name, None] = own._replace(expected=own.value())
        for array, label, *_ in reads.arrays:
            if _can_change(array) and not array.dtype.hasobject:
                found[id(array)] = Guard(label, _has_contents, array, _Contents.of(array))
        for thing, label, *_ in reads.opaque:
            if (state := _pickled(thing)) is not None:
                found[id(thing), None, None] = Guard(label, _pickles_as, thing, state)
        return cls(found, (f, *others))

    def _arrange(self) -> None:
        """In columns, they are checked with no Python frame for each."""
        self._columns = tuple(zip(*(x[1:] for x in self.by_key.values()), strict=True)) or ((),) * 4

    def __or__(self, other: "Guards") -> "Guards":
        return Guards(other.by_key | self.by_key, other.roots)

    def changed(self) -> dict[Key, Guard]:
        """Those that no longer hold."""
        probes, subjects, operands, expected = self._columns
        try:
            if all(map(is_, map(call, probes, subjects, operands), expected)):
                return {}
        except (LookupError, AttributeError, ValueError):
            pass
        if failed := {key: x for key, x in self.by_key.items() if not x.holds()}:
            return failed
        self.by_key = {k: x._replace(expected=x.probe(*x[2:4])) for k, x in self.by_key.items()}
        self._arrange()
        return {}

    @property
    def arrays(self) -> list[np.ndarray]:
        """Those that may be changed in place."""
        return [x.subject for x in self.by_key.values() if x.probe is _has_contents]

    def restore_arrays(self) -> None:
        for guard in self.changed().values():
            if guard.probe is _has_contents and guard.subject.flags.writeable:
                shape, dtype, data = guard.operand
                guard.subject[...] = np.frombuffer(data, dtype).reshape(shape)


def is_on_a_value(key: Any) -> bool:
    return isinstance(key, int) or len(key) == 2


def _on(holder: Holder, reads: Reads) -> Iterator[tuple[Any, Guard]]:
    thing, keys = holder.thing, holder.keys
    if type(thing) is list and len(holder.before) > _LONGEST_BY_ITEM and _is_all_atoms(thing):
        yield (id(thing), len, None), Guard(holder.name, eq, thing, list(thing))
        return
    for key, value in holder.before.items():
        if (id(thing), key) in reads.referrers and not isinstance(holder, Members):
            yield (id(thing), key), Guard(holder.label(key), *_probe_of(holder, key), value)
    label, present = holder.name or "a global", frozenset(holder.before)
    if isinstance(holder, Items):
        if keys is None:
            yield (id(thing), len, None), Guard(label, _has_length, thing, len(present))
    elif isinstance(holder, Members):
        if keys is None:
            yield (id(thing), len, None), Guard(label, set.__eq__, thing, present)
    elif not isinstance(holder, Variable):
        yield from _on_names(holder, label, present)


def _is_all_atoms(items: list[Any]) -> bool:
    return ATOMS.issuperset(map(type, items))


def _on_names(holder: Holder, label: str, present: Collection[Any]) -> Iterator[tuple[Any, Guard]]:
    """A new item or attribute counts if it could be read, as one that hides a class's can."""
    thing = mapping = holder.thing
    if isinstance(holder, Attributes):
        mapping = getattr(thing, "__dict__", {})
        if not isinstance(thing, type):
            yield (id(thing), type, None), Guard(label, getattr, thing, "__class__", type(thing))
    if holder.keys is None:
        yield (id(thing), len, None), Guard(label, _has_keys, mapping, list(mapping))
    elif absent := frozenset(holder.keys).difference(present):
        view = mapping.keys()
        yield (id(thing), absent, None), Guard(label, type(view).isdisjoint, view, absent)


def _probe_of(holder: Holder, key: Any) -> tuple[Callable[[Any, Any], Any], Any, Any]:
    thing = holder.thing
    if isinstance(holder, Variable):
        return getattr, thing, "cell_contents"
    if not isinstance(holder, Attributes):
        return dict.get if isinstance(thing, dict) else getitem, thing, key
    if isinstance(thing, type):
        return MappingProxyType.__getitem__, vars(thing), key
    is_in_dict = key in getattr(thing, "__dict__", ())
    return (getitem, vars(thing), key) if is_in_dict else (object.__getattribute__, thing, key)


def _has_length(items: Any, length: int) -> bool:
    return len(items) == length


def _has_keys(mapping: Any, keys: list[Any]) -> bool:
    return list(mapping) == keys


class _Contents(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Of the types that hold bytes, only this one is compared with a buffer by `memcmp`.
    data: bytearray

    @classmethod
    def of(cls, array: np.ndarray) -> "_Contents":
        return cls(array.shape, array.dtype, bytearray(_bytes_of(array)))


def _bytes_of(array: np.ndarray) -> Any:
    is_a_buffer = array.flags.c_contiguous and array.dtype.kind in "biufc"
    return array.data if is_a_buffer else array.tobytes()


def _has_contents(array: np.ndarray, old: _Contents) -> bool:
    return array.shape == old.shape and array.dtype == old.dtype and old.data == _bytes_of(array)


def _can_change(array: Any) -> bool:
    """A read-only view changes with the array that it is a view of."""
    while isinstance(array, np.ndarray):
        if is_writeable(array):
            return True
        array = array.base
    return False


def _pickled(thing: Any) -> bytes | None:
    try:
        return pickle.dumps(thing, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return None


def _pickles_as(thing: Any, state: bytes) -> bool:
    return _pickled(thing) == state
