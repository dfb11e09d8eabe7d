"""Dropping the operations, loop state and branch results that nothing uses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from workbench.ir.analysis import operands
from workbench.ir.nodes import Branch, Loop, Op, Region, Value


def pruned(region: Region) -> Region:
    """`region` without its dead code. It takes over the values of `region`, which is spent."""
    ops, _ = _live(region.ops, region.results)
    return Region(region.params, ops, region.results)


def _live(ops: Sequence[Op], roots: Iterable[Value]) -> tuple[list[Op], set[Value]]:
    needed, kept = set(roots), []
    for op in reversed(ops):
        if needed.isdisjoint(op.results) and not op.has_effects:
            continue
        if isinstance(op, Loop):
            op = _pruned_loop(op, needed)
        elif isinstance(op, Branch):
            used = [result in needed for result in op.results]
            arms = [
                pruned(Region([], arm.ops, list(compress(arm.results, used)))) for arm in op.regions
            ]
            op = replace(op, regions=arms, results=list(compress(op.results, used)))
        kept.append(op)
        needed.update(operands(op))
    return kept[::-1], needed


def live_carries(loop: Loop, needed: set[Value], *, with_test: bool = True) -> list[bool]:
    """For each carry, whether it bears on a `needed` result, an effect, or the loop's end."""
    carries = loop.carries
    following = {carry.entry: carry.next for carry in carries}
    work = [carry.entry for carry in carries if carry.exit in needed]
    work += [row for array, row in loop.writes if array in needed]
    work += [value for op in loop.body.ops if op.has_effects for value in operands(op)]
    work += [carries[0].entry] if loop.length is None and with_test else []
    inside, seen = set(loop.body.ops), set()
    while work:
        value = work.pop()
        if value not in seen:
            seen.add(value)
            if value in following:
                work.append(following[value])
            elif value.op is not None and value.op in inside:
                inside.remove(value.op)
                work += operands(value.op)
    return [carry.entry in seen for carry in carries]


def _pruned_loop(loop: Loop, needed: set[Value]) -> Loop:
    live = live_carries(loop, needed)
    outputs = live + [array in needed for array, _ in loop.writes]
    results = list(compress(loop.body.results, outputs))
    ops, used = _live(loop.body.ops, results)
    inputs = live + [row in used for _, row in loop.reads]
    return replace(
        loop,
        args=list(compress(loop.args, inputs)),
        regions=[Region(list(compress(loop.body.params, inputs)), ops, results)],
        results=list(compress(loop.results, outputs)),
        carried=sum(live),
    )
