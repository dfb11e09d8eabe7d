"""The memory that each loop's forward sweep keeps for the backward pass."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from workbench.compiler.frontend.jaxprs import capture_values
from workbench.compiler.ir.dataflow import cone, operands
from workbench.compiler.ir.emit import origin_of
from workbench.compiler.ir.nodes import Branch, Loop, Op, Source, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition


def tape_bytes(jaxpr: Any, values: int, platform: str) -> Counter[Source]:
    """By the line of an outermost loop. The first `values` results are the function's own."""
    body = pruned(capture_values(jaxpr, platform))
    forward = cone(body.ops, body.results[:values])
    backward = set(body.ops).difference(forward)
    return _kept(forward, {x for op in backward for x in operands(op)})


def _kept(ops: list[Op], wanted: Collection[Value]) -> Counter[Source]:
    found, kept = Counter[Source](), set(wanted)
    for op in reversed(ops):
        if isinstance(op, Loop) and (source := origin_of(op.source)):
            found[source] += sum(array.type.nbytes for array, _ in op.writes if array in kept)
        elif isinstance(op, Branch):
            # A guard's first arm is its fallback.
            arm = op.regions[-1]
            pairs = zip(op.results, arm.results, strict=True)
            found += _kept(arm.ops, {inner for outer, inner in pairs if outer in kept})
        elif definition(op).moves and op.result in kept:
            kept.update(op.args)
    return +found
