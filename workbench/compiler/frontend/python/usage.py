"""Which names some code uses, and how, read off its bytecode so that no source is needed."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from workbench.compiler.frontend.python.source import codes_in

#: These methods add to a container, and tell their caller nothing about its contents.
_ADDING = frozenset(("add", "append", "appendleft", "extend", "update"))
#: Code that uses one of these may get at any attribute.
_REFLECTION = frozenset(
    "__dict__ __getattribute__ __setattr__ asdict astuple attrgetter getattr setattr vars".split()
)
_SILENT = ("COPY", "EXTENDED_ARG", "NOP", "PUSH_NULL")


@dataclass
class Usage:
    """A name is read if its value is used. A count that only `+=` touches is not."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    #: The globals and attributes that it assigns or deletes.
    stored: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    read_variables: set[str] = field(default_factory=set)
    read_attributes: set[str] = field(default_factory=set)
    #: Each variable, attribute or key with a constant key that is read of it, as in `name["key"]`.
    subscripts: set[tuple[Any, Any]] = field(default_factory=set)
    #: The variables, attributes and keys whose values are read in any other way.
    whole: set[Any] = field(default_factory=set)

    def add(self, other: "Usage") -> None:
        for name, own in vars(self).items():
            own.update(getattr(other, name))

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    @property
    def is_reflective(self) -> bool:
        names = self.globals, self.attributes
        return not all(map(_REFLECTION.isdisjoint, names))

    @property
    def may_read_any_global(self) -> bool:
        return not self.globals.isdisjoint(("eval", "exec", "globals"))

    def keys_read(self, name: Any) -> set[Any] | None:
        """The keys that are read of a container with this name, or None if any may be."""
        if name in self.whole or self.is_reflective or self.may_read_any_global:
            return None
        return {k for own, k in self.subscripts if own == name}


@lru_cache(maxsize=1024)
def usage_of(code: CodeType) -> Usage:
    """That of `code` and of the functions inside it. It is shared, and must not be changed."""
    usage = Usage()
    for each in codes_in(code):
        steps = [x for x in dis.get_instructions(each) if x.opname not in _SILENT]
        _note_names(steps, usage)
        _note_reads(steps, usage)
        # In Python 3.11, `super()` reads this with no instruction.
        usage.read_variables.update({"__class__"}.intersection(each.co_freevars))
    return usage


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname.endswith(("_ATTR", "_METHOD")) or step.opname == "IMPORT_FROM"


def _note_names(steps: list[dis.Instruction], usage: Usage) -> None:
    for step in steps:
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR"):
            usage.stored.add(step.argval)
        if step.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            usage.globals.add(step.argval)
        elif _is_attribute(step):
            usage.attributes.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            usage.modules.add(step.argval)
        elif step.opname == "MATCH_CLASS":
            usage.globals.add("getattr")


def _note_reads(steps: list[dis.Instruction], usage: Usage) -> None:
    # The load and the store of an augmented assignment have the same position in the source.
    places = (x.positions for x in steps if x.opname.startswith("STORE_"))
    stores = {x for x in places if x and x.col_offset is not None}

    def note_use(name: Any, first: int) -> None:
        """The value that `name` has is used by the instructions from `first` on."""
        if (key := _constant_key(steps[first : first + 2])) is None:
            if not (_is_attribute(steps[first]) and steps[first].argval in _ADDING):
                usage.whole.add(name)
        elif steps[first + 1].positions not in stores:
            usage.subscripts.add((name, key))
            note_use(key, first + 2)

    for k, step in enumerate(steps):
        if step.opname.startswith(("LOAD_", "IMPORT_FROM")) and step.positions not in stores:
            if _is_attribute(step):
                usage.read_attributes.add(step.argval)
                note_use(step.argval, k + 1)
            elif step.opname.endswith(("_GLOBAL", "DEREF", "_NAME")):
                usage.read_variables.add(step.argval)
                note_use(step.argval, k + 1)


def _constant_key(steps: list[dis.Instruction]) -> str | int | None:
    """The key, if these two instructions are a subscript with a string or a natural number."""
    if len(steps) < 2 or steps[0].opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return None
    key = steps[0].argval
    is_subscript = steps[1].opname.endswith("_SUBSCR") or steps[1].argrepr == "[]"
    return key if is_subscript and (type(key) is str or (type(key) is int and key >= 0)) else None
