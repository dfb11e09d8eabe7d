"""What each variable of a loop is, judged by its data flow and not by how it is written."""

from collections.abc import Iterable
from enum import Enum
from functools import reduce
from operator import or_

from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import BOOL, Carry, Loop, Op, Value
from workbench.compiler.ir.ops.kept import row_update


class Role(Enum):
    COUNTER = "a counter"
    DELAY = "a value from the last iteration"
    SUM = "a sum"
    SCATTER = "a sum into indexed rows"
    EXP_PRODUCT = "a product of exponentials"
    EXTREME = "a running extreme or flag"
    SEQUENTIAL = "a recurrence"


REDUCTIONS = (Role.SUM, Role.SCATTER, Role.EXP_PRODUCT, Role.EXTREME)


class State:
    """The carries of a loop, what each depends on, and their roles."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.carries = loop, loop.carries
        self._bits = {param: 1 << k for k, param in enumerate(loop.body.params)}
        for op in loop.body.ops:
            if bits := self._joint(operands(op)):
                self._bits.update(dict.fromkeys(op.results, bits))
        self.roles = {carry: self._role(carry) for carry in self.carries}
        #: The carries whose value in every iteration is known without running the loop, in order.
        self.parallel = [carry for carry in self.carries if self.roles[carry] is Role.COUNTER]
        while delays := [
            carry
            for carry in self.carries
            if carry not in self.parallel
            and carry.init.type.is_plain
            and self.is_parallel(carry.next)
        ]:
            self.parallel += delays
            self.roles |= dict.fromkeys(delays, Role.DELAY)

    def _joint(self, values: Iterable[Value]) -> int:
        return reduce(or_, (self._bits.get(value, 0) for value in values), 0)

    def varies(self, value: Value) -> bool:
        return value in self._bits

    def sources(self, *values: Value) -> list[Carry]:
        """The carries that these values depend on within one iteration."""
        bits = self._joint(values)
        return [carry for k, carry in enumerate(self.carries) if bits >> k & 1]

    def depends(self, value: Value, carry: Carry) -> bool:
        return bool(self._bits.get(value, 0) & self._bits[carry.entry])

    def is_parallel(self, value: Value, but: Carry | None = None) -> bool:
        """Whether `value` can be had for all iterations at once, leaving the carry `but` aside."""
        return all(source == but or source in self.parallel for source in self.sources(value))

    def is_read(self, carry: Carry) -> bool:
        """Whether anything but its own next value depends on it."""
        others = [other.next for other in self.carries if other != carry]
        return any(self.depends(x, carry) for x in (*others, *(row for _, row in self.loop.writes)))

    def step_of(self, carry: Carry) -> Value | None:
        """The step of an integer induction variable, or None if it is not one."""
        op = carry.next.made_by("add", "sub")
        if op is None or not carry.entry.type.is_plain or carry.entry.dtype.kind not in "iu":
            return None
        for own, step in (op.args, op.args[::-1])[: 2 if op.kind == "add" else 1]:
            if own is carry.entry and not self.varies(step):
                return step
        return None

    def chain(self, carry: Carry) -> list[Op]:
        """The operations that depend on a carry."""
        return [
            op for op in self.loop.body.ops if op.results and self.depends(op.results[0], carry)
        ]

    def exponents(self, carry: Carry) -> list[Value] | None:
        """The u of next = entry * exp(u) * exp(u) * ..., if that is its form."""
        found: list[Value] = []
        stack, entries = [carry.next], 0
        while stack and len(found) < 16:
            factor = stack.pop()
            if factor is carry.entry:
                entries += 1
            elif op := factor.made_by("mul", "broadcast"):
                stack += op.args
            elif (op := factor.made_by("exp")) and not self.depends(factor, carry):
                found.append(op.args[0])
            else:
                return None
        return found if entries == 1 and found and not stack else None

    def _role(self, carry: Carry) -> Role:
        if self.step_of(carry) is not None:
            return Role.COUNTER
        if (
            not carry.entry.type.is_plain
            or not self.depends(carry.next, carry)
            or self.is_read(carry)
        ):
            return Role.SEQUENTIAL
        if self._accumulates(carry, "add"):
            return Role.SUM
        if all(row_update(op) == "add" and self._own(op, carry) == [0] for op in self.chain(carry)):
            return Role.SCATTER
        if self.exponents(carry):
            return Role.EXP_PRODUCT
        # JAX shares the derivative of a running maximum unevenly between ties, and `amax` evenly.
        is_extreme = not carry.entry.type.is_float and self.extreme(carry)
        return Role.EXTREME if is_extreme else Role.SEQUENTIAL

    def extreme(self, carry: Carry) -> str | None:
        """Which of max, min, and, or gathers this carry, if one does."""
        kinds = ("and", "or") if carry.entry.dtype == BOOL else ("max", "min")
        return next((kind for kind in kinds if self._accumulates(carry, kind)), None)

    def _own(self, op: Op, carry: Carry) -> list[int]:
        return [k for k, arg in enumerate(operands(op)) if self.depends(arg, carry)]

    def _accumulates(self, carry: Carry, kind: str) -> bool:
        """Whether next = entry (+) something, on every path through the body's phi nodes."""
        allowed = {
            kind: ([0], [1]),
            "select": ([1, 2],),
            "gate": ([1],),
            "sub": ([0],) * (kind == "add"),
        }
        return all(
            self._own(op, carry) in allowed.get(op.kind, ())
            and op.result.shape == carry.entry.shape
            for op in self.chain(carry)
        )
