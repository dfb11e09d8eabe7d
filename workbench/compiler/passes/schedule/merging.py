"""Products that share an operand, such as those for queries, keys and values, as one product."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, Env, each_region
from workbench.compiler.ir.dataflow import cone, dependents
from workbench.compiler.ir.nodes import Op, Region
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.rewrite import Context, Pass, switch

MERGE = switch(
    "merge_products", "value", "Take products that share an operand as one.", "fusion", 3
)
MERGED = rule("merge-products", "merged products", "[x·A, x·B] = x·[A, B]")


def _free_axis(op: Op, side: int) -> tuple[int, int] | None:
    """The first axis that only this operand has, and its place in the result."""
    *sides, out = subscripts_of(op)
    own = (k for k, index in enumerate(sides[side]) if index not in sides[1 - side])
    return next(((k, out.index(sides[side][k])) for k in own), None)


def _groups(ops: Sequence[Op]) -> Iterator[tuple[list[Op], int]]:
    """Products of which none needs another, with the side on which they differ."""
    for side in (1, 0):
        alike: dict[object, list[Op]] = defaultdict(list)
        for op in ops:
            if op.kind == "dot" and estimate.is_library_product(op) and _free_axis(op, side):
                alike[op.args[1 - side], op.args[side].type, *op.params.items()].append(op)
        for members in (each for each in alike.values() if len(each) > 1):
            later = dependents(ops, [op.result for op in members])
            if len(free := [op for op in members if op.args[side] not in later]) > 1:
                yield free, side


def _merged(region: Region, group: list[Op], side: int) -> Region:
    b, env, first = Builder(), Env(), group[0]
    axis, along = _free_axis(first, side) or (0, 0)
    b.copy(cone(region.ops, [x for op in group for x in op.args]), env)
    b.source, args = first.source, [env.get(x, x) for x in first.args]
    args[side] = b.emit(
        "concat", *(env.get(op.args[side], op.args[side]) for op in group), axis=axis
    )
    whole, size = b.emit("dot", *args, **first.params), first.result.shape[along]
    for k, op in enumerate(group):
        env[op.result] = b.rows(whole, k * size, (k + 1) * size, axis=along)
    b.copy([op for op in region.ops if op.results[0] not in env], env)
    return b.finish(region.params, region.results, env)


def _with_merges(context: Context, region: Region, _: str) -> Region | None:
    """A merge changes what needs what, so the groups are found again after each."""
    if any(op.is_pinned or not op.results for op in region.ops):
        return None
    decided, changed, total = set[str](), None, estimate.work(region.ops, context.target)
    while True:
        for group, side in _groups(region.ops):
            if (site := fingerprint("products", group)) in decided:
                continue
            decided.add(site)
            weight, traits = estimate.work(group, context.target) / total, {"count": len(group)}
            if context.decide(MERGE, site, False, weight=weight, at=group[0], traits=traits):
                context.rewrote(MERGED, group[0], f"{len(group)} products", "one", site=site)
                region = changed = _merged(region, group, side)
                break
        else:
            return changed


MERGING = Pass(
    "merged products",
    "Takes products that share an operand as one.",
    lambda region, context: each_region(region, partial(_with_merges, context)),
    (MERGE,),
    is_phi_calculus=False,
)
