"""A product of a computed array with a vector, as a sum that fuses with what computes the array.

A contraction reads its factors from memory. A quadrature would so store its whole integrand.
"""

from collections import Counter
from dataclasses import replace

from workbench.compiler.backends.kernel.editing import made
from workbench.compiler.ir.dataflow import cone, operands
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.table import is_elementwise

#: A smaller array stays in the first-level cache, where storing it costs little.
_FEWEST_ELEMENTS = 4096


def _long_axes(x: Value) -> list[int]:
    return [n for n in x.shape if n > 1]


def _as_sum(ops: list[Op], dot: Op, uses: Counter[Value]) -> bool:
    """Append the sum that stands for `dot`, if there is one."""
    summed, (batch, _) = dot.params["dims"]
    side = max((0, 1), key=lambda k: dot.args[k].size)
    x, weights = dot.args[side], dot.args[1 - side]
    is_last = tuple(summed[side]) == (len(x.shape) - 1,) and weights.size == x.shape[-1] > 1
    if batch or not is_last or x.size < _FEWEST_ELEMENTS or x.dtype != dot.result.dtype:
        return False
    while uses[x] == 1 and (op := x.made_by("reshape")) and _long_axes(op.args[0]) == _long_axes(x):
        x = op.args[0]
    if uses[x] != 1 or x.op not in ops or not is_elementwise(x.op) or x.shape[-1] == 1:
        return False
    *rows, n = x.shape
    shape = (*[1] * len(rows), n)
    weights = made(ops, "reshape", [weights], x.type.with_shape(shape), shape=shape)
    terms = made(ops, "mul", [x, weights], x.type)
    total = made(ops, "sum", [terms], x.type.with_shape(rows), axes=(len(rows),))
    ops.append(
        Op(kind="reshape", args=[total], results=dot.results, params={"shape": dot.result.shape})
    )
    return True


def with_weighted_sums(region: Region) -> Region:
    """`region` is spent."""
    uses = Counter([*region.results, *(x for op in region.ops for x in operands(op))])
    ops: list[Op] = []
    for op in region.ops:
        if op.regions:
            ops.append(replace(op, regions=list(map(with_weighted_sums, op.regions))))
        elif op.kind != "dot" or not _as_sum(ops, op, uses):
            ops.append(op)
    return Region(region.params, cone(ops, region.results), region.results)
