"""Recognising the parts of a loop's state that have a closed form, and saying why others do not."""

import linecache
from dataclasses import dataclass
from enum import Enum

from workbench.compiler.analysis.linear_axes import BatchAxes, find_batch_axes
from workbench.compiler.analysis.linearity import Linearity
from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.ir.dataflow import cone, may_fail, operands
from workbench.compiler.ir.names import is_users, place_of, spoken
from workbench.compiler.ir.nodes import Carry, Op, Value
from workbench.compiler.rewrite.records import Reason

_DOINGS = {
    **dict.fromkeys(("mul", "dot"), "multiplies two parts of"),
    **dict.fromkeys(("pow", "integer_pow"), "takes a power of"),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), "tests"),
    "div": "divides by",
}


class Kind(Enum):
    """The next value of a state s."""

    CONSTANT = "A·s + b"
    FORCED = "A·s + b[i]"
    VARYING = "a[i]·s + b[i]"
    POWER = "a·s^b"


@dataclass
class Recurrence:
    """Carries that depend on one another and on no other recurrence."""

    carries: list[Carry]
    kind: Kind
    ops: list[Op]
    batch: BatchAxes

    @property
    def entries(self) -> list[Value]:
        return [carry.entry for carry in self.carries]

    @property
    def nexts(self) -> list[Value]:
        return [carry.next for carry in self.carries]

    @property
    def width(self) -> int:
        return self.batch.width(self.entries)


def recurrences(state: State, counted: bool) -> tuple[list[Recurrence], list[str]]:
    """The closable recurrences, and the reasons why the rest of the active state is not closable.

    If the iterations are `counted` at run time, inactive carries may depend on a recurrence, as
    they do on the count, but nothing that varies by itself may feed one.
    """
    candidates = [c for c in state.carries if c.entry.type.is_float and c not in state.parallel]
    body = state.loop.body.ops
    linearity = Linearity.of(body, [carry.entry for carry in candidates])
    found, reasons = [], []
    for group in _groups(state, candidates, counted):
        if any(carry.entry.active for carry in group):
            outcome = _recognised(state, group, linearity, counted)
            if isinstance(outcome, str):
                reasons.append(outcome)
            else:
                found.append(outcome)
    return found, reasons


def _groups(state: State, candidates: list[Carry], counted: bool) -> list[list[Carry]]:
    """The candidates, joined wherever one depends on another."""
    group_of = {carry: [carry] for carry in candidates}
    pending = [carry for carry in candidates if carry.entry.active or not counted]
    for carry in pending:
        for source in state.sources(carry.next):
            if source in group_of and group_of[source] is not group_of[carry]:
                joined = group_of[carry] + group_of[source]
                group_of |= dict.fromkeys(joined, joined)
                pending += [] if source in pending else [source]
    distinct = {id(group): group for group in group_of.values()}
    return [sorted(group, key=candidates.index) for group in distinct.values()]


def _named(carry: Carry) -> str:
    return str(carry.entry.name) if is_users(carry.entry.name) else "a variable"


def _curved(state: State, op: Op) -> Reason:
    """Why a step that goes through `op` is not affine."""
    sources = [c for c in state.sources(*operands(op)) if c.entry.type.is_float]
    names = " and ".join(dict.fromkeys(map(_named, sources[:3])))
    line, name = place_of(op.source) if op.source else "an iteration", spoken(op)
    is_written = op.source and name.isalnum() and f"{name}(" in linecache.getline(*op.source)
    doing = f"{line} {_DOINGS.get(op.kind, 'takes a nonlinear function of')}"
    doing = f"{line} takes the {name} of" if is_written else doing
    return Reason(f"its step is not affine: {doing} what depends on {names}").advising(
        "Only a step of the form a·x + b, with a and b free of the loop's variables, has a closed "
        "form. Short of that, try fewer iterations, or batch several runs with vmap."
    )


def _recognised(
    state: State, group: list[Carry], linearity: Linearity, counted: bool
) -> Recurrence | str:
    loop, names = state.loop, ", ".join(dict.fromkeys(map(_named, group)))
    entries, nexts = [c.entry for c in group], [c.next for c in group]
    ops = cone(loop.body.ops, nexts)
    is_power = len(group) == 1 and power_of(state, group[0]) is not None
    for carry in group:
        if carry.next in linearity.blame and not is_power:
            return _curved(state, linearity.blame[carry.next])
    for source in state.sources(*nexts):
        if source not in group and (counted or source not in state.parallel):
            other = "another" if _named(source) == names else _named(source)
            return f"{names} depends on {other}, which has no closed form here"
    readers = [c for c in state.carries if c not in group and (c.entry.active or not counted)]
    for value in (*(c.next for c in readers), *(row for _, row in loop.writes)):
        if any(state.depends(value, carry) for carry in group):
            reader = (
                value.name if is_users(value.name) and value not in nexts else "what it returns"
            )
            return Reason(f"{reader} needs the value of {names} in every iteration").advising(
                f"If only the last value of {names} matters, do not return or use the others."
            )
    if len({entry.dtype for entry in entries}) > 1 or not all(entry.size for entry in entries):
        return f"{names} is empty, or of several dtypes"
    if may_fail(ops):
        return f"the step of {names} holds a while loop"
    if is_power:
        return Recurrence(group, Kind.POWER, ops, BatchAxes((), entries[0].shape, ()))

    kind = Kind.CONSTANT
    read = {x for op in ops for x in operands(op)} | set(nexts)
    if any(state.varies(x) and x not in linearity.dependent for x in read):
        kind = Kind.FORCED
    if any(state.varies(x) for op in ops for x in linearity.coefficients.get(op, ())):
        kind = Kind.VARYING
    if counted and kind is not Kind.CONSTANT:
        return f"the step of {names} varies, and the iterations taken are not known in advance"
    recurrence = Recurrence(group, kind, ops, find_batch_axes(ops, entries, nexts))
    if kind is Kind.VARYING and recurrence.width > 1:
        return f"the matrix of {names} varies, and multiplying matrices costs more than the loop"
    return recurrence


def power_of(state: State, carry: Carry) -> tuple[Value | None, Op] | None:
    """The factor a and the power in next = a * entry ** b, if that is the step."""
    factor, power = None, carry.next
    if op := power.made_by("mul"):
        factor, power = sorted(op.args, key=state.varies)
    op = power.made_by("pow", "integer_pow", "sqrt", "rsqrt")
    if op is None or op.args[0] is not carry.entry or any(map(state.varies, op.args[1:])):
        return None
    return None if factor is not None and state.varies(factor) else (factor, op)
