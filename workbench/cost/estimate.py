"""How long operations take on a `Target`, in seconds. Every default comes from comparing these.

Straight-line code costs its arithmetic and its kernels' launches. A loop costs, in each trip, its
arithmetic and the rows that it moves, and its launches too unless XLA makes one kernel of it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workbench.cost.target import Target
from workbench.ir.analysis import operands, users
from workbench.ir.nodes import Branch, Loop, Op, Opaque, Region, Spliced, Value
from workbench.ir.table import Cost, definition, is_native, largest_size, linear_operands
from workbench.ops.kept import SCATTERS

#: The trips assumed of a loop that ends when its data say so.
ASSUMED_TRIPS = 2000
#: A derivative does about this many cheap operations for each of the value's, and as many kernels.
DERIVATIVE = 2
#: XLA writes out a smaller product of two matrices, and calls a library for a larger one.
_SMALLEST_LIBRARY_PRODUCT = 64
#: What a kernel reads and writes, in values like its result.
_VALUES_PER_KERNEL = 3
#: What XLA counts for a row beside the row: its index, its place in the state, and its operands.
_BYTES_PER_ROW = 48
#: Before and after a loop, XLA copies its state and clears its outputs.
_LAUNCHES_PER_LOOP = 10
#: Past these bytes, an array may be only so many times as large as a loop's own tape.
_LITTLE_MEMORY, _MOST_GROWTH = 2**25, 4


class Estimate(NamedTuple):
    seconds: float
    #: What it holds in memory meanwhile.
    nbytes: float = 0
    #: Why it is not to be the default, however quick: a cost that is not in seconds.
    doubt: str | None = None


def trips(loop: Loop) -> int:
    return ASSUMED_TRIPS if loop.length is None else loop.length


def is_library_call(op: Op) -> bool:
    entry = definition(op)
    if entry.cost is not Cost.MULTIPLY_ADD:
        return entry.cost is Cost.LIBRARY and not op.regions and not _holds_code(op)
    matrices = all(sum(n > 1 for n in x.shape) > 1 for x in op.args)
    return matrices and entry.units(op) >= _SMALLEST_LIBRARY_PRODUCT


def _holds_code(op: Op) -> bool:
    """Whether it is a function with a derivative of its own, which XLA sees through."""
    return isinstance(op, Opaque) and op.primitive.startswith(("custom_jvp", "custom_vjp"))


def _arms(op: Op) -> list[Region]:
    """The regions of which one runs."""
    if isinstance(op, Branch):
        return op.regions[1:] if op.is_guard else op.regions
    return op.regions[1:] if op.kind == "forward" else op.regions[:1]


def work(ops: Iterable[Op], on: Target, rows: int = 1, *, up_to: Cost | None = None) -> float:
    """The arithmetic of `ops`, for `rows` sets of operands at once.

    With `up_to`, a function that is costlier counts as one of that cost.
    """
    return sum(_work(op, on, rows, up_to) for op in ops)


def _work(op: Op, on: Target, rows: int, up_to: Cost | None) -> float:
    if op.regions:
        inside = max(work(arm.ops, on, rows, up_to=up_to) for arm in _arms(op))
        return trips(op) * inside if isinstance(op, Loop) else inside
    entry = definition(op)
    cost, units = entry.cost, rows * entry.units(op)
    if cost is Cost.MULTIPLY_ADD:
        return max(units * on.multiply_add, largest_size(op) * on.vector_product)
    if up_to is not None and cost <= Cost.TRANSCENDENTAL:
        cost = min(cost, up_to)
    rates = {Cost.FREE: 0, Cost.CHEAP: on.flop, Cost.TRANSCENDENTAL: on.transcendental}
    return rates.get(cost, on.division) * (units + on.vector_length - 1)


def linear_work(ops: Iterable[Op], on: Target, rows: int = 1) -> float:
    """That of taking one tangent forward through the active `ops`, or one cotangent back."""
    active = (op for op in ops if any(x.active for x in op.results))
    return work(active, on, rows, up_to=Cost.CHEAP)


def kernel_results(ops: Sequence[Op], results: Sequence[Value] = ()) -> list[Value]:
    """The values that XLA stores: it fuses cheap elementwise work into its only user."""
    used_by = users(ops)
    found = dict.fromkeys(x for x in results if x.op is not None)
    for op in ops:
        entry = definition(op)
        if isinstance(op, Spliced | Branch):
            found |= dict.fromkeys(x for arm in _arms(op) for x in kernel_results(arm.ops))
        is_cheap = entry.elementwise and entry.cost is Cost.CHEAP
        is_fused = entry.cost is Cost.FREE or (is_cheap and len(set(used_by[op.result])) < 2)
        if not is_fused and not isinstance(op, Spliced):
            found |= dict.fromkeys(op.results)
    return list(found)


def operations(ops: Iterable[Op]) -> int:
    return sum(definition(op).cost is not Cost.FREE for op in Region([], list(ops), []).walk())


def launches(ops: Sequence[Op], on: Target) -> float:
    """Starting the kernels of some operations and of their derivative."""
    stored = kernel_results(ops, ops[-1].results if ops else ())
    return sum(1 + DERIVATIVE * x.active for x in stored) * on.launch


def gradient(ops: Sequence[Op], on: Target, rows: int = 1) -> float:
    """The value and gradient of straight-line code, for `rows` sets of operands at once."""
    return work(ops, on, rows) + DERIVATIVE * linear_work(ops, on, rows) + launches(ops, on)


def residuals(ops: Iterable[Op]) -> list[Value]:
    """About what reverse mode keeps: a slope for each operation that is not linear."""
    found: list[Value] = []
    for op in ops:
        entry, active = definition(op), [x for x in op.args if x.active]
        if isinstance(op, Loop):
            rows = residuals(op.body.ops) if not op.levels else []
            found += [Value(x.type.with_shape((trips(op), *x.shape))) for x in rows]
        elif op.regions:
            found += residuals(inner for arm in _arms(op) for inner in arm.ops)
        elif entry.scales and is_native(op):
            found += [x for x in op.args if any(y is not x for y in active) or len(active) > 1]
        elif active and not linear_operands(op) and entry.cost is not Cost.FREE:
            found += op.results
    return list(dict.fromkeys(x for x in found if not x.is_const))


def at_once(ops: Sequence[Op], loop: Loop) -> Estimate:
    """The memory for doing these operations of a loop for all its trips at once."""
    inside = list(Region([], list(ops), []).walk())
    varying = [x for op in inside if op.kind != "broadcast" for x in op.results]
    # Under vmap, a branch gives each row its own copy of all that its arms read.
    varying += [x for op in ops if isinstance(op, Branch) for x in operands(op)]
    hidden = (op.largest for op in inside if isinstance(op, Opaque))
    largest = max((*hidden, *(x.type.nbytes for x in varying)), default=0)
    nbytes, rows = (2 + DERIVATIVE) * trips(loop) * largest, (*loop.reads, *loop.writes)
    taped = sum(x.type.nbytes for x in (*residuals(ops), *(row for _, row in rows)))
    grows = nbytes > _LITTLE_MEMORY and largest > _MOST_GROWTH * taped
    doubt = f"it would need about {nbytes / 2**20:,.0f} MiB, and the loop needs far less"
    return Estimate(0, nbytes, doubt if grows else None)


class Sweep(NamedTuple):
    """One run through a loop's trips. The figures are for one trip."""

    trips: int
    work: float
    #: The values that its kernels store, with one entry for each kernel.
    kernels: Sequence[Value]
    #: The rows that it reads from, or writes to, arrays that have one for each trip.
    rows: Sequence[Value]
    body: Sequence[Op]

    @property
    def streamed(self) -> int:
        return sum(x.type.nbytes for x in self.rows)

    def may_be_one_kernel(self, on: Target) -> bool:
        """Whether it is, if the arrays that it scans are small enough."""
        inside = list(Region([], list(self.body), []).walk())
        if any(map(is_library_call, inside)):
            return False
        touched = _VALUES_PER_KERNEL * sum(x.type.nbytes for x in self.kernels)
        touched += 2 * self.streamed + _BYTES_PER_ROW * len(self.rows)
        if touched >= on.facts["kernel_bytes"]:
            return False
        scatters = any(isinstance(op, Opaque) and op.primitive in SCATTERS for op in inside)
        return not scatters or on.facts["inlines_scatters"]

    def block(self, on: Target) -> int | None:
        """The trips to a block that keep it one kernel: 0 if it needs none, None if none do."""
        if not self.may_be_one_kernel(on):
            return None
        # The tape is only estimated, so there is room to spare. No known limit is under 16 KiB.
        total = 2 * self.trips * self.streamed
        if total < 2**14 or total < on.facts["stream_bytes"]:
            return 0
        return int(on.facts["stream_bytes"] / (2 * self.streamed)) or None

    def seconds(self, on: Target, block: int | None) -> float:
        """As one kernel, in blocks if `block` is not 0; or with None, a kernel at a time."""
        is_pooled = self.trips * self.streamed <= on.pooled_bytes
        trip = self.work + self.streamed * (on.byte if is_pooled else on.fresh_byte) / 2
        start = (_LAUNCHES_PER_LOOP + len(self.rows)) * on.launch
        launches = (1 + len(self.kernels) + len(self.rows)) * on.launch
        if block is None:
            return start + self.trips * (trip + launches)
        trip += sum(x.size > 1 for x in self.kernels) * on.inlined_launch
        # Each block's rows are copied, by kernels that XLA hands to its threads.
        blocks = math.ceil(self.trips / block) if block else 0
        copying = blocks * 4 * (2 + len(self.rows)) * on.launch
        return start + self.trips * trip + copying

    def least_seconds(self, on: Target) -> float:
        return min(self.seconds(on, None), self.seconds(on, self.block(on)))


def value_sweep(loop: Loop, on: Target) -> Sweep:
    """The loop as it is, with no derivative."""
    ops, rows = loop.body.ops, [row for _, row in (*loop.reads, *loop.writes)]
    kernels = kernel_results(ops, loop.body.results[: loop.carried])
    return Sweep(trips(loop), work(ops, on), kernels, rows, ops)


def elements(ops: Iterable[Op]) -> int:
    """The numbers that `ops` and their derivative compute, with each loop's body counted once."""
    inside = (op for op in Region([], list(ops), []).walk() if definition(op).cost is not Cost.FREE)
    return (1 + DERIVATIVE) * sum(x.size for op in inside for x in op.results)
