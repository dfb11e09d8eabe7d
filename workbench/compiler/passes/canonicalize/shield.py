"""Keeping the NaN of what is not taken out of the gradient (rule C2).

Reverse mode sends a zero into an arm that was not taken, and 0 * inf is NaN. This finds the
operations that matter only under some condition, and gates their inputs on it. A product mixes
what is taken with what is not, so there the rest of each factor is replaced.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from workbench.compiler.ir.builder import Builder, Env, each_region, if_rewritten
from workbench.compiler.ir.constants import foldable, is_finite
from workbench.compiler.ir.dataflow import free_values, needs, operands, plain_flag
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Op, Opaque, Region, Value
from workbench.compiler.ir.table import (
    Cost,
    definition,
    is_elementwise,
    is_native,
    is_singular,
    positions,
)
from workbench.compiler.passes.canonicalize.conditions import Condition
from workbench.compiler.passes.canonicalize.limits import gated_at_limits
from workbench.compiler.rewrite import Context, Pass

Conditions = dict[Condition, bool]
"""The conditions under which a value matters, and whether a risky operation lies on the way."""

#: A gate on a larger array from outside a loop would put a copy of it on the tape in each
#: iteration.
_LARGEST_GATED_INVARIANT = 64
#: A copy of a larger matrix of data takes as long as its product with a vector.
_LARGEST_COPY = 2**16
#: What stands for an element that is not taken. Few functions have a pole there.
_HARMLESS = 0.5


def _is_nonlinear(op: Op) -> bool:
    """Whether its derivative is NaN when an operand is."""
    if op.regions:
        return any(_is_nonlinear(inner) for region in op.regions for inner in region.ops)
    entry = definition(op)
    scales = bool(entry.scales) and any(map(is_finite, op.args)) and not is_singular(op)
    is_linear = scales or entry.linear or entry.is_piecewise_linear
    return not is_linear and any(x.active for x in op.results)


def _is_singular(op: Op) -> bool:
    return not op.regions and is_singular(op)


def has_pole(op: Op, varying: Container[Value] | None = None) -> bool:
    """Whether a derivative is infinite at some small number, and not only where it overflows.

    With `varying`, any other operand is taken to be ordinary.
    """

    def tried(x: Value) -> Any:
        if foldable(x):
            return x.const[..., None]
        return np.array([-1.0, 0.0, 1.0] if varying is None or x in varying else [_HARMLESS])

    with np.errstate(all="ignore"):
        domain = definition(op).domain
        return is_elementwise(op) and not np.all(domain(*map(tried, op.args), **op.params))


def _is_pointwise(op: Op) -> bool:
    is_opaque = isinstance(op, Opaque) and op.is_pointwise
    return is_opaque or is_elementwise(op) or op.kind == "broadcast"


def _tests_for_nan(test: Value) -> bool:
    op = plain_flag(test, True)[0].op
    if op is not None and (definition(op).combines or op.kind) in ("and", "or"):
        return any(map(_tests_for_nan, op.args))
    is_own_test = op is not None and op.kind in ("eq", "ne") and op.args[0] is op.args[1]
    return is_own_test or (op is not None and op.kind == "is_finite")


def _on_operands(op: Op) -> dict[Value, Conditions]:
    """A value that only one arm of a branch reads, or only a while loop, matters if that runs."""
    found: dict[Value, Conditions] = {}
    is_two_way = isinstance(op, Branch) and op.args[0].dtype == BOOL and not op.is_guard
    is_while = isinstance(op, Loop) and op.length is None
    for k, region in enumerate(op.regions):
        for value in free_values(region):
            is_private = (is_two_way or is_while) and value not in found
            found[value] = (
                {Condition.on(op.args[0], is_while or k == 1): False} if is_private else {}
            )
    return found | {arg: {} for arg in op.args}


class _Shield:
    """The conditions on each use of each value of a region."""

    def __init__(self, region: Region, is_risky: Callable[[Op], bool]) -> None:
        self.region, self.is_risky = region, is_risky
        self.inputs = {op: operands(op) for op in region.ops}
        self.outside = set(free_values(region))
        self.needs = cache(lambda test: needs(region.ops, [test]))
        self.known: dict[Value, Conditions] = {result: {} for result in region.results}
        #: For each operation that conditions are followed through, those on each of its inputs.
        self.edges: dict[Op, dict[int, Conditions]] = {}
        #: For each product, the conditions outside which a factor is replaced.
        self.blanks: dict[Op, dict[int, list[Condition]]] = {}
        #: The conditions on a result that its operation passes on with their risk, ungated.
        self.passed: dict[Value, Conditions] = {}
        followed, self.poles = self._followed()
        for op in reversed(region.ops):
            if op in followed:
                self._follow(op)
            elif op.has_effects or any(result.active for result in op.results):
                for value, own in _on_operands(op).items():
                    self._meet(value, own)

    def _followed(self) -> tuple[set[Op], set[Value]]:
        """Where a gate is cheap or a risk lies behind; and the values just after a pole."""
        followed, exposed, poles = set[Op](), set[Value](), set[Value]()
        for op, inputs in self.inputs.items():
            if op.is_pinned or not any(x.active for x in op.results):
                continue
            if not all(x.type.is_plain for x in inputs if x.active):
                continue
            if is_exposed := self.is_risky(op) or not exposed.isdisjoint(inputs):
                exposed.update(op.results)
            if is_elementwise(op) and self.is_risky is _is_singular:
                is_after = any(x in poles and x.shape == op.result.shape for x in inputs)
                varies = not self.outside.issuperset(x for x in inputs if not x.is_const)
                poles.update(op.results if is_after or (varies and has_pole(op)) else ())
            widens = is_native(op) and definition(op).moves
            widens = widens and all(arg.size <= op.result.size for arg in op.args)
            # A loop is followed only when no more rules will look at its operands.
            is_early = bool(op.regions) and self.is_risky is _is_singular
            if is_elementwise(op) or widens or (is_exposed and not is_early):
                followed.add(op)
        return followed, poles

    def _meet(self, value: Value, own: Conditions) -> None:
        """A value matters only under the conditions that all its uses share."""
        seen = self.known.get(value, own)
        self.known[value] = {c: own[c] or exposed for c, exposed in seen.items() if c in own}

    def _on_results(self, op: Op) -> Conditions:
        if len(op.results) == 1 and not op.regions:
            return self.known.get(op.result, {})
        used = [self.known[x] for x in op.results if x.active and x in self.known]
        whole = [{c.narrowed(()) for c in own if not c.is_picked} for own in used]
        tested = (c for own in used[:1] for c in own if not op.regions or self._may_blank(op, c))
        first = (c.narrowed(()) for c in tested)
        return {c: False for c in first if all(c in own for own in whole)}

    def _factors(self, op: Op) -> tuple[int, ...]:
        """The operands over which a derivative is summed, so that no gate fits between terms."""
        entry = definition(op)
        if self.is_risky is _is_singular or not self.is_risky(op):
            return ()
        if isinstance(op, Opaque) and op.is_pointwise:
            whole = tuple(k for k, x in enumerate(op.args) if x.shape == op.result.shape)
            return whole if any(x.active and x.shape != op.result.shape for x in op.args) else ()
        is_sum = entry.cost >= Cost.MULTIPLY_ADD or any(map(self._is_large_invariant, op.args))
        return positions(entry.scales, len(op.args)) if is_sum else ()

    def _may_blank(self, op: Op, condition: Condition, is_dear: bool = False) -> bool:
        """Only a test for NaN is worth doubling the work, as a test of the product itself would."""
        is_cheap = not is_dear and self.needs(condition.test).isdisjoint(op.results)
        return is_cheap or _tests_for_nan(condition.test)

    def _is_large_invariant(self, x: Value) -> bool:
        is_large = x in self.outside and x.size > _LARGEST_GATED_INVARIANT
        return is_large and self.is_risky is not _is_singular

    def _follow(self, op: Op) -> None:
        conditions, factors, risky = self._on_results(op), self._factors(op), self.is_risky(op)
        if factors and not is_singular(op):
            conditions, risky = {c: False for c in conditions if self._may_blank(op, c)}, False
        elif _is_pointwise(op) or op.kind == "reshape":
            self.passed[op.result] = conditions
        else:
            conditions = dict.fromkeys(conditions, False)
        self.edges[op], private = {}, _on_operands(op) if op.regions else {}
        for position, arg in enumerate(self.inputs[op]):
            if not arg.active and position not in factors:
                continue
            edge = {
                c.through(op, position): exposed or risky
                for c, exposed in conditions.items()
                if _is_pointwise(op) or not c.is_picked
            }
            has_rival = any(x.active for k, x in enumerate(op.args) if k != position)
            is_exempt = self._is_large_invariant(arg) or is_finite(arg)
            if position in factors and has_rival and not is_exempt:
                is_dear = not arg.active and arg.size > max(
                    _LARGEST_COPY, definition(op).units(op) / 8
                )
                own = (c for c in edge if self._may_blank(op, c, is_dear))
                self.blanks.setdefault(op, {})[position] = [c.narrowed(arg.shape) for c in own]
            if arg.active:
                self._hand_down(op, position, private.get(arg, {}) | edge)

    def _hand_down(self, op: Op, position: int, edge: Conditions) -> None:
        arg = self.inputs[op][position]
        if definition(op).is_flagged and position:
            own = Condition.on(op.args[0], position == 1)
            if op.kind == "gate":
                edge = {c: exposed and c[:2] != own[:2] for c, exposed in edge.items()}
            edge.setdefault(own, False)
        elif arg in self.poles and (picked := Condition.picked_by(op, position)):
            edge.setdefault(picked, False)
        is_spared = self._is_large_invariant(arg) and (op.regions or not _is_pointwise(op))
        self.edges[op][position] = {} if is_spared else edge
        # A gate is needed where a condition is narrowed, so what lies beyond starts afresh.
        narrowed = (
            (c, c.narrowed(arg.shape)) for c in edge if arg in self.poles or not c.is_picked
        )
        self._meet(arg, {n: edge[c] and n is c for c, n in narrowed})

    def gates(self, op: Op, position: int) -> list[Condition]:
        beyond = self.passed.get(self.inputs[op][position], {})
        edge = self.edges[op].get(position, {})
        return [c for c, exposed in edge.items() if exposed and c not in beyond]

    def changed(self) -> set[Op]:
        """The operations in an arm that have a gate or a blank, or come after one."""
        found = set[Op]()
        for op, inputs in self.inputs.items():
            if op in self.edges and any(self.known.get(x) for x in op.results):
                is_gated = any(self.gates(op, k) or inputs[k].op in found for k in self.edges[op])
                found.update([op] if is_gated or any(self.blanks.get(op, {}).values()) else [])
        return found

    def rebuilt(self, changed: set[Op]) -> Region:
        """A condition may come from its own arm, so gated copies are made just before their use."""
        b = Builder()
        env: Env = {}
        gated: Env = {}

        def with_gates(op: Op) -> Env:
            b.source = op.source
            args = [gated.get(x) or env.get(x, x) for x in self.inputs[op]]
            for k in self.edges.get(op, ()):
                for condition in self.gates(op, k):
                    args[k] = b.emit("gate", condition.built(b, env), args[k])
            for k, conditions in self.blanks.get(op, {}).items():
                for condition in conditions:
                    args[k] = b.emit("select", condition.built(b, env), args[k], _HARMLESS)
            if op.regions:
                copied = b.copy([op], dict(zip(self.inputs[op], args, strict=True)))
                return {x: copied[x] for x in op.results}
            results = b.append(replace(op, args=args, results=[x.fresh() for x in op.results]))
            for old, new in zip(op.results, results, strict=True):
                new.adopt_name(old.name)
            return dict(zip(op.results, results, strict=True))

        def catch_up(op: Op) -> None:
            stack = [x for x in self.inputs[op] if x.op in changed]
            while stack:
                own = stack[-1].op
                assert own is not None
                waiting = [x for x in self.inputs[own] if x.op in changed and x not in gated]
                if waiting:
                    stack += waiting
                elif stack.pop() not in gated:
                    gated.update(with_gates(own))

        for op, inputs in self.inputs.items():
            is_user = op not in changed and any(x.active for x in op.results)
            if is_user and any(x.op in changed for x in inputs):
                catch_up(op)
                env |= with_gates(op)
            elif op in changed and op.regions:
                # Only tests read this copy.
                copied = b.copy([op], {x: b.emit("stop_gradient", env.get(x, x)) for x in inputs})
                env |= {x: copied[x] for x in op.results}
            else:
                b.copy([op], env)
        return b.finish(self.region.params, self.region.results, env)


def _shielded(is_risky: Callable[[Op], bool], region: Region, _: str) -> Region | None:
    shield = _Shield(region, is_risky)
    return shield.rebuilt(changed) if (changed := shield.changed()) else None


def _singularities(region: Region, context: Context) -> Region | None:
    return each_region(region, partial(_shielded, _is_singular))


def _products(region: Region, context: Context) -> Region | None:
    def is_conditional(op: Op) -> bool:
        is_while = isinstance(op, Loop) and op.length is None
        return (op.kind in ("select", "branch") or is_while) and any(x.active for x in op.results)

    has_arms = any(map(is_conditional, region.walk()))
    shielded = each_region(region, partial(_shielded, _is_nonlinear)) if has_arms else None
    return if_rewritten(shielded or region, gated_at_limits) or shielded


# The first runs before anything is hoisted out of a loop, and so out of its arm. The second runs
# after loops are closed, since its many gates would hide their structure.
SHIELD_SINGULARITIES = Pass(
    "shield",
    "Gates what is not taken and may have an infinite derivative.",
    _singularities,
    is_needed=True,
)
SHIELD_PRODUCTS = Pass(
    "shield products", "Gates what is not taken and may hold NaN.", _products, is_needed=True
)
