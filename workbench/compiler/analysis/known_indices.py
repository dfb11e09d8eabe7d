"""The integers in a loop's body that can be worked out now, for every iteration."""

import numpy as np

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.nodes import Value
from workbench.compiler.ir.table import TABLE, is_elementwise, is_native

Tables = dict[Value, np.ndarray]


def known_integers(state: State, given: Tables | None = None) -> Tables:
    """For each single integer or flag that is known, its value at each position of the loop.

    Those `given` are an enclosing loop's, with a last axis of length 1 for this one's positions.
    """
    loop, tables = state.loop, dict(given or {})
    iterations = np.arange(loop.length or 0)[:: -1 if loop.reverse else 1]
    for carry in state.parallel:
        step = state.step_of(carry)
        if step is not None and foldable(step) and foldable(carry.init) and carry.init.size == 1:
            sign = -1 if carry.next.made_by("sub") else 1
            table = carry.init.const.item() + sign * step.const.item() * iterations
            tables[carry.entry] = table.astype(carry.init.dtype)
    for array, row in loop.reads:
        if isinstance(array.const, np.ndarray) and row.size == 1 and not row.type.is_float:
            tables[row] = array.const.ravel()
        elif array.made_by("iota") and not row.type.is_float:
            tables[row] = np.arange(array.size, dtype=array.dtype)
    for op in loop.body.ops:
        known = all(arg in tables or (foldable(arg) and arg.size == 1) for arg in op.args)
        if not is_native(op) or not known or op.result.size != 1 or op.result.type.is_float:
            continue
        args = [tables[arg] if arg in tables else arg.const.reshape(()) for arg in op.args]
        fold = TABLE[op.kind].fold
        if op.kind == "reshape":
            tables[op.result] = args[0]
        elif is_elementwise(op) and fold is not None:
            with np.errstate(all="ignore"):
                tables[op.result] = fold(*args, **op.params).astype(op.result.dtype)
    return tables
