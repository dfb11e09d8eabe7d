"""A rough model of run time, in nanoseconds. It only has to rank two ways to do one thing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from workbench import compat
from workbench.ir.nodes import Branch, Loop, Op, Region, Spliced
from workbench.ir.ops import SPECS, is_elementwise

#: The trips assumed of a loop that ends when its data say so.
ASSUMED_TRIPS = 2000
#: The cost of a value and its gradient, in units of the value alone.
GRADIENT = 3

#: On a CPU, an executable runs in the calling thread if it has fewer operations than this, with
#: each loop's body counted once.
_INLINE = 1000

_SLOW = dict.fromkeys(("div", "quotient", "rem", "sqrt", "rsqrt"), 4)
_SLOW |= dict.fromkeys(
    """pow exp expm1 log log1p cbrt sin cos tan sinh cosh tanh atan logistic erf erfc lgamma digamma
    softplus sigmoid sigmoid_slope times_exp exp_minus_one""".split(),
    16,
)
_FREE = ("reshape", "broadcast", "slice", "stop_gradient", "gate", "convert")


@dataclass(frozen=True)
class Machine:
    #: One cheap operation on one element of a long array.
    element: float
    #: One multiply-add in a matrix product.
    multiply_add: float
    #: Starting a kernel.
    launch: float
    #: Whether a loop with no library call in it is compiled into one kernel.
    fuses_loops: bool
    #: What a call costs on top if XLA hands it to another thread.
    hand_over: float


def machine(backend: str) -> Machine:
    if backend == "cpu":
        return Machine(0.25, 0.06, 60, fuses_loops=compat.FUSES_LARGE_LOOPS, hand_over=25_000)
    # Orders of magnitude for an accelerator, where every trip of a loop is a launch.
    return Machine(0.002, 0.0002, 5000, fuses_loops=False, hand_over=0)


def is_slow(op: Op) -> bool:
    return op.kind in _SLOW or op.kind in ("dot", "opaque")


def is_transcendental(op: Op) -> bool:
    return _SLOW.get(op.kind, 0) > 4


def is_scalar_code(ops: Iterable[Op]) -> bool:
    """Whether `ops` only compute with single numbers, which they may take from or put in rows."""

    def is_scalar(op: Op) -> bool:
        if isinstance(op, Spliced):
            return op.kind == "segment" and is_scalar_code(op.regions[0].ops)
        moves = op.kind in ("slice", "reshape", "concat") and op.result.size <= 64
        return moves or (is_elementwise(op) and op.result.size == 1)

    return all(map(is_scalar, ops))


def multiply_adds(dot: Op) -> int:
    (summed, _), _ = dot.params["dims"]
    return dot.result.size * math.prod(dot.args[0].shape[axis] for axis in summed)


def is_library_call(dot: Op) -> bool:
    """Whether it is a product of two matrices that is too large for XLA to write out on a CPU."""
    return all(len(x.shape) > 1 for x in dot.args) and multiply_adds(dot) >= 64


def work(ops: Iterable[Op], on: Machine) -> float:
    """The arithmetic in `ops`, launches aside."""
    return sum(_work(op, on) for op in ops)


def _work(op: Op, on: Machine) -> float:
    if isinstance(op, Loop):
        return trips(op) * work(op.body.ops, on)
    if isinstance(op, Branch):
        return (
            min(work(arm.ops, on) for arm in op.regions)
            if op.is_guard
            else max(work(arm.ops, on) for arm in op.regions)
        )
    if isinstance(op, Spliced):
        return work(op.regions[0].ops, on)
    if op.kind in _FREE:
        return 0
    elements = max((value.size for value in (*op.args, *op.results)), default=1)
    if op.kind == "dot":
        return max(multiply_adds(op) * on.multiply_add, elements * on.element)
    if op.kind in ("window", "take"):
        elements = op.result.size
    return max(elements, 2) * on.element * _SLOW.get(op.kind, 1 if op.kind in SPECS else 4)


def trips(loop: Loop) -> int:
    return ASSUMED_TRIPS if loop.length is None else loop.length


def loop_gradient(ops: list[Op], count: int, on: Machine) -> float:
    """The value and gradient of a loop with this body, as JAX would run it."""
    kernels = 2 + len(ops) / 4
    fused = on.fuses_loops and not any(op.kind == "dot" and multiply_adds(op) > 64 for op in ops)
    return count * GRADIENT * (work(ops, on) + (1 if fused else kernels * on.launch))


def is_brief(program: Region, on: Machine) -> bool:
    """Whether its gradient runs in the calling thread, is quick, and would not if vectorised."""

    def operations(ops: Iterable[Op]) -> int:
        return GRADIENT * sum(x.size for op in ops if op.kind not in _FREE for x in op.results)

    loops = [op for op in program.ops if isinstance(op, Loop) and trips(op) >= 64]
    vectorised = sum(trips(loop) * operations(loop.body.walk()) for loop in loops)
    is_quick = work(program.ops, on) < on.hand_over
    return on.fuses_loops and is_quick and operations(program.walk()) < _INLINE <= vectorised
