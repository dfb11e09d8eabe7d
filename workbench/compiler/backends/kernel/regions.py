"""Which operations around a loop go into its kernel: as many as can, so that tapes stay inside."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.ir.dataflow import inputs_of, operands
from workbench.compiler.ir.nodes import Op, Region, Value


class Partition(NamedTuple):
    before: list[Op]
    inside: list[Op]
    after: list[Op]
    #: The results of `inside` that are used after it.
    outputs: list[Value]

    @property
    def region(self) -> Region:
        return Region(inputs_of(self.inside), self.inside, self.outputs)


def around(
    seed: Op,
    ops: Sequence[Op],
    results: Sequence[Value],
    fits: Callable[[Op], bool],
    shared: Collection[Value] = (),
) -> Partition:
    """The other readers of the `shared` operands join it too, so that one pass serves them all.

    What only moves elements may be both before and inside, since inside it costs nothing.
    """
    made, waiting = set(seed.results), set[Value]()
    before, inside, after = list[Op](), {seed}, list[Op]()
    for op in ops:
        reads = operands(op)
        if op is seed:
            continue
        if not waiting.isdisjoint(reads) or (op.has_effects and after):
            is_later = True
        elif made.isdisjoint(reads) and not (any(x in shared for x in reads) and fits(op)):
            before.append(op)
            continue
        else:
            is_later = not fits(op)
        (after.append if is_later else inside.add)(op)
        (waiting if is_later else made).update(op.results)
    outside = {*results, *(x for op in after for x in operands(op))}
    outputs = [x for op in ops if op in inside for x in op.results if x in outside]
    needed = {x for op in inside for x in operands(op)}
    for op in reversed(before):
        is_shared = not outside.isdisjoint(op.results)
        if not needed.isdisjoint(op.results) and (op.kind in AFFINE or not is_shared) and fits(op):
            inside.add(op)
            needed.update(operands(op))
        if is_shared or op not in inside:
            outside.update(operands(op))
    kept = [op for op in before if op not in inside or not outside.isdisjoint(op.results)]
    return Partition(kept, [op for op in ops if op in inside], after, outputs)


def size_of(ops: Sequence[Op]) -> int:
    return sum(1 for _ in Region([], list(ops), []).walk())
