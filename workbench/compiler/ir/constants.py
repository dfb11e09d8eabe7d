"""Constant values."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from workbench.compiler.ir.nodes import Type, Value

#: Constants up to this size are held in NumPy, and operations on them are done at once.
FOLD_LIMIT = 4096


class _Constant(Value):
    """A value that can be weakly referenced, so that equal constants can be one object."""


_known: WeakValueDictionary[Any, Value] = WeakValueDictionary()


def constant(data: Any, dtype: Any = None) -> Value:
    """A constant. Small equal ones are the same value, so that their uses can be shared."""
    dtype = data.dtype if dtype is None else dtype
    kind = Type(np.shape(data), np.dtype(dtype) if isinstance(dtype, type) else dtype)
    if not kind.is_plain or kind.size > FOLD_LIMIT:
        return Value(
            kind, const=data if getattr(data, "dtype", None) == dtype else np.array(data, dtype)
        )
    with np.errstate(all="ignore"):
        array = np.array(data).astype(dtype)
    return _known.setdefault((kind, array.tobytes()), _Constant(kind, const=array))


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
