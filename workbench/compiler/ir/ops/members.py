"""What keeps the members of a batch in step through a while loop, and its stack of states."""

import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import BOOL, Type, Value
from workbench.compiler.ir.ops.elementwise import elementwise
from workbench.compiler.ir.table import Cost, Derivative, define, everywhere

define(
    "any_member",
    primitives={"any_member": lambda b, x, is_scalar: b.emit("any_member", x, is_scalar=is_scalar)},
    infer=lambda *_, **params: Type((), BOOL),
    code="rt.any_member({0}, is_scalar={is_scalar})",
    fold=lambda x, **_: np.any(x),
    partials=Derivative.ZERO,
    domain=everywhere,
    cost=Cost.CHEAP,
)


def _masked(b: Builder, running: Value, new: Value, old: Value) -> Value | None:
    return new if new is old or uniform(running) else None


define(
    "masked",
    primitives={"masked": lambda b, *args: b.emit("masked", *args)},
    operands=("running", "new", "old"),
    infer=lambda running, new, old: new,
    code="rt.masked({all})",
    simplify=_masked,
    partials=Derivative.LINEAR,
    domain=everywhere,
    linear=(1, 2),
    cost=Cost.FREE,
    axis=lambda op, position, axis: axis,
)

elementwise("unspecified", "rt.unspecified({0})", partials=Derivative.ZERO, cost=Cost.FREE)
