"""A branch as straight-line code: every arm is computed, and phi nodes pick the results."""

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import free_values, may_fail
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Value


def can_flatten(branch: Branch) -> bool:
    """An arm with a loop in it might never end for the data that the other arm is for."""
    loops = any(isinstance(op, Loop) for arm in branch.regions for op in arm.walk())
    plain = all(result.type.is_plain for result in branch.results)
    return plain and not (branch.is_pinned or branch.is_guard or loops or may_fail([branch]))


def flattened(b: Builder, branch: Branch) -> list[Value]:
    """Each arm reads its inputs through gates, so one that is not taken passes no derivative."""
    (index,) = branch.args
    if index.dtype == BOOL:
        tests = [b.emit("not", index), index]
    else:
        tests = [b.emit("eq", index, k) for k in range(len(branch.regions))]
    merged: list[Value] = []
    for test, arm in zip(tests, branch.regions, strict=True):
        gates = {x: b.emit("gate", test, x) for x in free_values(arm) if x.type.has_tangent}
        env = b.copy(arm.ops, gates)
        results = [env.get(result, result) for result in arm.results]
        merged = (
            [b.emit("select", test, *pair) for pair in zip(results, merged, strict=True)]
            if merged
            else results
        )
    return merged
