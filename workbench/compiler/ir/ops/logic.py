"""Tests, flags, and the operations that choose a value or stop a derivative."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.nodes import BOOL, Type, Value
from workbench.compiler.ir.ops.elementwise import elementwise, joint_shape
from workbench.compiler.ir.table import Cost, Derivative, define, everywhere

Simplify = Callable[..., Value | None]


def _flag(*types: Type) -> Type:
    return Type(joint_shape(types), BOOL)


def _test_of_flag(when_0: bool | None, when_1: bool) -> Simplify:
    """A test of a flag that was converted to an index is the flag, or its negation."""

    def simplify(b: Builder, x: Value, y: Value) -> Value | None:
        view = x.made_by("reshape")
        op = (view.args[0] if view else x).made_by("convert")
        wanted = {0: when_0, 1: when_1}.get(uniform(y))
        if op is None or op.args[0].dtype != BOOL or wanted is None:
            return None
        return b.reshape(op.args[0] if wanted else b.emit("not", op.args[0]), x.shape)

    return simplify


def _operator(kind: str, python: str, text: str, latex: str, precedence: int, **facts: Any) -> None:
    elementwise(
        kind,
        f"{{0}} {python} {{1}}",
        operands=("a", "b"),
        precedence=precedence,
        symbol=(f" {text} ", f" {latex} "),
        partials=Derivative.ZERO,
        **facts,
    )


def _comparison(kind: str, python: str, latex: str, fold: Any, **facts: Any) -> None:
    _operator(kind, python, python, latex, 1, infer=_flag, fold=fold, **facts)


_comparison("eq", "==", "=", np.equal, simplify=_test_of_flag(False, True))
_comparison("ne", "!=", r"\ne", np.not_equal)
_comparison("lt", "<", "<", np.less)
_comparison("le", "<=", r"\le", np.less_equal)
_comparison("gt", ">", ">", np.greater)
_comparison("ge", ">=", r"\ge", np.greater_equal, simplify=_test_of_flag(None, True))


def _with_identity(identity: bool) -> dict[str, Any]:
    def simplify(b: Builder, x: Value, y: Value) -> Value | None:
        for known, other in ((x, y), (y, x)):
            if known.dtype == BOOL and uniform(known) is not None:
                return other if uniform(known) == identity else known
        return None

    return {"simplify": simplify, "identity": lambda dtype: identity}


_operator("or", "|", "or", r"\lor", 2, fold=np.bitwise_or, **_with_identity(False))
_operator("xor", "^", "xor", r"\oplus", 3, fold=np.bitwise_xor)
_operator("and", "&", "and", r"\land", 4, fold=np.bitwise_and, **_with_identity(True))

elementwise(
    "not",
    "~{0}",
    precedence=7,
    fold=np.invert,
    simplify=lambda b, x: op.args[0] if (op := x.made_by("not")) else None,
    partials=Derivative.ZERO,
)
elementwise(
    "is_finite", "jnp.isfinite({0})", infer=_flag, fold=np.isfinite, partials=Derivative.ZERO
)
elementwise(
    "is_sound",
    "rt.is_sound({all})",
    primitives={},
    operands=("growth", "start", "first", "final"),
    infer=_flag,
    partials=Derivative.ZERO,
)
for _kind, _fold in (("everywhere", np.all), ("is_in_range", None), ("is_well_conditioned", None)):
    define(
        _kind,
        code=f"rt.{_kind}({{all}})",
        infer=lambda *_: Type((), BOOL),
        fold=_fold,
        partials=Derivative.ZERO,
        domain=everywhere,
        cost=Cost.CHEAP,
    )


def _read_select(b: Builder, which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return b.emit("select", which, cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = b.emit("select", b.emit("ge", which, k), case, chosen)
    return chosen


def _select(b: Builder, taken: Value, x: Value, y: Value) -> Value | None:
    if uniform(taken) is not None:
        return x if uniform(taken) else y
    if x.dtype == BOOL and uniform(x) is not None:
        return b.emit("or", taken, y) if uniform(x) else b.emit("and", b.emit("not", taken), y)
    if y.dtype == BOOL and uniform(y) is not None:
        return b.emit("or", b.emit("not", taken), x) if uniform(y) else b.emit("and", taken, x)
    return x if x is y and x.is_const else None


elementwise(
    "select",
    "jnp.where({0}, {1}, {2})",
    primitives={"select_n": _read_select},
    operands=("taken", "a", "b"),
    takes_numbers=True,
    is_flagged=True,
    fold=np.where,
    simplify=_select,
    partials=(None, "1 if taken else None", "None if taken else 1"),
    linear=(1, 2),
)


def _gate(b: Builder, taken: Value, x: Value) -> Value | None:
    if uniform(taken) is not None:
        return x if uniform(taken) else b.emit("stop_gradient", x)
    return x if x.is_const or x.made_by("stop_gradient") else None


# Passes make a gate only where its result counts for nothing unless the flag holds.
elementwise(
    "gate",
    "rt.gate({0}, {1})",
    primitives={},
    operands=("taken", "x"),
    is_flagged=True,
    simplify=_gate,
    partials=(None, "1 if taken else None"),
    linear=(1,),
    is_transparent=True,
    cost=Cost.FREE,
)

elementwise(
    "stop_gradient",
    "lax.stop_gradient({0})",
    fold=np.asarray,
    simplify=lambda b, x: (
        x if x.is_const or x.made_by("stop_gradient") or not x.type.has_tangent else None
    ),
    partials=Derivative.ZERO,
    is_transparent=True,
    cost=Cost.FREE,
)

elementwise(
    "barrier",
    "lax.optimization_barrier({0})",
    primitives={},
    fold=np.asarray,
    partials=Derivative.BY_JAX,
    is_piecewise_linear=True,
    is_transparent=True,
)

elementwise(
    "fence",
    "rt.fence({0})",
    primitives={},
    partials=Derivative.BY_JAX,
    is_piecewise_linear=True,
    is_transparent=True,
    cost=Cost.DIVISION,
)
