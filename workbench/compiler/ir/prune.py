"""Dropping the operations, loop state and branch results that nothing uses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from workbench.compiler.ir.dataflow import operands
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Spliced, Value
from workbench.compiler.ir.table import linear_operands

_Links = dict[Value | Op, Sequence[Value | Op]]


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


def _links(ops: Iterable[Op], *, deep: bool) -> _Links:
    """What each value is made from. If `deep`, a loop's or a branch's results are told apart."""
    links: _Links = {}
    for op in ops:
        if not deep or op.has_effects or not isinstance(op, Loop | Branch):
            # By way of the operation, so that its operands are visited once for all its results.
            links[op] = operands(op)
            links |= dict.fromkeys(op.results, (op,))
            continue
        links |= _links((inner for region in op.regions for inner in region.ops), deep=True)
        if isinstance(op, Branch):
            for k, result in enumerate(op.results):
                links[result] = [*op.args, *(arm.results[k] for arm in op.regions)]
            continue
        test = [op.carries[0].entry] if op.length is None else []
        for carry in op.carries:
            links[carry.entry], links[carry.exit] = [carry.init, carry.next], [carry.entry, *test]
        links |= {row: [array] for array, row in op.reads}
        links |= {array: [row, *test] for array, row in op.writes}
    return links


def live_carries(
    loop: Loop, needed: set[Value], *, with_test: bool = True, deep: bool = False
) -> list[bool]:
    """For each carry, whether it bears on a `needed` result, an effect, or the loop's end.

    Unless `deep`, each result of an inner loop or branch counts as needing all of its operands.
    """
    carries = loop.carries
    links = _links(loop.body.ops, deep=deep)
    links |= {carry.entry: [carry.next] for carry in carries}
    work: list[Value | Op] = [carry.entry for carry in carries if carry.exit in needed]
    work += [row for array, row in loop.writes if array in needed]
    work += [value for op in loop.body.ops if op.has_effects for value in operands(op)]
    work += [carries[0].entry] if loop.length is None and with_test else []
    seen = _reached(links, work)
    return [carry.entry in seen for carry in carries]


def _reached(links: _Links, work: list[Value | Op]) -> set[Value | Op]:
    seen = set()
    while work:
        if (value := work.pop()) not in seen:
            seen.add(value)
            work += links.get(value, ())
    return seen


def passive_positions(loop: Loop) -> tuple[int, ...]:
    """The carries on whose values no derivative depends, such as totals and buffers of outputs."""
    links = _links(loop.body.ops, deep=True) | {c.entry: [c.next] for c in loop.carries}
    work: list[Value | Op] = [loop.carries[0].entry] if loop.length is None else []
    ops = list(loop.body.ops)
    while ops:
        op = ops.pop()
        if isinstance(op, Spliced):
            primal = op.regions[0]
            links |= _links(primal.ops, deep=True)
            pairs = zip([*primal.params, *op.results], [*op.args, *primal.results], strict=True)
            links |= {x: [source] for x, source in pairs}
        elif isinstance(op, Loop | Branch):
            work += op.args[: isinstance(op, Branch)]
            work += [op.carries[0].entry] if isinstance(op, Loop) and op.length is None else []
        elif op.has_effects or any(x.type.has_tangent for x in op.results):
            linear = () if op.has_effects else linear_operands(op)
            work += [x for k, x in enumerate(op.args) if k not in linear]
        ops += [
            x for region in op.regions[: 1 if isinstance(op, Spliced) else None] for x in region.ops
        ]
    seen = _reached(links, work)
    return tuple(k for k, carry in enumerate(loop.carries) if carry.entry not in seen)


def _pruned_loop(loop: Loop, needed: set[Value]) -> Loop:
    live = live_carries(loop, needed, deep=True)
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
