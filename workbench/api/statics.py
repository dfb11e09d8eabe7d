"""Arguments that are no arrays, and so join a call's signature."""

import hashlib
import pickle
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from workbench.compiler.frontend.python.holders import Variable


@jax.tree_util.register_static
class Static:
    """A leaf that is part of a call's signature: `jit` sees a pytree with nothing in it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key, self._held = _key_of(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


def _key_of(value: Any) -> tuple[Any, Any]:
    """A key, and what must stay alive for it. What may have changed unseen equals nothing."""
    if type(value) in (int, bool, str, frozenset):
        return (type(value), value), None
    if isinstance(value, float | complex | np.generic):
        return (type(value), repr(value)), None
    if isinstance(getattr(value, "__self__", None), ModuleType) or _is_fixed(value):
        return id(value), value
    if isinstance(value, FunctionType | partial | np.ndarray) or hasattr(value, "__self__"):
        with suppress(Exception):
            return _Snapshot().of(value)
    elif any("__hash__" in vars(base) for base in type(value).__mro__[:-1]):
        with suppress(TypeError):
            hash(value)
            # It equals itself even after a change.
            with suppress(Exception):
                digest, held = _Snapshot().of(value)
                return (type(value), value, digest), held
            return (type(value), value), None
    return object(), None


def _is_fixed(thing: Any) -> bool:
    """Whether its identity says all that a traced function could read from it."""
    if isinstance(thing, type | ModuleType | CodeType | jax.Array | np.ufunc):
        return True
    if isinstance(thing, FunctionType):
        return not (thing.__closure__ or thing.__defaults__ or thing.__kwdefaults__)
    return callable(thing) and type(thing).__module__.partition(".")[0] in ("jax", "jaxlib")


class _Snapshot(pickle.Pickler):
    """A digest of all that an object holds. A callable holds its object, closure and defaults."""

    def __init__(self) -> None:
        self._digest, self._held = hashlib.blake2b(), list[Any]()
        super().__init__(SimpleNamespace(write=self._digest.update), protocol=5)

    def of(self, thing: Any) -> tuple[bytes, list[Any]]:
        self.dump(thing)
        return self._digest.digest(), self._held

    def reducer_override(self, thing: Any) -> Any:
        if thing is object:
            return NotImplemented
        if _is_fixed(thing):
            self._held.append(thing)
            return object, (), id(thing)
        if isinstance(thing, MethodType):
            return object, (), (thing.__func__, thing.__self__)
        if isinstance(thing, FunctionType):
            cells = [Variable(cell).before for cell in thing.__closure__ or ()]
            own = thing.__code__, id(thing.__globals__), thing.__defaults__, thing.__kwdefaults__
            return object, (), (own, cells)
        return NotImplemented
