"""The trip count of a while loop that constants end, found by running it on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant, foldable
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.nodes import BOOL, Carry, Loop, Op, Value
from workbench.compiler.ir.prune import live_carries
from workbench.compiler.ir.table import is_native

#: A loop is run on its constants for up to this many iterations, of up to so many operations.
_LONGEST_RUN, _LARGEST_CONTROL = 64, 48


class Counts(NamedTuple):
    """The trip count if `flag` is false and if it is true. With no flag the two are equal."""

    flag: Value | None
    by_flag: tuple[int, int]
    #: The first values of the carries that decide it, likewise.
    starts: tuple[Env, Env]


def counts_of(loop: Loop) -> Counts | None:
    """The trip count, if it follows from constants and at most one flag."""
    live = live_carries(loop, set(), deep=True)
    control = [c for c, is_live in zip(loop.carries, live, strict=True) if is_live]
    if any(c.entry.type.has_tangent or c.entry.shape for c in control):
        return None
    ops = cone(loop.body.ops, [c.next for c in control])
    is_closed = set(inputs_of(ops, [c.next for c in control])) <= {c.entry for c in control}
    if not is_closed or len(ops) > _LARGEST_CONTROL or not all(map(is_native, ops)):
        return None
    prelude, flags = list[Op](), set[Value]()
    if not all(_follow(c.init, prelude, flags) for c in control) or len(flags) > 1:
        return None
    counts, starts = [], []
    for case in (False, True):
        env = Builder().copy(prelude, {flag: constant(case, BOOL) for flag in flags})
        starts.append({c.entry: env.get(c.init, c.init) for c in control})
        if (count := _run(ops, control, starts[-1])) is None:
            return None
        counts.append(count)
    return Counts(next(iter(flags), None), (counts[0], counts[1]), (starts[0], starts[1]))


def _follow(x: Value, prelude: list[Op], flags: set[Value], depth: int = 8) -> bool:
    """Whether `x` comes of constants and of flags that choose between constants."""
    op = x.op
    if foldable(x) or op in prelude:
        return True
    if op is None or not is_native(op) or x.shape or not depth:
        return False
    is_choice = op.kind in ("select", "convert") and op.args[0].dtype == BOOL
    if is_choice and x.dtype != BOOL and all(map(foldable, op.args[1:])):
        flags.add(op.args[0])
    elif not all(_follow(arg, prelude, flags, depth - 1) for arg in op.args):
        return False
    prelude.append(op)
    return True


def _run(ops: Sequence[Op], control: Sequence[Carry], state: Env) -> int | None:
    for count in range(_LONGEST_RUN + 1):
        if not all(map(foldable, state.values())):
            return None
        if not np.all(state[control[0].entry].const):
            return count
        env = Builder().copy(ops, dict(state))
        state = {c.entry: env.get(c.next, c.next) for c in control}
    return None
