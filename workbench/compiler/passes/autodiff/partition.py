"""Choosing segments, as in section 5 of the coarsening paper.

A region's tree has a leaf for each run of operations that the calculus knows, and a node for each
loop, branch or opaque operation between them. A leaf whose expression is over the size limit is
split at its most-referenced variable, until every part fits. Small neighbours are then merged up
to the limit.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from workbench.compiler.ir.dataflow import cone, operands
from workbench.compiler.ir.nodes import Op, Opaque, Value

#: A longer run is first cut into pieces, which keeps splitting linear in the program's size.
_LONGEST_LEAF = 512


class Segment(NamedTuple):
    ops: list[Op]
    #: Why it ends where it does.
    boundary: str
    #: The decision and choice that would remove that boundary, if another segment lies beyond it.
    merge: tuple[str, bool] | None = None


def tree_sizes(ops: Sequence[Op]) -> dict[Value, int]:
    """The size of each result's expression, were it written out with nothing shared."""
    sizes: dict[Value, int] = {}
    for op in ops:
        sizes[op.result] = 1 + sum(sizes.get(arg, 1) for arg in op.args)
    return sizes


def expression_size(ops: Sequence[Op]) -> int:
    inner = {arg for op in ops for arg in op.args}
    return sum(size for value, size in tree_sizes(ops).items() if value not in inner)


def partition(
    ops: Sequence[Op], limit: int, is_known: Callable[[Op], bool]
) -> Iterator[Segment | Op]:
    """The segments, and the operations outside any, in an order in which they can run."""
    run: list[Op] = []
    made: set[Value] = set()
    for op in ops:
        depends = not made.isdisjoint(operands(op))
        if is_known(op) and (depends or op.result.active or op.kind == "not"):
            run.append(op)
            made.add(op.result)
            continue
        if depends:
            what = (
                f"the opaque {op.primitive}"
                if isinstance(op, Opaque)
                else op.site
                if op.regions
                else op.kind
            )
            yield from _merged(_split(Segment(run, f"{what} comes next"), limit), limit)
            run, made = [], set()
        yield op
    yield from _merged(_split(Segment(run, "the region ends"), limit), limit)


def _split(leaf: Segment, limit: int) -> Iterator[Segment]:
    longest = max(_LONGEST_LEAF, limit)
    work = [
        Segment(leaf.ops[k : k + longest], f"a run is cut every {longest} operations")
        for k in range(0, len(leaf.ops), longest)
    ][::-1]
    if work:
        work[0] = work[0]._replace(boundary=leaf.boundary)
    while work:
        ops, boundary, _ = part = work.pop()
        if len(ops) == 1 or expression_size(ops) <= limit:
            yield part
            continue
        first, why = _first_part(ops)
        taken = set(first)
        work.append(Segment([op for op in ops if op not in taken], boundary))
        work.append(
            Segment(first, f"with what follows, its tree is over the limit of {limit}: {why}")
        )


def _first_part(ops: list[Op]) -> tuple[list[Op], str]:
    """What the most-referenced variable is computed from. Ties go to the most even split."""
    uses = Counter(arg for op in ops for arg in op.args)
    candidates = [(uses[op.result], -abs(2 * k - len(ops)), k) for k, op in enumerate(ops[:-1])]
    count, _, k = max(candidates)
    if count < 2:
        return ops[: len(ops) // 2], "nothing is reused, so it is split in half"
    variable = ops[k].result
    return cone(
        ops, [variable]
    ), f"split at {variable.name or 'a value'}, which is used {count} times"


def cut(segment: Segment) -> tuple[Segment, Segment]:
    """A segment of two operations or more, in two, at its most-referenced variable."""
    first, why = _first_part(segment.ops)
    taken = set(first)
    rest = [op for op in segment.ops if op not in taken]
    return Segment(first, f"the config cuts it: {why}"), segment._replace(ops=rest)


def _merged(parts: Iterator[Segment], limit: int) -> Iterator[Segment]:
    current = next(parts, None)
    if current is None:
        return
    for part in parts:
        joined = current.ops + part.ops
        if expression_size(joined) <= limit:
            current = Segment(joined, part.boundary)
        else:
            yield current
            current = part
    yield current
