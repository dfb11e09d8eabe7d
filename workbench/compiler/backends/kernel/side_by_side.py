"""Independent calls of one elementary function on a few numbers each, as one call on a vector."""

from collections import defaultdict
from dataclasses import replace

from workbench.compiler.backends.kernel.arithmetic import COSTS
from workbench.compiler.backends.kernel.editing import made
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Op, Region, Value

#: Filling and emptying the lanes pays for a function of this many instructions, from so many calls.
_COSTLY, _FEWEST_CALLS = 30, 2


def side_by_side(region: Region, width: int) -> Region:
    """`region` is spent. Calls are independent if equally many others lead up to each."""
    levels: dict[Value, int] = {}
    stages: dict[int, list[Op]] = defaultdict(list)
    calls: dict[int, dict[object, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for op in region.ops:
        level = max((levels.get(x, 0) for x in operands(op)), default=0)
        is_call = COSTS.get(op.kind, 0) >= _COSTLY and 2 * op.result.size <= width
        if is_call and len(op.args) == 1:
            calls[level][op.kind, op.result.dtype].append(op)
            level += 1
        else:
            stages[level].append(replace(op, regions=[side_by_side(x, width) for x in op.regions]))
        levels |= dict.fromkeys(op.results, level)
    ops: list[Op] = []
    for level in sorted({*stages, *calls}):
        ops += stages[level]
        for own in calls[level].values():
            ops += _as_one(own) if len(own) >= _FEWEST_CALLS else own
    return Region(region.params, ops, region.results)


def _as_one(calls: list[Op]) -> list[Op]:
    ops, like, start = list[Op](), calls[0].result.type, 0
    rows = [made(ops, "reshape", op.args, like.with_shape([op.result.size])) for op in calls]
    whole = like.with_shape([sum(x.size for x in rows)])
    results = made(ops, calls[0].kind, [made(ops, "concat", rows, whole, axis=0)], whole)
    for op, row in zip(calls, rows, strict=True):
        part = made(ops, "slice", [results], row.type, starts=(start,), strides=(1,))
        ops.append(Op(kind="reshape", args=[part], results=op.results))
        start += row.size
    return ops
