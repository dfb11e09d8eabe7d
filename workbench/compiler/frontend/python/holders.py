"""Objects whose contents can change, behind one interface for reading and writing them.

Variables are closure cells, so one mechanism covers them, the items of lists and dicts, and
attributes.
"""

from collections import deque
from collections.abc import Collection
from operator import is_
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from workbench.compiler.frontend.python.session import current
from workbench.compiler.ir.nodes import Source

#: The value of a variable that has not been set.
UNBOUND: Any = type("Unbound", (), {})()


class Lost(NamedTuple):
    """The value of a variable that the paths to here disagree on. It is an error only if read."""

    name: str
    problem: str
    where: Source | None


class Holder:
    """An object whose contents can change, with those contents as they were when it was met."""

    def __init__(self, thing: Any, name: str = "", keys: Collection[Any] | None = None) -> None:
        """With `keys`, the rest of its contents are ignored."""
        self.thing, self.name, self.keys = thing, name, keys
        self.before = self.read()

    def contents(self) -> dict[Any, Any]:
        return dict(self.thing)

    def read(self) -> dict[Any, Any]:
        found = self.contents()
        return found if self.keys is None else {k: x for k, x in found.items() if k in self.keys}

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

    def contents(self) -> dict[Any, Any]:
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

    def contents(self) -> dict[Any, Any]:
        return dict.fromkeys(self.thing)

    def write(self, key: Any, value: Any) -> None:
        (self.thing.discard if value is UNBOUND else self.thing.add)(key)


class Named(Holder):
    #: If code can assign only these, a change to any other that it had is another thread's.
    assigned: Collection[str] | None = None

    def changes(self) -> dict[Any, Any]:
        found, own = super().changes(), self.assigned
        return {k: x for k, x in found.items() if own is None or k in own or k not in self.before}

    def label(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def restore(self) -> None:
        for key in self.changes():
            self.write(key, self.before.get(key, UNBOUND))


class Attributes(Named):
    def contents(self) -> dict[Any, Any]:
        return attributes_of(self.thing)

    def write(self, key: str, value: Any) -> None:
        owner: Any = type if isinstance(self.thing, type) else object
        if value is UNBOUND:
            owner.__delattr__(self.thing, key)
        else:
            owner.__setattr__(self.thing, key, value)


class Globals(Named):
    """The variables of a module."""


class Variable(Named):
    def contents(self) -> dict[Any, Any]:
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


def holder_kind(thing: Any) -> type[Holder] | None:
    """None unless it is a container, or an object, class or function of the user's."""
    for kinds, holder in ((dict, Holder), (list | deque, Items), (set, Members)):
        if isinstance(thing, kinds):
            return holder
    is_own = isinstance(thing, type | FunctionType) and current().owns(thing)
    return Attributes if is_own or is_record(thing) else None
