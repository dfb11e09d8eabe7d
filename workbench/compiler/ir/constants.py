"""Constant values."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from workbench.compiler.ir.nodes import Type, Value

#: Constants up to this size are held in NumPy, and operations on them are done at once.
FOLD_LIMIT = 4096


class _Constant(Value):
    """A value that every program in the process may share, and so one that never changes."""

    def __setattr__(self, field: str, new: Any) -> None:
        if getattr(self, field, new) is not new:
            raise AttributeError(f"the {field} of a shared constant cannot be changed")
        super().__setattr__(field, new)


_known: WeakValueDictionary[Any, Value] = WeakValueDictionary()


def constant(data: Any, dtype: Any = None, name: str | None = None) -> Value:
    """Small equal constants of one name are the same value, so that their uses can be shared."""
    dtype = data.dtype if dtype is None else dtype
    kind = Type(np.shape(data), np.dtype(dtype) if isinstance(dtype, type) else dtype)
    if not kind.is_plain or kind.size > FOLD_LIMIT:
        own = data if getattr(data, "dtype", None) == dtype else np.array(data, dtype)
        return Value(kind, const=own, name=name)
    with np.errstate(all="ignore"):
        array = np.array(data).astype(dtype)
    key = kind, array.tobytes(), name
    return _known.get(key) or _known.setdefault(key, _Constant(kind, const=array, name=name))


def foldable(value: Value) -> bool:
    return isinstance(value, _Constant)


def uniform(value: Value) -> Any:
    """The number that every element of `value` is known to be, or None."""
    if op := value.made_by("broadcast"):
        value = op.args[0]
    if not foldable(value) or not value.size:
        return None
    first = value.const.flat[0]
    return first if value.const.tobytes() == first.tobytes() * value.size else None


def is_finite(x: Value) -> bool:
    """Whether it is a constant with no NaN or infinity."""
    return x.is_const and x.type.is_plain and bool(np.isfinite(x.const).all())
