"""The values that constants alone decide, and their numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from workbench import compat
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.dataflow import may_fail, operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.keys import Outline
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.table import definition, draws
from workbench.compiler.passes.data.summaries.budget import Budget
from workbench.compiler.rewrite import Context

Array = NDArray[Any]

#: A constant with this many elements counts as data.
FEWEST_DATA = 64


def is_data(x: Value) -> bool:
    return x.is_const and x.size >= FEWEST_DATA and x.type.is_plain and uniform(x) is None


def has_data(region: Region) -> bool:
    return any(is_data(x) for op in region.walk() for x in op.args)


def ancestors(values: Iterable[Value], enters: Callable[[Value], bool] = bool) -> list[Op]:
    """The operations that lead to `values` by way of values that it `enters`, in order."""
    found, seen = list[Op](), set[Op]()
    stack = [(x.op, False) for x in values if x.op and enters(x)]
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            found.append(op)
        elif op not in seen:
            seen.add(op)
            stack += [(op, True), *((x.op, False) for x in operands(op) if x.op and enters(x))]
    return found


def with_samples(values: Sequence[Value], context: Context) -> dict[Value, Value]:
    """For estimates: each value that bound data alone lead to, as it is for the first such data."""
    if not context.samples:
        return {}
    ops, b = ancestors(values), Builder(verbatim=True)
    given = (x for x in (*values, *(x for op in ops for x in operands(op))) if x.op is None)
    env = {x: own for x in given if (own := context.samples.get(x.name)) and own.type == x.type}
    for op in ops:
        if all(x.is_const or x in env for x in operands(op)):
            b.copy([op], env)
    return env


def _can_run_once(op: Op) -> bool:
    """It may be in a branch that is never taken, so it must not call Python, nor hang."""
    return not (op.has_effects or may_fail([op]) or any(map(draws, Region([], [op], []).walk())))


class Known:
    """What is known of values. The data in `region` set the budget for finding it out."""

    def __init__(self, region: Region, context: Context) -> None:
        self.pads_tables, self._evaluators = context.pads_tables, context.evaluators
        data = {x for op in region.walk() for x in op.args if is_data(x)}
        self.budget = Budget(context.settings.memory_limit, sum(x.type.nbytes for x in data))
        self._fixed: dict[Value, bool] = {}
        self._with_data: set[Value] = set()
        self._numbers: dict[Value, Array] = {}

    def _classify(self, x: Value) -> None:
        for op in ancestors([x], lambda y: y not in self._fixed):
            given = operands(op)
            is_fixed = all(y.is_const or self._fixed.get(y) for y in given) and _can_run_once(op)
            self._fixed |= dict.fromkeys(op.results, is_fixed)
            inner = (y for region in op.regions for own in region.walk() for y in own.args)
            if any(y in self._with_data or is_data(y) for y in (*given, *inner)):
                self._with_data.update(op.results)

    def is_fixed(self, x: Value) -> bool:
        """Whether it is the same in every call."""
        self._classify(x)
        return x.is_const or self._fixed.get(x, False)

    def has_data(self, x: Value) -> bool:
        self._classify(x)
        return is_data(x) or x in self._with_data

    def can_evaluate(self, x: Value) -> bool:
        fits = x.is_const or 2 * x.type.nbytes <= self.budget.most_bytes
        return x.type.is_plain and fits and self.is_fixed(x)

    def __getitem__(self, x: Value) -> Array:
        """The numbers of a value that it `can_evaluate`."""
        if x not in self._numbers:
            self.evaluate([x])
        return self._numbers[x]

    def evaluate(self, values: Sequence[Value]) -> None:
        """Those that need XLA are compiled together."""
        left = [x for x in dict.fromkeys(values) if not self._is_at_hand(x)]
        if not left:
            return
        ops = ancestors(left)
        given = {x: Value(x.type) for op in Region([], ops, []).walk() for x in op.args}
        # As constants, XLA would fold them with its interpreter, which is far slower.
        given = {x: param for x, param in given.items() if _is_operand(x)}
        b = Builder(verbatim=True)
        env = b.copy(ops, dict(given))
        code = b.finish(given.values(), left, env)
        if (run := self._evaluators.get(key := Outline(code).key)) is None:
            run = jax.jit(as_function(code.ops, code.params, code.results))
            self._evaluators.put(key, run)
        with compat.outside_any_trace(), jax.debug_nans(False), jax.debug_infs(False):
            results = run(*(x.const for x in given))
        self._numbers |= zip(left, map(np.asarray, results), strict=True)

    def _is_at_hand(self, x: Value) -> bool:
        """Whether its numbers are known, or are a view of some that are."""
        if x.is_const and x not in self._numbers:
            self._numbers[x] = np.asarray(x.const)
        view = x.op if x.op and definition(x.op).is_view else None
        if x not in self._numbers and view and self._is_at_hand(view.args[0]):
            self._numbers[x] = folded(view, [self._numbers[view.args[0]]])
        return x in self._numbers


def _is_operand(x: Value) -> bool:
    return is_data(x) or (x.is_const and x.type.is_plain and not foldable(x))


def folded(op: Op, args: Sequence[Array]) -> Array:
    fold = definition(op).fold
    assert fold is not None
    return np.asarray(fold(*args, **op.params))
