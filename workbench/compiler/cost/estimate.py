"""How long operations take on a `Target`, in seconds. Every default comes from comparing these.

Straight-line code costs its arithmetic and its kernels' launches. A loop costs, in each iteration,
its arithmetic and the rows that it moves. Where XLA runs it and makes no single kernel of it, it
costs its launches too.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.compiler.backends.kernel.layout import FEWEST_IN_A_VECTOR
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.bounds import limits
from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.dataflow import operands, users
from workbench.compiler.ir.nodes import Branch, Carry, Loop, Op, Opaque, Region, Spliced, Value
from workbench.compiler.ir.ops.small import LARGEST_ORDER
from workbench.compiler.ir.table import (
    Cost,
    definition,
    is_arithmetic,
    is_native,
    largest_size,
)

#: The iterations assumed of a loop that ends when its data say so.
ASSUMED_ITERATIONS = 2000
#: A derivative does about this many cheap operations for each of the value's, and as many kernels.
DERIVATIVE = 2
#: XLA calls a library for a sum of this many terms.
_SMALLEST_LIBRARY_SUM = 4096
#: Finding one of many windows takes as long as this many additions in a row.
_INDEXED = 3
#: The additions in a row that take as long as an operation does before its result can be used.
_STEPS = {
    Cost.FREE: 0,
    Cost.CHEAP: 1,
    Cost.DIVISION: 5,
    Cost.MULTIPLY_ADD: 4,
    Cost.TRANSCENDENTAL: 20,
}
#: Work on many short rows takes this much longer, unless they are so few that LLVM unrolls them.
_SHORT_ROWS, _MOST_UNROLLED = 2.5, 64
#: What a kernel reads and writes, in values like its result.
_VALUES_PER_KERNEL = 3
#: What XLA counts for a row beside the row: its index, its place in the state, and its operands.
_BYTES_PER_ROW = 48
#: Before and after a loop, XLA copies its state and clears its outputs.
_LAUNCHES_PER_LOOP = 10


class Estimate(NamedTuple):
    seconds: float
    #: What it holds in memory meanwhile.
    nbytes: float = 0
    #: Why it is not to be the default, however quick: a cost that is not in seconds.
    doubt: str | None = None


def trip_count(loop: Loop) -> int:
    """A limit on a while loop is there for the worst case, so it usually ends long before that."""
    if loop.length is not None:
        return loop.length
    known = (max(int(x.const), 1) for _, x in limits(loop) if foldable(x))
    return min((ASSUMED_ITERATIONS, *(2 * math.isqrt(n) for n in known)))


def near_divisor(iterations: int, most: int) -> int:
    """A size of block that leaves no remainder if one is near, since that is compiled apart."""
    return next((n for n in range(most, most // 3, -1) if iterations % n == 0), most)


def is_library_product(op: Op) -> bool:
    """XLA has code of its own for a product with a vector, and for the smallest others."""
    matrices = all(sum(n > 1 for n in x.shape) > 1 for x in op.args)
    return matrices or definition(op).units(op) >= _SMALLEST_LIBRARY_SUM


def is_large_reduction(op: Op) -> bool:
    return (
        bool(definition(op).combines)
        and op.result.type.is_float
        and op.args[0].size >= _SMALLEST_LIBRARY_SUM
    )


def can_decompose(op: Op) -> bool:
    decomposition = definition(op).decomposition
    return decomposition is not None and decomposition(op) is not None


def ends_kernel(op: Op) -> bool:
    """Whether, as it stands, it keeps a loop from being one kernel."""
    cost = definition(op).cost
    if cost is Cost.MULTIPLY_ADD:
        return is_library_product(op)
    is_scatter = bool(definition(op).scatters)
    return is_scatter or is_large_reduction(op) or (cost is Cost.LIBRARY and not op.regions)


def is_library_call(op: Op) -> bool:
    """Whether it still does so once calls are opened, and small algebra is written out."""
    if not ends_kernel(op) or can_decompose(op):
        return False
    if isinstance(op, Opaque):
        return not op.holds_small_code and not is_arithmetic(op)
    return not is_large_reduction(op) or op.args[0].size > LARGEST_ORDER * op.result.size


def arms(op: Op) -> list[Region]:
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
        inside = max(work(arm.ops, on, rows, up_to=up_to) for arm in arms(op))
        if not isinstance(op, Loop):
            return inside
        return trip_count(op) * max(inside, 0 if up_to else latency(op, on))
    entry = definition(op)
    cost, units = entry.cost, rows * entry.units(op)
    if on.is_kernel:
        return _kernel_work(op, on, rows, up_to)
    if rows > 1 and op.kind in ("window", "update"):
        # For many rows at once, it is a gather or a scatter.
        return rows * (_INDEXED * on.latency + entry.units(op) * on.division)
    if rows == 1 and up_to is None and _is_serial(op, on):
        return largest_size(op) * on.latency / 2
    waste = _SHORT_ROWS if _has_short_rows(op, on, rows) else 1
    if cost is Cost.MULTIPLY_ADD:
        return waste * max(units * on.multiply_add, largest_size(op) * on.vector_product)
    rates = {Cost.FREE: 0, Cost.CHEAP: on.flop, Cost.TRANSCENDENTAL: on.transcendental}
    parts = op.inner_work if isinstance(op, Opaque) and op.inner_work else {cost: entry.units(op)}
    waiting = op.steps * on.latency if isinstance(op, Opaque) else 0
    return waiting + sum(
        rates.get(min(own, up_to) if up_to and own <= Cost.TRANSCENDENTAL else own, on.division)
        * (waste * rows * size + on.vector_length - 1)
        for own, size in parts.items()
    )


def _kernel_work(op: Op, on: Target, rows: int, up_to: Cost | None) -> float:
    """A few elements are scalars, and more are whole vectors. Moving them costs a shuffle."""
    entry, width = definition(op), on.vector_length
    parts = op.inner_work if isinstance(op, Opaque) and op.inner_work else {}
    rates = {Cost.FREE: 0, Cost.DIVISION: on.division, Cost.TRANSCENDENTAL: on.transcendental}
    total = 0.0
    for cost, units in (parts or {entry.cost: entry.units(op)}).items():
        rate = rates.get(min(cost, up_to) if up_to else cost, on.flop)
        if units < FEWEST_IN_A_VECTOR and rows == 1:
            total += 0 if entry.moves else rate * width * units
        else:
            is_shuffled = rows * units <= _MOST_UNROLLED and not entry.elementwise
            total += rate * width * math.ceil(rows * units / width) * (1 + 2 * is_shuffled)
    # Across many short rows, each lane of a vector is loaded and stored by itself.
    is_strided = rows > _MOST_UNROLLED and 1 < largest_size(op) < 2 * width
    return total * (width if is_strided else 1)


def _is_serial(op: Op, on: Target) -> bool:
    """Whether it is a sum to one number that a CPU takes term by term, each after the last."""
    is_sum = op.kind in ("sum", "dot") and op.result.size == 1
    return on.platform == "cpu" and is_sum and 16 <= largest_size(op) < _SMALLEST_LIBRARY_SUM


def _has_short_rows(op: Op, on: Target, rows: int) -> bool:
    """Whether a CPU's vector instructions, which work along the last axis, are wasted on it."""
    widest = max((*op.args, *op.results), key=lambda x: x.size, default=None)
    if on.platform != "cpu" or widest is None or rows * widest.size <= _MOST_UNROLLED:
        return False
    return next((n for n in widest.shape[::-1] if n > 1), math.inf) < 2 * on.vector_length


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
            found |= dict.fromkeys(x for arm in arms(op) for x in kernel_results(arm.ops))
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
    return sum(1 + DERIVATIVE * x.active for x in stored) * on.launch + 2 * _stalls(ops, on)


def _stalls(ops: Sequence[Op], on: Target) -> float:
    """Waiting for each branch with a loop. Any other can join a CUDA graph, and nothing waits."""
    branches = (Region([], [op], []).walk() for op in ops if on.stall and isinstance(op, Branch))
    return on.stall * sum(any(isinstance(op, Loop) for op in own) for own in branches)


def check(on: Target) -> float:
    """Waiting for the flag of a run-time check, in the value and in the gradient."""
    return 2 * on.stall


def gradient(ops: Sequence[Op], on: Target, rows: int = 1) -> float:
    """The value and gradient of straight-line code, for `rows` sets of operands at once."""
    return work(ops, on, rows) + DERIVATIVE * linear_work(ops, on, rows) + launches(ops, on)


def across_lanes(ops: Sequence[Op], on: Target, lanes: int) -> float:
    """The arithmetic of a value and gradient for many sets of operands along a last axis."""
    long = replace(on, vector_length=1)
    return work(ops, long, lanes) + DERIVATIVE * linear_work(ops, long, lanes)


class Sweep(NamedTuple):
    """One run through a loop's iterations. The figures are for one iteration."""

    iterations: int
    work: float
    #: The values that its kernels store, with one entry for each kernel.
    kernels: Sequence[Value]
    #: The rows that it reads from, or writes to, arrays that have one for each iteration.
    rows: Sequence[Value]
    body: Sequence[Op]
    #: How long it must wait for the results of the one before.
    latency: float = 0
    #: The share of its rows that is held at once, if a batch runs a chunk at a time.
    share: float = 1
    #: It ends when its data say so.
    is_open: bool = False

    @property
    def streamed(self) -> int:
        return sum(x.type.nbytes for x in self.rows)

    def is_one_kernel(self, on: Target) -> bool:
        """Whether it is a kernel of ours, or XLA makes a single one of it."""
        if on.is_kernel:
            return True
        if any(map(is_library_call, Region([], list(self.body), []).walk())):
            return False
        touched = _VALUES_PER_KERNEL * sum(x.type.nbytes for x in self.kernels)
        touched += 2 * self.streamed + _BYTES_PER_ROW * len(self.rows)
        # A kernel may read every one of the arrays. No known limit is under 16 KiB.
        total = self.iterations * self.streamed
        scans_much = total >= 2**14 and total >= on.facts["stream_bytes"]
        return bool(touched < on.facts["kernel_bytes"] and not scans_much)

    def seconds(self, on: Target) -> float:
        moving = self.streamed * on.taping(self.share * self.iterations * self.streamed) / 2
        if on.is_kernel:
            accesses = len(self.rows) * on.flop * on.vector_length
            return self.iterations * max(self.work + accesses + moving, self.latency)
        if self.is_one_kernel(on):
            launches = sum(x.size > 1 for x in self.kernels) * on.inlined_launch
        else:
            launches = (1 + len(self.kernels) + len(self.rows)) * on.launch
        launches += self.is_open * on.stall + _stalls(self.body, on)
        start = (_LAUNCHES_PER_LOOP + len(self.rows)) * on.launch
        return start + self.iterations * max(self.work + moving + launches, self.latency)


def value_sweep(loop: Loop, on: Target) -> Sweep:
    """The loop as it is, with no derivative."""
    ops, rows = loop.body.ops, [row for _, row in (*loop.reads, *loop.writes)]
    kernels = kernel_results(ops, loop.body.results[: loop.carried])
    seconds = work(ops, on) - (_saved_side_by_side(ops, on) if on.is_kernel else 0)
    is_open = loop.length is None
    return Sweep(trip_count(loop), seconds, kernels, rows, ops, latency(loop, on), is_open=is_open)


def _saved_side_by_side(ops: Sequence[Op], on: Target) -> float:
    """In a kernel, independent scalar calls of one function share a vector."""
    levels, calls = dict[Value, int](), Counter[tuple[str, int]]()
    for op in ops:
        is_call = is_native(op) and definition(op).cost is Cost.TRANSCENDENTAL
        level = is_call + max((levels.get(x, 0) for x in operands(op)), default=0)
        levels |= dict.fromkeys(op.results, level)
        calls[op.kind, level] += is_call and op.result.size == 1
    saved = sum(n - math.ceil(n / on.vector_length) for n in calls.values())
    return saved * on.transcendental * on.vector_length


def latency(
    loop: Loop, on: Target, carries: Sequence[Carry] = (), *, up_to: Cost = Cost.LIBRARY
) -> float:
    """How long an iteration must wait for the last one's `carries`, or for all of them."""
    carries = carries or loop.carries
    ready = {carry.entry: 0.0 for carry in carries}
    for op in loop.body.ops:
        if waits := [ready[x] for x in operands(op) if x in ready]:
            ready |= dict.fromkeys(op.results, max(waits) + _delay(op, on, up_to))
    return max((ready.get(carry.next, 0) for carry in carries), default=0)


def _delay(op: Op, on: Target, up_to: Cost) -> float:
    """The time from an operation's operands to the last element of its result."""
    entry = definition(op)
    steps: float = _STEPS.get(min(entry.cost, up_to), _STEPS[Cost.TRANSCENDENTAL])
    if not on.is_kernel or op.regions or largest_size(op) < FEWEST_IN_A_VECTOR:
        return steps * on.latency
    if entry.combines:
        # Each level of a reduction's tree is a shuffle and an addition.
        steps = 2 * math.log2(max(op.args[0].size / max(op.result.size, 1), 1))
    return steps * on.latency + _kernel_work(op, on, 1, up_to)


def elements(ops: Iterable[Op]) -> int:
    """The numbers that `ops` and their derivative compute, with each loop's body counted once."""
    inside = (op for op in Region([], list(ops), []).walk() if definition(op).cost is not Cost.FREE)
    return (1 + DERIVATIVE) * sum(x.size for op in inside for x in op.results)


def by_operation(region: Region, on: Target, runs: float = 1) -> dict[Op, float]:
    """The share of each operation in a value and gradient, were they run as they stand."""
    found: dict[Op, float] = {}
    for op in region.ops:
        if not op.regions:
            found[op] = runs * (work([op], on) + DERIVATIVE * linear_work([op], on))
        times = trip_count(op) if isinstance(op, Loop) else 1 / max(len(arms(op)), 1)
        for arm in arms(op):
            found |= by_operation(arm, on, runs * times)
    return found
