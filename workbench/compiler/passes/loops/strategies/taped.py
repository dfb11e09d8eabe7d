"""Reverse mode from a tape: the forward sweep stores a row per iteration for the reverse sweep."""

from collections.abc import Sequence
from functools import lru_cache

from workbench.compiler.cost import estimate, memory
from workbench.compiler.cost.estimate import DERIVATIVE, Estimate, Sweep
from workbench.compiler.cost.kernels import chunk_share
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS
from workbench.compiler.ir.table import (
    UNKNOWN,
    Cost,
    definition,
    is_arithmetic,
    is_elementwise,
    is_slow,
    linear_operands,
)
from workbench.compiler.passes.loops.strategies.base import Mode
from workbench.compiler.passes.loops.transforms.building import copy_of
from workbench.compiler.rewrite import Context, Decision

STORE: Decision[str] = Decision(
    "store",
    "loop",
    ("all", "costly", "state"),
    "What a tape holds of each iteration. The rest is recomputed in the reverse sweep.",
    prior=2,
)


def _tape(loop: Loop, stores: str) -> tuple[list[Value], list[Op]]:
    """What is stored of each iteration, and what is computed again from that."""
    ops, rows = loop.body.ops, {row for _, row in loop.reads}
    shared = set(inputs_of(ops)) - set(loop.body.params)
    needed = [x for x in memory.residuals(ops) if x not in shared and x not in rows]
    if stores == "all":
        # A function that is a factor too takes a second row, unless it is its own derivative.
        factors = {x for op in ops if op.kind == "dot" for x in op.args}
        twice = (
            x for x in needed if x in factors and x.op and is_elementwise(x.op) and is_slow(x.op)
        )
        return [*needed, *(x for x in twice if not x.made_by("exp"))], []
    # What an inner loop or a call keeps is no value of this body, and comes of running it again.
    whole = [x for op in ops if op.regions or isinstance(op, Opaque) for x in op.results[:1]]
    needed += [x for x in whole if x.op and _has_own_residuals(x.op)]
    costly = [op.results[0] for op in ops if op.results and _is_costly(op) and stores == "costly"]
    again = cone(ops, needed, stop=set(costly))
    own = {*costly, *(carry.entry for carry in loop.carries)}
    return [x for x in inputs_of(again, needed) if x in own], again


def _has_own_residuals(op: Op) -> bool:
    is_plain = is_arithmetic(op) and not definition(op).rounds
    return not is_plain and not memory.is_linear(op)


def doubt_of_repeating(loop: Loop, context: Context) -> str | None:
    """Why no part of an iteration is to run twice, unless the whole tape is very large."""
    inside = (op for op in loop.body.walk() if not op.regions)
    calls = (op for op in inside if definition(op) is UNKNOWN or definition(op).calls_host)
    on = context.target_for(loop)
    if on.is_kernel or not (call := next(filter(estimate.is_library_call, calls), None)):
        return None
    sweep = sweeps(loop, on, "all")[0]
    is_small = sweep.iterations * sweep.streamed <= min(
        on.pooled_bytes, context.settings.memory_limit
    )
    return f"it would call {spoken(call)} again, whose time is not known" if is_small else None


def _is_costly(op: Op) -> bool:
    is_repeated = is_arithmetic(op)
    # The policy that does the storing passes over complex numbers.
    is_repeated |= any(getattr(x.dtype, "kind", None) == "c" for x in op.results)
    return not op.regions and definition(op).is_worth_storing and not is_repeated


def _indexed(loop: Loop) -> set[Value]:
    """The active arrays from outside of which each iteration reads only a part."""
    outside = set(inputs_of(loop.body.ops)) - set(loop.body.params)
    reads = (op for op in loop.body.walk() if linear_operands(op) == (0,) and op.args[0] in outside)
    return {op.args[0] for op in reads if op.args[0].active and op.result.size < op.args[0].size}


@lru_cache(maxsize=len(STORE.choices))
def sweeps(loop: Loop, on: Target, stores: str) -> tuple[Sweep, Sweep]:
    """The forward sweep and the reverse one. Every mode asks for them in turn."""
    value, (tape, again) = estimate.value_sweep(loop, on), _tape(loop, stores)
    linear = estimate.linear_work(loop.body.ops, on)
    inner = sum(x.type.nbytes for x in memory.residuals(op for op in again if op.regions))
    # The derivatives are worked out in the sweep that has what they are made from.
    derivatives = linear / 2 if stores == "all" else 0
    sums = [x for x in inputs_of(loop.body.ops) if x.active and x not in loop.body.params]
    # JAX adds a part's cotangent in place, but that of a recomputed step comes as a whole array.
    whole = 0 if stores == "all" else sum(x.size for x in _indexed(loop)) * DERIVATIVE * on.flop
    moved = [x for x in value.kernels if x.active]
    rows = [*value.rows, *(row for _, row in loop.reads if row.active)]
    return value._replace(work=value.work + derivatives, rows=[*value.rows, *tape]), value._replace(
        work=DERIVATIVE * linear - derivatives + estimate.work(again, on) + inner * on.byte + whole,
        kernels=[*moved, *sums, *estimate.kernel_results(again)],
        rows=[*rows, *tape],
        latency=estimate.latency(loop, on, up_to=Cost.CHEAP),
    )


class Taped(Mode):
    name, rank, decisions = "tape", 0, (STORE,)

    def obstacle(self) -> str | None:
        return "its iterations are not known in advance" if self.loop.length is None else None

    def by_store(self) -> dict[str, Estimate]:
        on, compiling = self.on, self.on.compiling * estimate.operations(self.loop.body.ops)
        found = {}
        share = chunk_share(self.loop) if on.is_kernel and self.context.is_whole else 1
        for stores in STORE.choices:
            both = [x._replace(share=share) for x in sweeps(self.loop, on, stores)]
            seconds = sum(x.seconds(on) for x in both) + compiling
            found[stores] = Estimate(seconds, share * both[0].iterations * both[0].streamed)
        if any(getattr(op, "primitive", "") in CHECKPOINTS for op in self.loop.body.walk()):
            # That would store what the program has asked to have computed again.
            del found["costly"]
        if self.loop.stores != "all":
            return {self.loop.stores: found.pop(self.loop.stores)} | {
                x: own._replace(doubt="it is seldom run") for x, own in found.items()
            }
        if doubt := doubt_of_repeating(self.loop, self.context):
            return {
                x: own._replace(doubt=None if x == "all" else doubt) for x, own in found.items()
            }
        # Where they are about as quick, a smaller tape is worth some cheap operations.
        is_long = share == 1 and found["all"].nbytes > 2 * on.cached_bytes
        plain = ["all"] if _indexed(self.loop) else [x for x in found if x != "state" or is_long]
        # "costly" would also store what is costly in an inner loop, which is not counted.
        is_nest = is_long and any(isinstance(op, Loop) for op in self.loop.body.ops)
        first = min(plain[::-1] if is_nest else plain, key=lambda stores: found[stores].nbytes)
        return {first: found[first], **found}

    def estimate(self) -> Estimate:
        by_store = self.by_store()
        return by_store[self.context.quickest(by_store)]

    def build(self, b: Builder) -> Sequence[Value]:
        stores = self.context.choose(STORE, self.loop.site, self.by_store(), self.loop)
        self.context.did(self.loop, "its iterations are stored for the backward pass", closed=False)
        return copy_of(b, self.loop, stores=stores)
