"""How often each region of a program runs in one call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from workbench.compiler.cost import estimate, target
from workbench.compiler.frontend.primitives import strong
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import conjuncts
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.rewrite.records import HELPERS

#: For each region, the times that it runs in all.
Runs = dict[Region, float]

_COUNT = np.dtype(np.float32)


def runs_of(program: Region, args: Sequence[Any]) -> Runs:
    """If the data decide that, the program's control flow is run at `args` to count them.

    That takes a compilation, so a guard alone is assumed to skip its fallback.
    """
    runs = _runs(program, 1, {})
    running = (op for region, count in runs.items() if count for op in region.ops)
    if any(_is_dynamic(op) and not _is_guard(op) for op in running):
        return _runs(program, 1, _Counter(program).measured(args))
    return runs


def _is_while(op: Op) -> bool:
    return isinstance(op, Loop) and op.length is None


def _is_dynamic(op: Op) -> bool:
    """Whether the data decide how often its regions run."""
    return _is_while(op) or isinstance(op, Branch)


def _is_guard(op: Op) -> bool:
    loops = (x for arm in op.regions for x in arm.ops if isinstance(x, Loop))
    return isinstance(op, Branch) and any(x.is_settled or x.site == HELPERS for x in loops)


def _runs(region: Region, count: float, measured: Runs) -> Runs:
    found = {region: count}
    for op in (op for op in region.ops if op.regions):
        if isinstance(op, Loop):
            assumed = {op.body: count * (op.length or 0)}
        else:
            assumed = {min(op.regions, key=lambda x: estimate.work(x.ops, target.current())): count}
        for inner in op.regions:
            found |= _runs(inner, measured.get(inner, assumed.get(inner, 0)), measured)
    return found


class _Counter:
    """Rewrites a program to give only a vector, with the count of each dynamic region.

    An iteration of a batched while loop counts as the share of the members that are still running,
    since a kernel stops each chunk when its own members have.
    """

    def __init__(self, program: Region) -> None:
        self._program = program
        self._counted = [x for op in program.walk() if _is_dynamic(op) for x in op.regions]
        self._env: Env = {}

    def measured(self, args: Sequence[Any]) -> Runs:
        b, params = Builder(), self._fresh(self._program.params)
        counts = self._region(b, self._program, constant(1, _COUNT))
        counting = pruned(b.finish(params, [counts]))
        run = as_function(counting.ops, params, counting.results)
        # A summary has float64 inside, though the program may not.
        is_wide = any(x.dtype == np.float64 for op in counting.walk() for x in op.results)
        with jax.enable_x64(jax.enable_x64.value or is_wide):
            (found,) = jax.jit(lambda *xs: run(*map(strong, xs)))(*args)
        return dict(zip(self._counted, np.asarray(found).tolist(), strict=True))

    def _fresh(self, values: Sequence[Value]) -> list[Value]:
        self._env |= {x: x.fresh() for x in values}
        return self._copies(values)

    def _copies(self, values: Sequence[Value]) -> list[Value]:
        return [self._env.get(x, x) for x in values]

    def _region(self, b: Builder, region: Region, share: Value) -> Value:
        counts = b.emit("mul", constant([x is region for x in self._counted], _COUNT), share)
        for op in region.ops:
            if any(map(_is_dynamic, Region([], [op], []).walk())):
                own = self._loop(b, op, share) if isinstance(op, Loop) else self._arms(b, op, share)
                counts = b.emit("add", counts, own)
            else:
                b.copy([op], self._env)
        return counts

    def _zeros(self) -> Value:
        return constant(np.zeros(len(self._counted), _COUNT))

    def _arms(self, b: Builder, branch: Op, share: Value) -> Value:
        arms, total = [], Value(self._zeros().type)
        for arm in branch.regions:
            counts = self._region(inner := b.nested(), arm, share)
            arms.append(inner.finish([], [counts, *arm.results], self._env))
        args, results = self._copies(branch.args), [total, *self._fresh(branch.results)]
        return b.append(replace(branch, args=args, regions=arms, results=results))[0]

    def _loop(self, b: Builder, loop: Loop, share: Value) -> Value:
        def joined(values: Sequence[Value], *more: Value) -> list[Value]:
            return [*values[: loop.carried], *more, *values[loop.carried :]]

        def running(builder: Builder, values: Sequence[Value]) -> Value:
            return (_is_while(loop) and _share_running(builder, values[0])) or share

        inner, args, zeros = b.nested(), self._copies(loop.args), self._zeros()
        first, total, own = running(b, args), Value(zeros.type), Value(share.type)
        params = joined(self._fresh(loop.body.params), total, own)
        counts = inner.emit("add", total, self._region(inner, loop.body, own))
        results = self._copies(loop.body.results)
        body = inner.finish(params, joined(results, counts, running(inner, results)))
        exits = joined(self._fresh(loop.results), total.fresh(), own.fresh())
        args, carried = joined(args, zeros, first), loop.carried + 2
        b.append(replace(loop, args=args, regions=[body], results=exits, carried=carried))
        return exits[loop.carried]


def _share_running(b: Builder, flag: Value) -> Value | None:
    """The share of a batch's members for which a loop's test holds. None if it has no batch."""
    for test in filter(None, (x.made_by("any_member") for x in conjuncts(flag))):
        (flags,) = test.args
        count = b.emit("sum", b.convert(flags, _COUNT), axes=tuple(range(len(flags.shape))))
        return b.emit("div", count, flags.size)
    return None
