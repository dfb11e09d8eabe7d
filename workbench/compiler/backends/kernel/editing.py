"""Editing the tensor IR without the builder, for the kinds and shapes that only kernels have."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from workbench.compiler.ir.nodes import Op, Region, Type, Value


def made(ops: list[Op], kind: str, args: Sequence[Value], type: Type, **params: Any) -> Value:
    """Append an operation, and return its result."""
    ops.append(Op(kind=kind, args=list(args), results=[Value(type)], params=params))
    return ops[-1].result


def with_operands(region: Region, change: Callable[[list[Op], Value], Value]) -> Region:
    """`change` gives each use's new operand, and may append operations. `region` is spent."""
    ops: list[Op] = []
    for op in region.ops:
        args = [change(ops, x) for x in op.args]
        ops.append(replace(op, args=args, regions=[with_operands(x, change) for x in op.regions]))
    return Region(region.params, ops, [change(ops, x) for x in region.results])
