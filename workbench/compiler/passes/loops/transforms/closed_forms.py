"""Building the closed form of a recurrence (rules C6 to C9), and what it costs."""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.compiler.analysis.linearity import linear_part
from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import C6, C7, C8, C9, Rule
from workbench.compiler.calculus.sums import weighted_sum
from workbench.compiler.cost import estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.nodes import BOOL, Op, Type, Value
from workbench.compiler.passes.loops.transforms.batching import Batcher
from workbench.compiler.passes.loops.transforms.differences import Differences
from workbench.compiler.passes.loops.transforms.fission import batched_over_iterations
from workbench.compiler.passes.loops.transforms.matrices import matrices, packed, unpacked
from workbench.compiler.passes.loops.transforms.recurrences import Kind, Recurrence, power_of
from workbench.runtime.checkpoints import MOST_ITERATIONS
from workbench.runtime.powers import LARGEST_SCALAR_MAP, squarings

_CHECKS = 56
_KERNELS_PER_ROUND = 7
#: What a round reads and writes, for each entry of the map.
_BYTES_PER_ENTRY = 512


class ClosedForm(NamedTuple):
    """The carries at the exit, whether they can be trusted, and the rule that gave them."""

    exits: list[Value]
    trusted: Value
    rule: Rule


def closed_form(b: Builder, state: State, found: Recurrence, iterations: Value) -> ClosedForm:
    if found.kind is Kind.CONSTANT:
        return _constant(b, state, found, iterations)
    if found.kind is Kind.POWER:
        return _power(b, state, found, iterations)
    return _forced(b, state, found) if found.kind is Kind.FORCED else _varying(b, state, found)


def closed_seconds(found: Recurrence, length: int | None, on: Target) -> float:
    """The time for the closed form and its gradient, by the steps that `runtime.powers` takes."""
    width, batch, step = found.width, math.prod(found.batch.shape), estimate.work(found.ops, on)
    distinct = math.prod(found.batch.matrices) if found.batch.axes else batch
    most = MOST_ITERATIONS if length is None else length
    # Each number is also clamped and checked.
    checking = _CHECKS * on.flop
    squaring = distinct * width**2 * (width * on.multiply_add + checking)
    applying = batch * width * (width * on.vector_product + checking)
    touched = _BYTES_PER_ENTRY * batch * width**2
    is_one_kernel = width <= LARGEST_SCALAR_MAP and touched < on.facts["kernel_bytes"]
    launches = 0 if is_one_kernel else _KERNELS_PER_ROUND * on.launch
    if found.kind is Kind.VARYING:
        work = 2 * estimate.work(found.ops, on, most) + 2 * most * batch * checking
        work += 2 * math.sqrt(most) * launches
    elif found.kind is Kind.FORCED:
        row = distinct * checking / 2 + batch * width * (width * on.multiply_add + on.byte * 8)
        work = (estimate.work(found.ops, on, most) / width + most * row) / 2
        work += 2 * math.sqrt(most) * (squaring + launches)
    else:
        rounds = squarings(width, most)
        work = rounds * (squaring + applying + launches)
        work += (most >> rounds) * (applying + launches / 2)
    # A kernel of ours launches nothing, but a closed form still takes longer to compile.
    around = width * step / 2 + 2 * _KERNELS_PER_ROUND * (on.launch or 2 * on.compiling)
    return (1 + estimate.DERIVATIVE) * (work + around)


def _call(b: Builder, kind: str, args: list[Value], like: Value, **params: Any) -> list[Value]:
    results = [Value(like.type), Value(Type((), BOOL), name="trusted")]
    return b.append(Op(kind=kind, args=args, results=results, params=params))


def _offsets(b: Builder, found: Recurrence, batcher: Batcher) -> Batcher:
    """The step from zero."""
    batcher.plain |= {entry: b.full(entry.type, 0) for entry in found.entries}
    with b.folding_zeros():
        batcher.evaluate(found.nexts)
    return batcher


def _matrices(b: Builder, found: Recurrence) -> tuple[Value, Value]:
    part = linear_part(found.ops, found.entries, found.nexts)
    return matrices(b, Differences.among(found.carries).of_linear_part(part), found.batch)


def _vector(b: Builder, found: Recurrence, values: list[Value], leading: int = 0) -> Value:
    return packed(b, Differences.among(found.carries).swapped(b, values), found.batch, leading)


def _exits(b: Builder, found: Recurrence, vector: Value) -> list[Value]:
    values = unpacked(b, vector, found.entries, found.batch)
    return Differences.among(found.carries).swapped(b, values)


def _constant(b: Builder, state: State, found: Recurrence, iterations: Value) -> ClosedForm:
    batch, most = found.batch, state.loop.length or MOST_ITERATIONS
    moved, scaled = _matrices(b, found)
    batcher = _offsets(b, found, Batcher(b, found.ops, 1, {}))
    offset = _vector(b, found, [batcher.plain.get(value, value) for value in found.nexts])
    start = _vector(b, found, [carry.init for carry in found.carries])
    if found.width == 1:
        args = [b.reshape(x, x.shape[: len(batch.axes)]) for x in (moved, scaled, offset, start)]
        final, trusted = _call(b, "scalar_power", [*args, iterations], args[-1], most=most)
    else:
        final, trusted = _call(
            b, "affine_power", [moved, scaled, offset, start, iterations], start, most=most
        )
    return ClosedForm(_exits(b, found, b.reshape(final, start.shape)), trusted, C6)


def _in_time_order(b: Builder, state: State, rows: Value) -> Value:
    return b.emit("reverse", rows, axes=(0,)) if state.loop.reverse else rows


def _forcing(b: Builder, state: State, found: Recurrence) -> Value:
    batcher = _offsets(b, found, batched_over_iterations(b, state))
    return _in_time_order(
        b, state, _vector(b, found, list(map(batcher.rows, found.nexts)), leading=1)
    )


def _weighted(
    b: Builder, state: State, found: Recurrence, moved: Value, scaled: Value
) -> list[Value]:
    """For a ratio that is a number in each member, the sum is one pass over the data."""
    (carry,), iterations = found.carries, state.loop.length or 0
    sizes = dict(zip(found.batch.axes, found.batch.matrices, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(len(carry.init.shape))]
    table = Value(moved.type.with_shape((iterations + 1, *shape)))
    ratio = [b.reshape(part, shape) for part in (moved, scaled)]
    powers, in_range = _call(b, "falling_powers", ratio, table, count=iterations + 1)
    growth, weights = b.row(powers, 0), _in_time_order(b, state, b.rows(powers, 1, iterations + 1))
    rows = _offsets(b, found, batched_over_iterations(b, state)).rows(carry.next)
    final = b.emit("add", b.emit("mul", growth, carry.init), weighted_sum(b, weights, rows))
    first = b.row(rows, iterations - 1 if state.loop.reverse else 0)
    sound = b.emit(
        "is_sound", *(b.emit("stop_gradient", x) for x in (growth, carry.init, first, final))
    )
    return [final, b.emit("and", in_range, b.emit("everywhere", sound))]


def _forced(b: Builder, state: State, found: Recurrence) -> ClosedForm:
    moved, scaled = _matrices(b, found)
    if found.width == 1:
        *exits, trusted = _weighted(b, state, found, moved, scaled)
    else:
        start = _vector(b, found, [carry.init for carry in found.carries])
        args = [moved, scaled, _forcing(b, state, found), start]
        final, trusted = _call(b, "forced_power", args, start)
        exits = _exits(b, found, final)
    return ClosedForm(exits, trusted, C7)


def _varying(b: Builder, state: State, found: Recurrence) -> ClosedForm:
    (carry,) = found.carries
    part, over_iterations = (
        linear_part(found.ops, found.entries, found.nexts),
        batched_over_iterations(b, state),
    )
    ones = {part.params[0]: b.full(carry.entry.type, 1)}
    batcher = Batcher(b, part.ops, over_iterations.count, over_iterations.stacked, ones)
    ratios = _in_time_order(
        b, state, b.emit("add", batcher.rows(*part.moved), batcher.rows(*part.scaled))
    )
    forcing = b.reshape(_forcing(b, state, found), ratios.shape)
    final, trusted = _call(b, "varying_power", [ratios, forcing, carry.init], carry.init)
    return ClosedForm([final], trusted, C8)


def _power(b: Builder, state: State, found: Recurrence, iterations: Value) -> ClosedForm:
    """The logarithm of a positive state follows an affine recurrence."""
    (carry,) = found.carries
    match = power_of(state, carry)
    assert match is not None
    type, op = carry.entry.type, match[1]
    factor = b.broadcast(match[0] or constant(1, type.dtype), type.shape)
    fixed = {"sqrt": 0.5, "rsqrt": -0.5}.get(op.kind, op.params.get("y"))
    exponent = b.broadcast(op.args[1] if fixed is None else constant(fixed, type.dtype), type.shape)
    positive = b.emit("and", b.emit("gt", factor, 0), b.emit("gt", carry.init, 0))
    logs = [b.emit("log", b.emit("select", positive, x, 1)) for x in (factor, carry.init)]
    args = [b.full(type, 0), exponent, *logs, iterations]
    final, trusted = _call(
        b, "scalar_power", args, carry.init, most=state.loop.length or MOST_ITERATIONS
    )
    in_range = b.emit("lt", b.emit("abs", final), math.log(np.finfo(type.dtype).max) - 1)
    trusted = b.emit("and", trusted, b.emit("everywhere", b.emit("and", positive, in_range)))
    return ClosedForm([b.emit("exp", b.emit("select", in_range, final, 0))], trusted, C9)
