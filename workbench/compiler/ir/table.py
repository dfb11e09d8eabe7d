"""The table of operations: all that the compiler knows of each, in one entry.

The entries are in `ops/`. Passes ask the table, and keep no lists of their own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

import numpy as np

from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.nodes import Op, Opaque, Type, Value
from workbench.runtime.steps import COSTLY_PRIMITIVES


class Cost(IntEnum):
    """What one unit of an operation's work is like. `Target` has a rate for each."""

    #: It only changes how an array is indexed or differentiated.
    FREE = 0
    CHEAP = 1
    DIVISION = 2
    TRANSCENDENTAL = 3
    MULTIPLY_ADD = 4
    #: Arithmetic in a call that XLA does not compile together with its neighbours.
    LIBRARY = 5


class Derivative(Enum):
    """Where the derivative of an operation comes from, if its entry has no formula for it."""

    ZERO = "it has none"
    LINEAR = "it is the operation itself, in each group of operands that it is linear in"
    BY_JAX = "JAX's own rule gives it"


ALL = "all"
#: Positions of operands, of which -1 is the last; or `ALL`.
Operands = tuple[int, ...] | str


def everywhere(*_: Any, **__: Any) -> bool:
    """The domain of an operation whose derivatives are finite for all moderate operands."""
    return True


def nowhere_known(*_: Any, **__: Any) -> bool:
    return False


def largest_size(op: Op) -> int:
    return max((value.size for value in (*op.args, *op.results)), default=1)


@dataclass(frozen=True, kw_only=True)
class Definition:
    """One kind of operation. There are three sorts.

    - With `infer`, it is *native*: the builder makes, folds and shares it.
    - With `code` alone, it is a call of `workbench.runtime`, which a pass puts in.
    - With neither, it is a JAX primitive of that name, which stays `Opaque` with its parameters and
      context. JAX runs and differentiates it, and the entry tells the passes what it is like.

    A formula is a Python expression over the `operands`, the parameters and the result `out`.
    It may call any elementwise operation by its kind.
    """

    kind: str
    #: For each JAX primitive that becomes it: from a builder, the operands and the primitive's
    #: parameters, to the results, or to None if it is to stay opaque.
    primitives: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: From the operands' types and the parameters, to the result's type.
    infer: Callable[..., Type] | None = None
    operands: tuple[str, ...] = ("x",)

    #: Python, as a format string over the operands and parameters. `{all}` is all the operands,
    #: and `{after_1}` and `{after_2}` leave out the first ones.
    code: str | None = None
    #: Python's precedence, if `code` is an operator.
    precedence: int | None = None
    #: Whether `code` takes a bare Python number beside an array.
    takes_numbers: bool = False
    #: The operator in a formula, as text and as LaTeX.
    symbol: tuple[str, str] | None = None
    #: What a call of the runtime computes, and the tangent of that, as formulas.
    meaning: str | None = None
    tangent: str | None = None

    #: The same in NumPy, for constants.
    fold: Callable[..., Any] | None = None
    #: From a builder, the operands and the parameters, to an exact and simpler value, or to None.
    simplify: Callable[..., Value | None] | None = None

    #: A formula for the derivative in each operand, or None where it has none. In "s if c else
    #: None", it has none where c fails, not even the NaN of 0 * inf.
    partials: tuple[str | None, ...] | Derivative
    #: From NumPy operands and the parameters, to where the derivatives are finite. It is false for
    #: NaN.
    domain: Callable[..., Any]
    #: The operands in which it is jointly linear; and those in which it is linear one at a time.
    linear: Operands = ()
    scales: tuple[int, ...] = ()
    #: It is linear over the reals, if not over the complex numbers, so reverse mode stores nothing.
    is_real_linear: bool = False
    #: Its derivatives are constants that a test picks, and so are not NaN where an operand is.
    is_piecewise_linear: bool = False
    #: If scaling its operands scales its result, the power of each scale by which it does; or None.
    degrees: Callable[[Op], tuple[float, ...] | None] = lambda op: None

    cost: Cost
    #: How many units of work it does.
    units: Callable[[Op], float] = largest_size
    #: It stays opaque, but XLA compiles it together with its neighbours.
    is_arithmetic: bool = False
    #: The rounds of a loop that JAX makes of it, however few its elements.
    rounds: int = 0

    elementwise: bool = False
    #: It stays opaque, but works on each element alone.
    is_pointwise: bool = False
    #: Its first operand is a flag, whatever the dtype of the others.
    is_flagged: bool = False
    commutes: bool = False
    #: Each element of its result is a copy of an element of an operand.
    moves: bool = False
    #: Its result is its one operand, read with other strides.
    is_view: bool = False
    #: It reads no more of its first operand than it gives.
    selects: bool = False
    #: For a scatter, the operation that joins an element and its update, or "set".
    scatters: str | None = None
    #: Its result has the numbers of its last operand, in order, so a formula need not show it.
    is_transparent: bool = False
    #: It picks one of its operands, or of its terms: not one that is so related to the result.
    passes_over: str | None = None
    #: For a reduction, the operation that joins two of its terms.
    combines: str | None = None
    #: From a dtype, to the number that leaves the other operand as it is.
    identity: Callable[[np.dtype[Any]], Any] | None = None
    #: It may not be merged with its twin, moved, or run more or less often.
    is_pinned: bool = False
    #: It calls a function of Python's, which may raise where the program would not have called it.
    calls_host: bool = False
    #: From the operation, an operand's position and an axis of that, to the axis of the result, if
    #: it does the same to each slice along it.
    axis: Callable[[Op, int, int], int | None] | None = None
    #: From a builder, the operation, and its `Rows`, to the result for all rows. JAX's `vmap`
    #: serves where there is none.
    batch: Callable[..., Value] | None = None
    #: From the operation, to a JAX function with its values that calls no library; or to None.
    decomposition: Callable[[Op], Callable[..., Any] | None] | None = None
    #: JAX's derivative is that of its decomposition only if its operand is a symmetric matrix.
    is_for_symmetric: bool = False

    @property
    def is_worth_storing(self) -> bool:
        """Whether a tape of "costly" results holds this one."""
        is_costly = self.cost > Cost.CHEAP and not (self.is_arithmetic or self.calls_host)
        return is_costly or self.combines == "add"

    @property
    def signs(self) -> tuple[int, ...]:
        """If it only adds and subtracts its operands, the sign of each; or else none."""
        partials = () if isinstance(self.partials, Derivative) else self.partials
        return tuple(1 if x == "1" else -1 for x in partials) if {*partials} <= {"1", "-1"} else ()


@dataclass(frozen=True)
class Rows:
    """The operands of an operation that is run `count` times. Those `stacked` have a first axis."""

    count: int
    values: Sequence[Value]
    stacked: Sequence[bool]


TABLE: dict[str, Definition] = {}
#: By the name of a JAX primitive, how it is read. They are tried in turn.
READERS: dict[str, list[Callable[..., Any]]] = {}
_BY_PRIMITIVE: dict[str, Definition] = {}

UNKNOWN = Definition(
    kind="opaque", partials=Derivative.BY_JAX, domain=nowhere_known, cost=Cost.LIBRARY
)


def define(kind: str, **facts: Any) -> Definition:
    """Enter an operation in the table."""
    if kind in TABLE:
        raise ValueError(f"the operation {kind!r} is defined twice")
    entry = TABLE[kind] = Definition(kind=kind, **facts)
    for primitive, read in entry.primitives.items():
        READERS.setdefault(primitive, []).append(read)
        _BY_PRIMITIVE[primitive] = entry
    if entry.is_worth_storing:
        COSTLY_PRIMITIVES.update(entry.primitives or [kind])
    return entry


def definition(op: Op) -> Definition:
    """The entry of `op`. A primitive that was not read as its native operation is unknown."""
    if isinstance(op, Opaque):
        entry = TABLE.get(op.primitive, UNKNOWN)
        return entry if entry.code is None else UNKNOWN
    return TABLE.get(op.kind, UNKNOWN)


def likeness(op: Op) -> Definition:
    """For an operation on complex numbers or narrow floats, the entry of the same on plain ones."""
    entry = definition(op)
    if isinstance(op, Opaque) and entry is UNKNOWN:
        return _BY_PRIMITIVE.get(op.primitive, entry)
    return entry


def entries_inside(op: Op) -> list[Definition]:
    """Those of an opaque operation's primitive, and of all the primitives in its code."""
    return [TABLE.get(name, UNKNOWN) for name in op.inside] if isinstance(op, Opaque) else []


def draws(op: Op) -> bool:
    """Whether it gives other numbers each time that it runs."""
    return any(entry.is_pinned for entry in entries_inside(op))


def calls_host(op: Op) -> bool:
    return any(entry.calls_host for entry in entries_inside(op))


def is_arithmetic(op: Op) -> bool:
    """Whether it is opaque, and XLA still compiles it together with its neighbours."""
    entry = likeness(op)
    return isinstance(op, Opaque) and (entry.is_arithmetic or entry.elementwise or entry.moves)


def is_native(op: Op) -> bool:
    return TABLE.get(op.kind, UNKNOWN).infer is not None


def is_elementwise(op: Op) -> bool:
    return TABLE.get(op.kind, UNKNOWN).elementwise


def is_extreme(op: Op) -> bool:
    """Whether it picks the largest or the least of its operands, or of its terms."""
    entry = definition(op)
    return (TABLE[entry.combines] if entry.combines else entry).passes_over is not None


def is_slow(op: Op) -> bool:
    """Whether it is worth more to keep its result than to compute that again."""
    return isinstance(op, Opaque) or (is_native(op) and TABLE[op.kind].cost > Cost.CHEAP)


def positions(operands: Operands, count: int) -> tuple[int, ...]:
    return tuple(range(count) if isinstance(operands, str) else (k % count for k in operands))


def linear_operands(op: Op) -> tuple[int, ...]:
    """The positions of the operands in which `op` is jointly linear."""
    fill = op.params.get("fill_value") if isinstance(op, Opaque) else None
    # A gather may give a number other than zero for an index that is out of bounds.
    if fill and not math.isnan(fill):
        return ()
    return positions(definition(op).linear, len(op.args))


def carries_derivative(kind: str, args: Sequence[Value], result: Type) -> bool:
    """Whether the result of such an operation is active."""
    differentiable = TABLE.get(kind, UNKNOWN).partials is not Derivative.ZERO
    return differentiable and any(arg.active for arg in args) and result.has_tangent


def is_singular(op: Op) -> bool:
    """Whether a derivative of `op` can be infinite or NaN, given what is known of its operands."""
    if (domain := definition(op).domain) is everywhere:
        return False
    known = (x.const if foldable(x) else np.float64("nan") for x in op.args)
    with np.errstate(all="ignore"):
        return not np.all(domain(*known, **op.params))


def following_axis(op: Op, position: int, axis: int) -> int | None:
    """Where an operand's axis goes in the result, if `op` does the same to each slice along it."""
    entry = definition(op)
    return axis if entry.elementwise else entry.axis(op, position, axis) if entry.axis else None


def reduction_by(kind: str) -> str:
    """The reduction whose terms are joined by this operation."""
    return next(entry.kind for entry in TABLE.values() if entry.combines == kind)


def identity_of(kind: str, dtype: np.dtype[Any]) -> Any:
    identity = TABLE[kind].identity
    assert identity is not None
    return identity(dtype)
