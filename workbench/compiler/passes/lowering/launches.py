"""A region as launches of CUDA kernels, with XLA's own operations between them.

A thread runs the loops of one member of a batch, forward and back, and a loop with no batch gets
one thread. No thread waits for another, so a sum across the batch is XLA's, over a row from each.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from workbench.compiler.analysis.batches import Batch
from workbench.compiler.backends.call import KernelCall, Plan
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.cuda.kernel import threads_of
from workbench.compiler.backends.kernel import pairs
from workbench.compiler.backends.kernel.chunks import chunked
from workbench.compiler.backends.kernel.decompose import decomposed, is_for_xla_too
from workbench.compiler.backends.kernel.reductions import LONGEST_FLOAT32_SUM
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.backends.kernel.tiling import instructions
from workbench.compiler.ir.dataflow import inputs_of
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region, Type, Value
from workbench.compiler.passes.lowering.options import scheduled
from workbench.compiler.rewrite import Context

#: About as many threads as a large card holds at once. It is not read from the card, so that the
#: order of a sum is the same on any.
_MOST_THREADS = 2**18
#: Unless there are so many threads, one takes longer for this many instructions in an iteration
#: than XLA does to launch the iteration's kernels.
_MANY_THREADS, _MOST_SERIAL = 4096, 20_000


def _per_thread(memory: int, loop: Loop, batch: Batch) -> Chunking:
    """Each thread takes several members in turn, if their tapes would not all fit in `memory`."""
    loops = (op for op in Region([], batch.ops, []).walk() if isinstance(op, Loop))
    held = {x for op in loops for x in op.results}
    held |= {x for op in batch.ops for x in op.results if x in batch.partial}
    each = sum(x.type.nbytes // (batch.size if x in batch.axes else 1) for x in held)
    threads = min(max(memory // max(each, 1), 1), _MOST_THREADS)
    return Chunking(1, 0, True, min(-(-batch.size // threads), LONGEST_FLOAT32_SUM))


def _cut(whole: Region, memory: int) -> Region:
    return chunked(decomposed(whole), partial(_per_thread, memory), copies=math.inf)


def _alone(op: Op) -> Region:
    return Region(inputs_of([op]), [op], list(op.results))


def _fits(op: Op) -> bool:
    """Whether XLA can hold its arrays, and it is not too much work for too few threads."""
    dtypes = {x.dtype for x in (*op.args, *inputs_of([op]), *op.results)}
    if any(jax.dtypes.canonicalize_dtype(x) != x for x in dtypes):
        return False
    if is_for_xla_too(op) or threads_of(own := _alone(op)) >= _MANY_THREADS:
        return True
    return sum(instructions(x) for x in own.walk() if not x.regions) <= _MOST_SERIAL


def launches(
    whole: Region, seed: Op, card: Card, context: Context, call: Callable[[KernelCall], Opaque]
) -> list[Op] | None:
    """The operations that give the results of `whole`; or None, if its work is too serial.

    `call` makes the operation for a kernel.
    """
    region = _cut(whole, memory := context.settings.memory_limit)
    if not all(map(_fits, region.ops)):
        return None

    def planned(position: int, own: Context) -> Plan:
        """A plan is spent when its code is generated, so each is made afresh."""
        return scheduled(_alone(_cut(whole, memory).ops[position]), seed, card, own)

    ops = list[Op]()
    given = [part for x in whole.params for part in _taken_apart(ops, x)]
    env = dict(zip(region.params, given, strict=True))
    for k, op in enumerate(region.ops):
        if not is_for_xla_too(op):
            op = call(KernelCall(_alone(op), partial(planned, k), context, card))
        ops.append(replace(op, args=[env.get(x, x) for x in op.args]))
    parts = (env.get(x, x) for x in region.results)
    return [*ops, *(_put_together(parts, x) for x in whole.results)]


def _opaque(name: str, apply: Callable[..., Any], args: list[Value], results: list[Value]) -> Op:
    return Opaque(args=args, results=results, primitive=name, apply=apply, identity=apply)


def _taken_apart(ops: list[Op], x: Value) -> list[Value]:
    if (types := pairs.part_types(x.type)) == [x.type]:
        return [x]
    parts = [Value(type) for type in types]
    if parts:
        ops.append(_opaque("taken_apart", partial(pairs.taken_apart, type=x.type), [x], parts))
    return parts


def _put_together(parts: Iterator[Value], x: Value) -> Op:
    args = [next(parts) for _ in pairs.part_types(x.type)]
    if [own.type for own in args] == [x.type]:
        return Op(kind="reshape", args=args, results=[x], params={"shape": x.shape})
    return _opaque("put_together", partial(_joined, x.type), args, [x])


def _joined(type: Type, *parts: Any) -> list[Any]:
    return [pairs.put_together(parts, type)]
