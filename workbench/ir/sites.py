"""Sites: the names under which decisions are made.

A site is unique in its program, and is the same in any process and at any array size. It is a
digest of the arithmetic in and just before an operation, and of how many like it come earlier. So
it outlasts most changes elsewhere in the program.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

from workbench.ir.fingerprint import former_site
from workbench.ir.nodes import Op, Region, Value, kind_of
from workbench.ir.table import definition


class Site(str):
    """A name that also knows the one that the first release gave to the same place.

    That one depended on sizes and was not unique. Stored configs still have it.
    """

    former: Callable[[], str]

    def __new__(cls, name: str, former: Callable[[], str]) -> "Site":
        site = super().__new__(cls, name)
        site.former = cache(former)
        return site

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    @classmethod
    def unnamed(cls, op: Op) -> "Site":
        """For a loop or branch as it first appears, which is what its former name describes."""
        return cls("", partial(former_site, op.kind, [op]))


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def fingerprint(prefix: str, ops: Sequence[Op], size: int = 3) -> str:
    """The site of a decision about these operations. Its former name has `size` bytes."""
    own = [str(op.site) or _surroundings(op, set()) for op in ops]
    return Site(f"{prefix}-{digest(own)}", partial(former_site, prefix, list(ops), size))


def outline_digest(region: Region) -> str:
    """A digest of the kinds of arithmetic in a program, in the order that they first appear."""
    fixed = set[Value]()
    for op in region.walk():
        if _is_fixed(op, fixed):
            fixed.update(op.results)
    kinds = _arithmetic((op for op in region.walk() if op.kind != "convert"), fixed)
    return digest(list(dict.fromkeys(kinds)))


def take_sites(region: Region, model: Region) -> None:
    """Give loops and branches the former names of those in `model`, as far as they pair off."""
    for op, like in zip(
        *((x for x in r.walk() if x.regions) for r in (region, model)), strict=False
    ):
        if op.kind != like.kind:
            break
        op.site = like.site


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
        op.site = Site(name, op.site.former) if isinstance(op.site, Site) else name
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
