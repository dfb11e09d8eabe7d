"""Values, operations and regions.

A region may use any value defined before it in an enclosing region. Phi nodes are structural:

- a `select` operation, and each result of a `Branch`, is a branch phi;
- each carried parameter of a `Loop`'s body is a loop-entry phi, of its initial and next value;
- each carried result of a `Loop` is a loop-exit phi.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)


@dataclass(frozen=True, slots=True)
class Type:
    """A shape and a dtype. What is not an array, such as a token, has no dtype."""

    shape: Shape
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def is_plain(self) -> bool:
        """Whether the calculus computes with this dtype: bool, an integer, float32 or float64."""
        return isinstance(self.dtype, np.dtype) and self.dtype.char in "?bhilqBHILQfd"

    @property
    def is_float(self) -> bool:
        return self.is_plain and self.dtype.kind == "f"

    @property
    def has_tangent(self) -> bool:
        if self.is_plain:
            return bool(self.dtype.kind == "f")
        return self.dtype is None or bool(jnp.issubdtype(self.dtype, jnp.inexact))

    def with_shape(self, shape: Sequence[int]) -> Type:
        return Type(tuple(shape), self.dtype)

    def __str__(self) -> str:
        name = str(self.dtype or "handle").replace("float", "f").replace("uint", "u")
        name = name.replace("int", "i")
        return f"{name}[{','.join(map(str, self.shape))}]" if self.shape else name


class Source(NamedTuple):
    file: str
    line: int


@dataclass(eq=False, slots=True)
class Value:
    """An operation's result, a region's parameter, or a constant.

    It is active if it depends differentiably on an argument that is being differentiated.
    """

    type: Type
    op: Op | None = field(default=None, repr=False)
    const: Any = None
    name: str | None = None
    active: bool = False

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def is_const(self) -> bool:
        return self.const is not None

    def fresh(self) -> Value:
        """A value like this one that nothing defines yet."""
        return Value(self.type, name=self.name, active=self.active)

    def adopt_name(self, name: str | None) -> None:
        """Take the name of the value that this replaces, unless it has one or is a constant."""
        if self.name is None and not self.is_const:
            self.name = name

    def made_by(self, *kinds: str) -> Op | None:
        """The operation that defines this value, if it is of one of `kinds`."""
        return self.op if self.op is not None and self.op.kind in kinds else None


@dataclass(eq=False, slots=True)
class Region:
    params: list[Value]
    ops: list[Op]
    results: list[Value]

    def walk(self) -> Iterator[Op]:
        """Every operation, at any depth, each before those inside it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False, kw_only=True)
class Op:
    """An operation: one that `table.TABLE` defines, or a subclass."""

    kind: str
    args: list[Value]
    results: list[Value]
    params: Mapping[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    source: Source | None = None
    #: The name under which decisions about it are made. `sites.Namer` gives it, and copies keep it.
    site: str = ""
    #: How it is differentiated is decided, so that later passes leave its regions alone.
    is_settled: bool = False

    def __post_init__(self) -> None:
        for result in self.results:
            result.op = self

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def has_effects(self) -> bool:
        """Whether it must run, in its place, even if no result is used."""
        return any(op.has_effects for region in self.regions for op in region.ops)

    @property
    def is_pinned(self) -> bool:
        """Whether it must not be moved, merged with its twin, or run more or less often."""
        return any(op.is_pinned for region in self.regions for op in region.ops)


@dataclass(eq=False, kw_only=True)
class Opaque(Op):
    """A JAX primitive with its own `params`, which JAX runs and differentiates."""

    kind: str = "opaque"
    primitive: str
    apply: Any
    #: Equal for operations that do the same thing to their operands.
    identity: Any
    effects: bool = False
    #: It draws, or differs under `vmap`, or may hold a backward function that is not linear.
    pinned: bool = False
    #: The names of its primitive and of all those in its code. The table has the facts of each.
    inside: frozenset[str] = frozenset()
    #: For a call whose derivative is that of its code, the jaxpr.
    body: Any = None
    #: The bytes of the largest array inside it.
    largest: int = 0
    #: It works on each element alone, and so does its derivative.
    is_pointwise: bool = False
    #: It holds code, in which no product, factorisation or solve is large.
    holds_small_code: bool = False
    #: It takes as long as this many additions in a row, however few its elements.
    steps: int = 0
    #: For code with no loop, the elements that it computes by each `Cost`.
    inner_work: Mapping[Any, float] = field(default_factory=dict)

    @property
    def holds_loop(self) -> bool:
        return not self.inside.isdisjoint(("scan", "while"))

    @property
    def has_effects(self) -> bool:
        return self.effects

    @property
    def is_pinned(self) -> bool:
        return self.effects or self.pinned


class Carry(NamedTuple):
    """One variable of a loop: `exit` = phi_L'(...), where `entry` = phi_L(`init`, `next`)."""

    init: Value
    entry: Value
    next: Value
    exit: Value


class Scanned(NamedTuple):
    """An array that a loop reads or writes, a row in each iteration."""

    array: Value
    row: Value


class Stacking(NamedTuple):
    """How a while loop's states are stored: in blocks of `radix`, for up to `bound` of them."""

    bound: int
    radix: int
    #: The sweep that gives the value stores them, and not one of the backward pass.
    stores_forward: bool = False


@dataclass(eq=False, kw_only=True)
class Loop(Op):
    """A scan of `length` iterations. With no length, it runs while its first carry is true."""

    kind: str = "loop"
    carried: int
    length: int | None
    reverse: bool = False
    unroll: int | bool = 1
    #: Levels of checkpointing in reverse mode; 0 keeps JAX's tape.
    levels: int = 0
    stacking: Stacking | None = None
    #: What the tape holds of each iteration: "all" that reverse mode needs, the "state" alone, or
    #: the state and the results of "costly" operations. The rest is recomputed.
    stores: str = "all"
    #: Reverse mode runs each block of this many iterations again, and tapes only that; or 0.
    retaped: int = 0
    #: It was written in Python, so JAX would unroll it and skip what each iteration leaves unused.
    is_pythons: bool = False
    #: If it is inside a library, what it is for, as a clause.
    purpose: str | None = None

    @property
    def is_fallback(self) -> bool:
        """Whether it runs only if a faster form of it cannot be trusted."""
        return self.is_settled and self.levels > 0

    @property
    def body(self) -> Region:
        return self.regions[0]

    @property
    def carries(self) -> list[Carry]:
        columns = self.args, self.body.params, self.body.results, self.results
        return list(map(Carry, *(column[: self.carried] for column in columns)))

    @property
    def reads(self) -> list[Scanned]:
        return list(map(Scanned, self.args[self.carried :], self.body.params[self.carried :]))

    @property
    def writes(self) -> list[Scanned]:
        return list(map(Scanned, self.results[self.carried :], self.body.results[self.carried :]))


@dataclass(eq=False, kw_only=True)
class Branch(Op):
    """Runs the region that its operand numbers. False is 0 and true is 1."""

    kind: str = "branch"
    #: It checks a closed form or a summary at run time, and so must stay a real branch.
    is_guard: bool = False


@dataclass(eq=False, kw_only=True)
class Spliced(Op):
    """A region with a generated derivative. Both use only their parameters and constants.

    For kind "segment", the second region also takes the tangents of the `active` operands, and
    also gives those of the `varying` results. For kind "forward", it gives the results, and then
    those tangents for each element of the `active` operands in turn. Any other kind has no second
    region, and names the function of the runtime that calls the first and differentiates it.
    """

    is_settled: bool = True
    active: tuple[int, ...]
    varying: tuple[int, ...]
    label: str


@dataclass(eq=False)
class Program:
    """A function of a flat list of arrays."""

    name: str
    body: Region


def kind_of(op: Op) -> str:
    """Its kind, or the name of its primitive if it is opaque."""
    return op.primitive if isinstance(op, Opaque) else op.kind
