"""Keys that are equal only for regions with the same code, and a small cache to use them in."""

import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, TypeVar

from workbench import compat
from workbench.compiler.ir.nodes import Op, Opaque, Region, Spliced, Value

T = TypeVar("T")

#: The fields of an operation that are described apart, or that have no bearing on its code.
_APART = frozenset(("args", "results", "regions", "params", "source", "site"))


class Outline:
    """The `key` of a region, with only the types of the constants that `varies` holds for.

    Those are listed in `constants`. They are looked for in a `Spliced` only if its kind is among
    `calls`. An opaque operation whose function is among `known` is described by that alone.
    """

    def __init__(
        self,
        region: Region,
        varies: Callable[[Value], bool] = lambda _: False,
        calls: Collection[str] = (),
        known: Collection[Any] = (),
    ) -> None:
        self._varies, self._calls, self._known = varies, calls, known
        self._numbers: dict[Value, int] = {}
        self._structure = compat.Structure()
        self.constants: dict[Value, int] = {}
        self.key = self._region(region, may_vary=True)

    def _value(self, x: Value, may_vary: bool) -> Hashable:
        if not x.is_const:
            known = self._numbers.get(x)
            return (
                (self._numbers.setdefault(x, len(self._numbers)), x.type)
                if known is None
                else known
            )
        if may_vary and self._varies(x):
            return "varies", self.constants.setdefault(x, len(self.constants)), x.type
        return x.type, self._structure.of(x.const)

    def _region(self, region: Region, *, may_vary: bool) -> Hashable:
        params = tuple(self._value(x, may_vary) for x in region.params)
        ops = tuple(self._op(op, may_vary) for op in region.ops)
        return params, ops, tuple(self._value(x, may_vary) for x in region.results)

    def _op(self, op: Op, may_vary: bool) -> Hashable:
        what: Hashable
        if isinstance(op, Opaque):
            is_known = op.apply in self._known
            what = op.apply if is_known else (op.primitive, self._structure.of(dict(op.params)))
        else:
            what = *op.params.items(), *(x for x in vars(op).items() if x[0] not in _APART)
        inside = may_vary and (not isinstance(op, Spliced) or op.kind in self._calls)
        return (
            what,
            tuple(self._value(x, may_vary) for x in op.args),
            tuple(self._region(x, may_vary=inside) for x in op.regions),
            tuple(self._value(x, may_vary) for x in op.results),
        )


class Recent(Generic[T]):
    """A mapping that keeps only the items that were used last."""

    def __init__(self, size: int) -> None:
        self._size, self._items, self._lock = size, dict[Hashable, T](), threading.RLock()

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            found = self._items.pop(key, None)
            return found if found is None else self.put(key, found)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._items[key] = value
            if len(self._items) > self._size:
                del self._items[next(iter(self._items))]
        return value
