"""What a trip reads and writes of large arrays.

Some releases of XLA make no single kernel of a loop in which two kernels that each touch a large
array, however little of it, could run side by side. They cannot if each waits for the last.
"""

from collections.abc import Sequence

from workbench.cost.target import Target
from workbench.ir.analysis import operands
from workbench.ir.nodes import Op, Value, kind_of

#: XLA adds up all the arrays of a kernel, which may have this many.
_ARRAYS_PER_KERNEL = 8


def is_large(x: Value, on: Target) -> bool:
    return bool(_ARRAYS_PER_KERNEL * x.type.nbytes >= on.facts["stream_bytes"])


def is_access(op: Op, on: Target) -> bool:
    """Whether it reads or writes a small part of a large array."""
    if kind_of(op) not in ("slice", "window", "take", "gather", "update"):
        return False
    if op.kind == "slice" and max(op.params["strides"]) > 1:
        return False
    array, *others = op.args
    parts = others if op.kind == "update" else [*others, op.result]
    is_few = all(x.size and not is_large(x, on) for x in parts)
    return array.type.is_plain and is_large(array, on) and is_few


def can_be_ordered(body: Sequence[Op], rows: Sequence[Value], on: Target) -> bool:
    """Whether it is one kernel once each access, and each of its `rows`, waits for the last."""
    others = (op for op in body if not is_access(op, on) and op.kind != "reshape")
    rest = (x for op in others for x in (*operands(op), *op.results))
    is_plain = all(x.type.is_plain and x.size for x in rows)
    return is_plain and not any(is_large(x, on) for x in (*rows, *rest)) and on.facts["heeds_order"]
