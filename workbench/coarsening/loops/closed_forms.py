"""Building the closed form of a recurrence (rules C6 to C9), and what it costs."""

import math
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Expr, Mul, Pow

from workbench.calculus.forms import Below, Element, ProductOver, SumOver
from workbench.calculus.render import Spelled, symbol
from workbench.calculus.rules import C6, C7, C8, C9, Rule
from workbench.coarsening import cost
from workbench.coarsening.loops.classify import State
from workbench.coarsening.loops.differences import Differences
from workbench.coarsening.loops.linear import linear_part
from workbench.coarsening.loops.matrices import matrices, packed, unpacked
from workbench.coarsening.loops.notation import INDEX, together
from workbench.coarsening.loops.recurrences import Kind, Recurrence, power_of
from workbench.coarsening.loops.spread import Spread
from workbench.coarsening.loops.vectorise import spread_over_trips
from workbench.coarsening.sums import weighted_sum
from workbench.ir.builder import Builder
from workbench.ir.constants import constant
from workbench.ir.nodes import BOOL, Op, Type, Value
from workbench.runtime.checkpoints import MOST_TRIPS
from workbench.runtime.powers import LARGEST_SCALAR_MAP, squarings


class Closed(NamedTuple):
    """The carries at the exit, whether they can be trusted, and how to say so in the trace."""

    exits: list[Value]
    trusted: Value
    rule: Rule
    formula: Expr


def closed_form(b: Builder, state: State, found: Recurrence, trips: Value, n: Expr) -> Closed:
    build = {
        Kind.CONSTANT: _constant,
        Kind.FORCED: _forced,
        Kind.VARYING: _varying,
        Kind.POWER: _power,
    }
    return build[found.kind](b, state, found, trips, n)


def closed_cost(found: Recurrence, length: int | None, on: cost.Machine) -> float:
    """The time for the closed form and its gradient."""
    width, lanes, step = found.width, math.prod(found.lanes.shape), cost.work(found.ops, on)
    distinct = math.prod(found.lanes.matrices) if found.lanes.axes else lanes
    most = MOST_TRIPS if length is None else length
    squaring = distinct * width**2 * (width * on.multiply_add + 16 * on.element)
    applying = lanes * width * (width + 16) * on.element
    fused = on.fuses_loops and width <= LARGEST_SCALAR_MAP
    launches = 0 if fused else 12 * on.launch
    if found.kind is Kind.VARYING:
        work = most * (2 * step + 40 * lanes * on.element) + 2 * math.sqrt(most) * launches
    elif found.kind is Kind.FORCED:
        rows = (
            step / width
            + 8 * distinct * on.element
            + lanes * width * (width * on.multiply_add + 4 * on.element)
        )
        work = most * rows / 2 + 2 * math.sqrt(most) * (squaring + launches)
    else:
        rounds = squarings(width, most)
        work = rounds * (squaring + applying + launches) + (most >> rounds) * (
            applying + launches / 2
        )
    return cost.GRADIENT * (width * step / 2 + work + 20 * on.launch)


def _call(b: Builder, kind: str, args: list[Value], like: Value, **params: Any) -> list[Value]:
    results = [Value(like.type), Value(Type((), BOOL), name="trusted")]
    return b.append(Op(kind=kind, args=args, results=results, params=params))


def _ratio(b: Builder, moved: Value, scaled: Value) -> Expr:
    return Spelled.out(b.emit("add", moved, scaled)) if moved.shape[-1] == 1 else sympy.Symbol("A")


def _start(found: Recurrence) -> Expr:
    return together([symbol(carry.init) for carry in found.carries])


def _sum_of(*terms: tuple[Expr, ...]) -> Expr:
    factors = (
        [sympy.Symbol("p") if isinstance(x, sympy.Tuple) else x for x in term] for term in terms
    )
    return sympy.Add(*(Mul(*term, evaluate=False) for term in factors), evaluate=False)


def _raised(base: Expr, exponent: Expr) -> Expr:
    return Pow(base, exponent, evaluate=False)


def _offsets(b: Builder, found: Recurrence, spread: Spread) -> Spread:
    """The step from zero."""
    spread.plain |= {entry: b.full(entry.type, 0) for entry in found.entries}
    with b.folding_zeros():
        spread.evaluate(found.nexts)
    return spread


def _matrices(b: Builder, found: Recurrence) -> tuple[Value, Value]:
    part = linear_part(found.ops, found.entries, found.nexts)
    return matrices(b, Differences.among(found.carries).of_linear_part(part), found.lanes)


def _vector(b: Builder, found: Recurrence, values: list[Value], leading: int = 0) -> Value:
    return packed(b, Differences.among(found.carries).swapped(b, values), found.lanes, leading)


def _exits(b: Builder, found: Recurrence, vector: Value) -> list[Value]:
    values = unpacked(b, vector, found.entries, found.lanes)
    return Differences.among(found.carries).swapped(b, values)


def _constant(b: Builder, state: State, found: Recurrence, trips: Value, n: Expr) -> Closed:
    lanes, most = found.lanes, state.loop.length or MOST_TRIPS
    moved, scaled = _matrices(b, found)
    spread = _offsets(b, found, Spread(b, found.ops, 1, {}))
    offset = _vector(b, found, [spread.plain.get(value, value) for value in found.nexts])
    start = _vector(b, found, [carry.init for carry in found.carries])
    if found.width == 1:
        args = [b.reshape(x, x.shape[: len(lanes.axes)]) for x in (moved, scaled, offset, start)]
        final, trusted = _call(b, "scalar_power", [*args, trips], args[-1], most=most)
    else:
        final, trusted = _call(
            b, "affine_power", [moved, scaled, offset, start, trips], start, most=most
        )
    a, forcing = (
        _ratio(b, moved, scaled),
        Spelled.out(offset) if found.width == 1 else sympy.Symbol("b"),
    )
    formula = _sum_of(
        (_raised(a, n), _start(found)), (SumOver(Below(INDEX, n), _raised(a, INDEX)), forcing)
    )
    return Closed(_exits(b, found, b.reshape(final, start.shape)), trusted, C6, formula)


def _in_time_order(b: Builder, state: State, rows: Value) -> Value:
    return b.emit("reverse", rows, axes=(0,)) if state.loop.reverse else rows


def _forcing(b: Builder, state: State, found: Recurrence) -> Value:
    spread = _offsets(b, found, spread_over_trips(b, state))
    return _in_time_order(
        b, state, _vector(b, found, list(map(spread.rows, found.nexts)), leading=1)
    )


def _weighted(
    b: Builder, state: State, found: Recurrence, moved: Value, scaled: Value
) -> list[Value]:
    """For a ratio that is a number in each lane, the sum is one pass over the data."""
    (carry,), trips = found.carries, state.loop.length or 0
    sizes = dict(zip(found.lanes.axes, found.lanes.matrices, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(len(carry.init.shape))]
    table = Value(moved.type.with_shape((trips + 1, *shape)))
    ratio = [b.reshape(part, shape) for part in (moved, scaled)]
    powers, in_range = _call(b, "falling_powers", ratio, table, count=trips + 1)
    growth, weights = b.row(powers, 0), _in_time_order(b, state, b.rows(powers, 1, trips + 1))
    rows = _offsets(b, found, spread_over_trips(b, state)).rows(carry.next)
    final = b.emit("add", b.emit("mul", growth, carry.init), weighted_sum(b, weights, rows))
    first = b.row(rows, trips - 1 if state.loop.reverse else 0)
    sound = b.emit(
        "is_sound", *(b.emit("stop_gradient", x) for x in (growth, carry.init, first, final))
    )
    return [final, b.emit("and", in_range, b.emit("everywhere", sound))]


def _forced(b: Builder, state: State, found: Recurrence, trips: Value, n: Expr) -> Closed:
    moved, scaled = _matrices(b, found)
    if found.width == 1:
        *exits, trusted = _weighted(b, state, found, moved, scaled)
    else:
        start = _vector(b, found, [carry.init for carry in found.carries])
        args = [moved, scaled, _forcing(b, state, found), start]
        final, trusted = _call(b, "forced_power", args, start)
        exits = _exits(b, found, final)
    a, row = (
        _ratio(b, moved, scaled),
        Element(sympy.Symbol("b"), sympy.Add(n - 1, -INDEX, evaluate=False)),
    )
    fed = SumOver(Below(INDEX, n), Mul(_raised(a, INDEX), row, evaluate=False))
    formula = _sum_of((_raised(a, n), _start(found)), (fed,))
    return Closed(exits, trusted, C7, formula)


def _varying(b: Builder, state: State, found: Recurrence, trips: Value, n: Expr) -> Closed:
    (carry,) = found.carries
    part, over_trips = (
        linear_part(found.ops, found.entries, found.nexts),
        spread_over_trips(b, state),
    )
    ones = {part.params[0]: b.full(carry.entry.type, 1)}
    spread = Spread(b, part.ops, over_trips.count, over_trips.stacked, ones)
    ratios = _in_time_order(
        b, state, b.emit("add", spread.rows(*part.moved), spread.rows(*part.scaled))
    )
    forcing = b.reshape(_forcing(b, state, found), ratios.shape)
    final, trusted = _call(b, "varying_power", [ratios, forcing, carry.init], carry.init)
    j, (a, fed) = sympy.Symbol("j"), sympy.symbols("a b")
    later = Mul(Element(fed, INDEX), ProductOver(Below(INDEX, j), Element(a, j)), evaluate=False)
    over = Below(INDEX, n)
    formula = _sum_of(
        (_start(found), ProductOver(over, Element(a, INDEX))), (SumOver(over, later),)
    )
    return Closed([final], trusted, C8, formula)


def _power(b: Builder, state: State, found: Recurrence, trips: Value, n: Expr) -> Closed:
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
    args = [b.full(type, 0), exponent, *logs, trips]
    final, trusted = _call(
        b, "scalar_power", args, carry.init, most=state.loop.length or MOST_TRIPS
    )
    in_range = b.emit("lt", b.emit("abs", final), math.log(np.finfo(type.dtype).max) - 1)
    trusted = b.emit("and", trusted, b.emit("everywhere", b.emit("and", positive, in_range)))
    power = Spelled.out(exponent)
    gathered = _raised(Spelled.out(factor), SumOver(Below(INDEX, n), _raised(power, INDEX)))
    formula = Mul(gathered, _raised(_start(found), _raised(power, n)), evaluate=False)
    return Closed([b.emit("exp", b.emit("select", in_range, final, 0))], trusted, C9, formula)
