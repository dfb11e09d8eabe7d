"""Sites: the names under which decisions are made.

A site is unique in its program, and is the same in any process and at any array size. It is a
digest of the arithmetic in and just before an operation, and of how many like it come earlier. So
it outlasts most changes elsewhere in the program.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from workbench.compiler.ir.nodes import Op, Region, Value, kind_of
from workbench.compiler.ir.table import definition


class Operations(NamedTuple):
    """The subject of most sites."""

    prefix: str
    ops: Sequence[Op]
    digest_bytes: int = 3


class Site(str):
    """A name that also knows its subject: the part of the program that it names."""

    subject: object

    def __new__(cls, name: str, subject: object) -> "Site":
        site = super().__new__(cls, name)
        site.subject = subject
        return site

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    @classmethod
    def unnamed(cls, op: Op) -> "Site":
        """For a loop or a branch as it first appears."""
        return cls("", Operations(op.kind, [op]))


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def fingerprint(prefix: str, ops: Sequence[Op], size: int = 3) -> str:
    """The site of a decision about these operations.

    In a config of the first release, its digest has `size` bytes.
    """
    own = [str(op.site) or _surroundings(op, set()) for op in ops]
    return Site(f"{prefix}-{digest(own)}", Operations(prefix, list(ops), size))


def outline_digest(region: Region) -> str:
    """A digest of the kinds of arithmetic in a program, in the order that they first appear."""
    fixed = set[Value]()
    for op in region.walk():
        if _is_fixed(op, fixed):
            fixed.update(op.results)
    kinds = _arithmetic((op for op in region.walk() if op.kind != "convert"), fixed)
    return digest(list(dict.fromkeys(kinds)))


class Namer:
    """Gives each operation of one compilation its site, and each value with no name a number."""

    def __init__(self, *, shares_sites: bool = False) -> None:
        #: Copies of an operation keep its site, as the sweeps of one loop do.
        self._shares_sites = shares_sites
        self._issued, self._values = Counter[str](), 0
        #: The name of the axis that an operation's index lies on, by the operation's site.
        self.axes: dict[tuple[str, object], str] = {}

    def copy(self) -> "Namer":
        return deepcopy(self)

    def _number(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.name is None:
                value.name, self._values = f"v{self._values}", self._values + 1

    def name(self, op: Op, fixed: set[Value] | None = None) -> None:
        stem = _surroundings(op, fixed or set())
        name = f"{kind_of(op)}-{digest(stem, self._issued[stem])}"
        op.site = Site(name, op.site.subject) if isinstance(op.site, Site) else name
        self._issued[stem] += 1

    def name_all(self, region: Region) -> None:
        """Name what is new. A second copy of an operation is new, unless nothing decides on it."""
        self._name(region, set(), set(), is_settled=False)

    def _name(self, region: Region, seen: set[str], fixed: set[Value], is_settled: bool) -> None:
        self._number(region.params)
        for op in region.ops:
            is_closed = is_settled or op.is_settled
            for inner in op.regions:
                self._name(inner, seen, fixed, is_closed)
            self._number(op.results)
            if _is_fixed(op, fixed):
                fixed.update(op.results)
            if not op.site or (not is_closed and op.site in seen):
                self.name(op, fixed)
            if not is_closed and not self._shares_sites:
                seen.add(op.site)


def _is_fixed(op: Op, fixed: set[Value]) -> bool:
    """Whether it is computed from constants alone, and so would be folded if they were smaller."""
    return not op.regions and all(x.is_const or x in fixed for x in op.args)


def _kind(op: Op) -> str:
    """Stored configs know the test of a batched while loop as `any`."""
    return "any" if op.kind == "any_member" else kind_of(op)


def _arithmetic(ops: Iterable[Op], fixed: set[Value]) -> list[str]:
    entries = ((op, definition(op)) for op in ops if not _is_fixed(op, fixed))
    return [_kind(op) for op, entry in entries if not entry.moves and not entry.is_transparent]


def _surroundings(op: Op, fixed: set[Value]) -> str:
    if op.regions:
        inside = (_arithmetic(region.walk(), fixed) for region in op.regions)
        return f"{op.kind}{list(inside)}"
    if _is_fixed(op, fixed):
        return "constant"
    return f"{kind_of(op)}{[_origin(x, fixed) for x in op.args]}"


def _origin(value: Value, fixed: set[Value]) -> str:
    while (op := value.op) is not None and definition(op).is_transparent:
        value = op.args[-1]
    return "constant" if value.is_const or value in fixed else _kind(op) if op else "given"
