"""What the entries of elementwise operations have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Shape, Type, Value
from workbench.compiler.ir.table import Cost, Definition, Rows, define, everywhere


def joint_shape(types: Sequence[Type]) -> Shape:
    shapes = {t.shape for t in types if t.shape}
    if len({len(shape) for shape in shapes}) > 1:
        raise TypeError(f"operands of different ranks: {', '.join(map(str, types))}")
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _joint(*types: Type, **_: Any) -> Type:
    return Type(joint_shape(types), types[-1].dtype)


def read_as(kind: str) -> Callable[..., Value | None]:
    """The reader of a primitive that is this very operation."""

    def read(b: Builder, *args: Value) -> Value | None:
        return b.emit(kind, *args) if len({arg.dtype for arg in args}) == 1 else None

    return read


def aligned(b: Builder, op: Op, rows: Rows) -> list[Value]:
    """The operands, each with an axis for the rows, and the rank that broadcasting needs."""
    ones = (1,) * len(op.result.shape)
    return [
        b.reshape(x, (rows.count, *(own.shape or ones)))
        if is_stacked
        else b.reshape(x, (1, *own.shape) if own.shape else ())
        for own, x, is_stacked in zip(op.args, rows.values, rows.stacked, strict=True)
    ]


def _batch(b: Builder, op: Op, rows: Rows) -> Value:
    return b.emit(op.kind, *aligned(b, op, rows), **op.params)


def elementwise(kind: str, code: str, **facts: Any) -> Definition:
    """Unless `facts` say otherwise, it is cheap, and comes from the primitive of the same name."""
    usual = {
        "primitives": {kind: read_as(kind)},
        "infer": _joint,
        "domain": everywhere,
        "cost": Cost.CHEAP,
        "takes_numbers": "precedence" in facts,
    }
    return define(kind, code=code, elementwise=True, batch=_batch, **usual | facts)


def function(kind: str, derivative: str, domain: Callable[..., Any], **facts: Any) -> Definition:
    """A function of one number, which is `lax`'s of the same name unless `code` says otherwise."""
    usual: dict[str, Any] = {"code": f"lax.{kind}({{0}})", "cost": Cost.TRANSCENDENTAL}
    return elementwise(kind, partials=(derivative,), domain=domain, **usual | facts)
