"""Which results of a region can send a cotangent back to each value.

JAX never computes with the zero cotangent of a value that no differentiated result needs. Once that
value shares an array with others, its zero is a number like theirs, and 0 * inf is NaN. So passes
put together only values that the same results reach.
"""

from collections import defaultdict
from collections.abc import Sequence

from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.compiler.ir.table import Derivative, definition

#: For each value, a bit for each result that depends on it differentiably.
Reach = defaultdict[Value, int]


def reach_of(region: Region) -> Reach:
    reach: Reach = defaultdict(int)
    _through(region, [1 << k for k in range(len(region.results))], reach)
    return reach


def _mark(values: Sequence[Value], bits: Sequence[int], reach: Reach) -> None:
    for value, own in zip(values, bits, strict=True):
        if own and value.type.has_tangent:
            reach[value] |= own


def _through(region: Region, bits: Sequence[int], reach: Reach) -> None:
    _mark(region.results, bits, reach)
    for op in reversed(region.ops):
        own = [reach[result] for result in op.results]
        if isinstance(op, Loop):
            _through_loop(op, own, reach)
        elif isinstance(op, Branch):
            for arm in op.regions:
                _through(arm, own, reach)
        elif definition(op).partials is not Derivative.ZERO:
            _through_operation(op, own, reach)


def _through_operation(op: Op, bits: Sequence[int], reach: Reach) -> None:
    # What is written to a mutable array is not followed, so every result may depend on it.
    joint = -1 if op.has_effects else 0
    for own in bits:
        joint |= own
    inputs = operands(op)
    _mark(inputs, [joint] * len(inputs), reach)


def _through_loop(loop: Loop, bits: Sequence[int], reach: Reach) -> None:
    entries, rows = loop.body.params[: loop.carried], bits[loop.carried :]
    _mark(entries, bits[: loop.carried], reach)
    before = None
    while (carried := [reach[entry] for entry in entries]) != before:
        _through(loop.body, [*carried, *rows], reach)
        before = carried
    _mark(loop.args, [reach[param] for param in loop.body.params], reach)
