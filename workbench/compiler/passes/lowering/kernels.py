"""Loops with the work around them, and work on large arrays, as kernels of our own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from workbench.compiler.backends.call import KernelCall, Processor
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.kernel import fourier, regions
from workbench.compiler.backends.kernel.decompose import decomposed, obstacle
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.names import place_of
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region, Value, kind_of
from workbench.compiler.ir.table import is_native
from workbench.compiler.passes.lowering import dense
from workbench.compiler.passes.lowering.launches import launches
from workbench.compiler.passes.lowering.options import SCHEDULE_DECISIONS, scheduled
from workbench.compiler.passes.lowering.small_algebra import allows_kernel
from workbench.compiler.rewrite import Context, Pass, switch
from workbench.compiler.rewrite.records import HELPERS, IS_KERNEL

KERNEL = switch("kernel", "loop", "Compile it to a kernel of our own.", "codegen", 2)

#: Compiling more operations into one function would take longer than XLA does.
_MOST_OPERATIONS = 12_000
_UNTRIED = "on a GPU, that is left to the config and the tuner"
_TOO_SERIAL = "a GPU's thread would have too much of each iteration, since it has no large batch"


def _loops(ops: Sequence[Op]) -> list[Loop]:
    return [op for op in Region([], list(ops), []).walk() if isinstance(op, Loop)]


def _why_not(op: Op, machine: Processor) -> str | None:
    if found := obstacle(op):
        inner, why = found
        return f"{place_of(inner.source) if inner.source else 'it'} {why}"
    if (size := regions.size_of([op])) > _MOST_OPERATIONS:
        return f"it has {size:,} operations, over {_MOST_OPERATIONS:,}"
    if isinstance(machine, Card):
        has_fft = any(kind_of(x) == "fft" for x in Region([], [op], []).walk())
        return "it has an FFT, which XLA's library does better on a GPU" if has_fft else None
    if isinstance(op, Loop) and fourier.has_many_rows(op, decomposed):
        return "it has FFTs of many rows, which XLA's library shares among threads"
    return None


class _Former:
    def __init__(self, context: Context, machine: Processor) -> None:
        self._context, self._machine = context, machine
        self._fitting: dict[Op, bool] = {}
        #: The loops that no kernel can hold, with the reasons.
        self.refused: dict[Loop, str] = {}

    def _fits(self, op: Op) -> bool:
        if op not in self._fitting:
            self._fitting[op] = self._is_chosen(op) if isinstance(op, Loop) else self._may_join(op)
        return self._fitting[op]

    def _may_join(self, op: Op) -> bool:
        inner = (x for region in op.regions for x in region.ops if x.regions)
        return _why_not(op, self._machine) is None and all(map(self._fits, inner))

    def _is_chosen(self, loop: Loop) -> bool:
        on = self._context.target
        if why := _why_not(loop, self._machine):
            self.refused[loop] = why
            return False
        old, new = (Estimate(estimate.value_sweep(loop, x).seconds(x)) for x in (on, on.in_kernels))
        doubt = _UNTRIED if isinstance(self._machine, Card) else None
        return self._is_approved(loop, loop.body, old, new._replace(doubt=doubt))

    def _is_approved(self, loop: Loop, body: Region, old: Estimate, new: Estimate) -> bool:
        if not self._context.weigh(KERNEL, loop, old, new, is_plainer=True):
            return False
        if not (is_allowed := allows_kernel(self._context, loop, body)):
            self._context.decline(KERNEL, loop, "the config leaves its linear algebra to a library")
        return is_allowed

    def whole(self, region: Region) -> Region | None:
        """A gradient whose loops have all been replaced is one kernel, if one can hold it all."""
        context, on, ops = self._context, self._context.target, region.ops
        has_loops = any(not x.is_settled and x.site != HELPERS for x in _loops(ops))
        if has_loops or not (context.is_whole and context.replaced and ops and on.fuses_arrays):
            return None
        if regions.size_of(ops) > _MOST_OPERATIONS or any(map(obstacle, ops)):
            return None
        old = Estimate(estimate.work(ops, on) + estimate.launches(ops, on))
        new, first = Estimate(estimate.work(ops, on.in_kernels)), context.replaced[0]
        if not self._is_approved(first, region, old, new):
            return region
        for loop in context.replaced:
            context.did(loop, IS_KERNEL)
        outputs = [x for op in ops for x in op.results if x in region.results]
        kernel = self._kernel(first, regions.Partition([], ops, [], outputs))
        return Region(region.params, [kernel], region.results)

    def region(self, region: Region) -> Region:
        ops = list(region.ops)
        while seed := next(filter(self._is_seed, ops), None):
            ops = self._around(seed, ops, region.results)
        if self._context.target.fuses_arrays:
            ops = dense.with_kernels(ops, region.results, self._context, KERNEL, self._kernel)
        return Region(region.params, list(map(self._within, ops)), region.results)

    def _within(self, op: Op) -> Op:
        """A loop or a branch that XLA runs may still hold loops that can be kernels."""
        inner = op.regions if op.is_settled else list(map(self.region, op.regions))
        is_same = all(new.ops == old.ops for new, old in zip(inner, op.regions, strict=True))
        return op if is_same else replace(op, regions=inner)

    def _is_seed(self, op: Op) -> TypeGuard[Loop]:
        return isinstance(op, Loop) and not op.is_settled and self._fits(op)

    def _around(self, seed: Loop, ops: list[Op], results: Sequence[Value]) -> list[Op]:
        """`ops`, with the loop in as large a kernel as can be made."""

        def is_plain(op: Op) -> bool:
            return (isinstance(op, Loop) or is_native(op)) and self._fits(op)

        # On a GPU, a costly operation outside the batch would be left to a single thread.
        narrower = [is_plain] if isinstance(self._machine, Card) else []
        for fits in (self._fits, *narrower, lambda _: False):
            parts = regions.around(seed, ops, results, fits)
            is_small = regions.size_of(parts.inside) <= _MOST_OPERATIONS
            if is_small and (made := self._kernels(seed, parts)) is not None:
                return [*parts.before, *made, *parts.after]
        self._fitting[seed], self.refused[seed] = False, _TOO_SERIAL
        return ops

    def _kernels(self, seed: Op, parts: regions.Partition) -> list[Op] | None:
        if not isinstance(card := self._machine, Card):
            return [self._kernel(seed, parts)]
        made = launches(parts.region, seed, card, self._context, partial(_called, seed))
        if made is not None:
            self._record(parts)
        return made

    def _kernel(self, seed: Op, parts: regions.Partition) -> Opaque:
        whole, machine = parts.region, self._machine
        call = KernelCall(
            whole, lambda x: scheduled(decomposed(whole), seed, machine, x), self._context, machine
        )
        self._record(parts)
        return _called(seed, call)

    def _record(self, parts: regions.Partition) -> None:
        for loop in _loops(parts.inside):
            if not loop.is_settled:
                self._context.did(loop, IS_KERNEL)


def _called(seed: Op, call: KernelCall) -> Opaque:
    return Opaque(
        args=call.region.params,
        results=call.region.results,
        primitive="kernel",
        apply=call,
        identity=call,
        source=seed.source,
        site=seed.site,
    )


def _run(region: Region, context: Context) -> Region | None:
    machine, loops = context.target.machine, _loops(region.ops)
    if machine is None or (why := context.kernels_obstacle or machine.obstacle):
        for loop in loops:
            context.decline(KERNEL, loop, why if machine else "kernels are for CPUs and for CUDA")
        return None
    former = _Former(context, machine)
    formed = former.whole(region) or former.region(region)
    # These come last, since a loop's reverse sweep may be a kernel where its forward one is not.
    for loop, reason in former.refused.items():
        context.decline(KERNEL, loop, reason)
    return formed if formed.ops != region.ops else None


KERNELS = Pass(
    "kernels",
    "Compiles loops, and work on large arrays, to kernels of our own.",
    _run,
    (KERNEL, *SCHEDULE_DECISIONS),
)
