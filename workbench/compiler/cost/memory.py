"""How much memory a gradient holds, in bytes."""

from collections.abc import Iterable, Sequence

from workbench.compiler.cost.estimate import DERIVATIVE, Estimate, arms, trip_count
from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Branch, Loop, Op, Opaque, Region, Value
from workbench.compiler.ir.table import Cost, definition, likeness, linear_operands

#: Past these bytes, an array may be only so many times as large as a loop's own tape.
LITTLE_MEMORY, _MOST_GROWTH = 2**25, 4


def is_linear(op: Op) -> bool:
    """Whether reverse mode stores nothing for it."""
    entry = likeness(op)
    is_alike = entry is not definition(op) and bool(entry.linear)
    return is_alike or entry.is_real_linear or bool(linear_operands(op))


def residuals(ops: Iterable[Op]) -> list[Value]:
    """About what reverse mode keeps: a derivative for each operation that is not linear."""
    found: list[Value] = []
    for op in ops:
        entry, active = likeness(op), [x for x in op.args if x.active]
        if isinstance(op, Loop):
            rows = [] if op.levels or op.retaped else residuals(op.body.ops)
            found += [Value(x.type.with_shape((trip_count(op), *x.shape))) for x in rows]
        elif op.regions:
            found += residuals(inner for arm in arms(op) for inner in arm.ops)
        elif entry.scales and entry.infer:
            found += [x for x in op.args if any(y is not x for y in active) or len(active) > 1]
        elif active and not is_linear(op) and entry.cost is not Cost.FREE:
            found += op.results
    return list(dict.fromkeys(x for x in found if not x.is_const))


def largest_bytes(region: Region) -> int:
    """Those of the largest array that it makes, at any depth."""
    sizes = (
        max([op.largest if isinstance(op, Opaque) else 0, *(x.type.nbytes for x in op.results)])
        for op in region.walk()
        if op.kind != "broadcast"
    )
    return max(sizes, default=0)


def allowed_bytes(region: Region) -> int:
    """About what JAX's gradient of a program holds at once, with room for a rewrite's needs."""
    return sum(x.type.nbytes for x in residuals(region.ops)) + 2 * largest_bytes(region)


def at_once(ops: Sequence[Op], loop: Loop) -> Estimate:
    """The memory for doing these operations of a loop for all its iterations at once."""
    inside = list(Region([], list(ops), []).walk())
    varying = [x for op in inside if op.kind != "broadcast" for x in op.results]
    # Under vmap, a branch gives each row its own copy of all that its arms read.
    varying += [x for op in ops if isinstance(op, Branch) for x in operands(op)]
    hidden = (op.largest for op in inside if isinstance(op, Opaque))
    largest = max((*hidden, *(x.type.nbytes for x in varying)), default=0)
    nbytes, rows = (2 + DERIVATIVE) * trip_count(loop) * largest, (*loop.reads, *loop.writes)
    taped = sum(x.type.nbytes for x in (*residuals(ops), *(row for _, row in rows)))
    grows = nbytes > LITTLE_MEMORY and largest > _MOST_GROWTH * taped
    doubt = f"it would need about {nbytes / 2**20:,.0f} MiB, and the loop needs far less"
    return Estimate(0, nbytes, doubt if grows else None)
