"""Which straight-line code on large arrays becomes a kernel of our own."""

from collections.abc import Callable, Sequence

from workbench.compiler.analysis.dense import LARGE, is_large
from workbench.compiler.backends.kernel import regions
from workbench.compiler.backends.kernel.decompose import obstacle
from workbench.compiler.backends.kernel.tiling import EXPANSION
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.nodes import Op, Region, Value, kind_of
from workbench.compiler.ir.ops.kept import CONVOLUTION
from workbench.compiler.ir.table import is_native
from workbench.compiler.passes.lowering.traffic import alone, estimates, stacked
from workbench.compiler.rewrite import Context, Decision

FUSED = rule(
    "fuse-rows",
    "rows in one pass",
    "a kernel takes a few rows of large arrays through the value and the gradient at a time",
)

#: Generating more operations as one function would take longer than XLA does.
_MOST_OPERATIONS = 1500
#: The library's packing pays if even the smallest of a product's arrays fills this much cache.
_PACKED = 0.3


def _is_product(op: Op) -> bool:
    return kind_of(op) in ("dot", CONVOLUTION)


def _is_for_library(op: Op, on: Target) -> bool:
    """A product with one array far larger than the others is better never stored whole."""
    least, middle, most = sorted(x.type.nbytes / stacked(op) for x in (*op.args, op.result))
    return least > _PACKED * on.cached_bytes and most < EXPANSION * middle


def _fits(op: Op, on: Target) -> bool:
    """What would be a loop or a call in a kernel, such as a sort, cannot be taken in chunks."""
    if _is_product(op) and _is_for_library(op, on):
        return False
    if op.regions or not (op.kind == "dot" or obstacle(op) is None):
        return False
    parts = [] if is_native(op) else alone([op], op.results).ops
    return not any(x.regions or kind_of(x) == "dft" for x in parts)


def with_kernels(
    ops: list[Op],
    results: Sequence[Value],
    context: Context,
    decision: Decision[bool],
    kernel: Callable[[Op, regions.Partition], Op],
) -> list[Op]:
    """`kernel` makes the operation that stands for a part of `ops`, which is named by its first."""
    fitting, tried = dict[Op, bool](), set[Op]()

    def fits(op: Op) -> bool:
        if op not in fitting:
            fitting[op] = _fits(op, context.target)
        return fitting[op] and op not in tried

    while seed := next((op for op in ops if is_large(op) and fits(op)), None):
        allowed = set([op for op in ops if fits(op)][: ops.index(seed) + _MOST_OPERATIONS])
        shared = {x for x in seed.args if x.type.nbytes >= LARGE}
        parts = regions.around(seed, ops, results, allowed.__contains__, shared)
        large, both = list(filter(is_large, parts.inside)), estimates(seed, parts, context.target)
        # If it is expected to lose, a kernel of only the work between its products may still win.
        products = [] if context.quickest(both) else list(filter(_is_product, large))
        tried.update([seed, *(products or large)])
        if context.choose(decision, seed.site, both, seed):
            _record(seed, parts.inside, context)
            ops = [*parts.before, kernel(seed, parts), *parts.after]
    return ops


def is_all_fused(region: Region) -> bool:
    """Whether a lowered program has large arrays, and only kernels of ours work on them."""
    kinds = {kind_of(op) for op in region.ops if is_large(op) or op.regions}
    return kinds == {"kernel"}


def _record(seed: Op, ops: list[Op], context: Context) -> None:
    megabytes = max(x.type.nbytes for op in ops for x in (*op.args, *op.results)) / 1e6
    before = f"{estimate.operations(ops)} operations, on arrays of up to {megabytes:,.2f} MB"
    context.rewrote(FUSED, seed, before, "one kernel", site=seed.site)
    context.listener.noted(
        "its work on large arrays is compiled to a kernel of the workbench's own, which keeps "
        "what it can in the cache"
    )
