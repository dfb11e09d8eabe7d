"""Cutting a batch into chunks, each of which runs all its loops before the next one starts.

A chunk's tape is then small enough to stay in the cache between its forward and reverse loops. Sums
across the batch are taken for each chunk and added afterwards in a fixed order, so the number of
threads changes no bit of a result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.compiler.analysis.batches import Batch, Batches
from workbench.compiler.backends.kernel.editing import made, with_operands
from workbench.compiler.backends.kernel.reductions import running_dtype, with_size
from workbench.compiler.backends.kernel.schedule import Chunking
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.dataflow import cone, dependents, operands
from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Op, Region, Type, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition, linear_operands

_LARGE_TAPE = 2**23
#: The chunks' copies of a result may take so many bytes, or else be so many.
_LARGEST_COPIES, _FEWEST_COPIES = 2**24, 2

#: From a chunk's body and its batch axes, to what runs in its place and the axes in the lanes.
Finish = Callable[[Region, dict[Value, int]], tuple[Region, dict[Value, int]]]


@dataclass(eq=False, kw_only=True)
class Chunks(Op):
    """Runs its body for each chunk, on the chunk's number and its part of each operand.

    A result with a batch axis is joined along that. Any other is stacked, with a row for each run
    of chunks.
    """

    kind: str = "chunks"
    size: int
    chunking: Chunking
    #: The batch axis of each value inside that has one.
    axes: dict[Value, int]
    #: The axis in the lanes, for the values in or around the body whose layout is not natural.
    lanes: dict[Value, int]
    #: By a result's position, the parameter that has it from the chunk before, or else zeros.
    totals: dict[int, Value]

    @property
    def body(self) -> Region:
        return self.regions[0]

    @property
    def count(self) -> int:
        return -(-self.size // self.chunking.members)

    @property
    def runs(self) -> int:
        return -(-self.count // self.chunking.run)


def chunked(
    region: Region,
    choose: Callable[[Loop, Batch], Chunking | None],
    copies: float = _LARGEST_COPIES,
) -> Region:
    """`choose` is asked about each batch that runs through one of the outermost loops.

    Its chunks are made larger if their `copies` of the results would take more bytes.
    """
    region, done = _with_tapes_inside(with_operands(region, _unshared)), set[Op]()
    while loop := next((x for x in region.ops if isinstance(x, Loop) and x not in done), None):
        done.add(loop)
        batch = Batches(region.ops).around(loop)
        is_closed = batch and batch.private.isdisjoint(_exported(batch, region))
        chunking = choose(loop, batch) if batch and is_closed else None
        if batch and chunking and (chunking := _within(copies, chunking, batch, region)):
            region = Cutter(batch, chunking).applied_to(region)
    return region


def _exported(batch: Batch, region: Region) -> list[Value]:
    """The results of a batch's operations that the rest of the region needs."""
    inside = set(batch.ops)
    rest = (op for op in region.ops if op not in inside)
    needed = {*region.results, *(x for op in rest for x in operands(op))}
    return [x for op in batch.ops for x in op.results if x in needed]


def _within(copies: float, chunking: Chunking, batch: Batch, region: Region) -> Chunking | None:
    """With fewer chunks if need be, since each has its own copy of a result with no batch axis."""
    each = sum(x.type.nbytes for x in _exported(batch, region) if x not in batch.axes)
    most, members = max(_FEWEST_COPIES, np.floor(copies / max(each, 1))), chunking.members
    while members * most < batch.size:
        members *= 2
    return replace(chunking, members=members) if members <= batch.size else None


def _with_tapes_inside(region: Region) -> Region:
    """Where a reverse loop must wait for a sum over the whole batch, its forward loop runs again.

    That is quicker than a tape of the whole batch, which would go through main memory.
    """
    batches = Batches(region.ops)
    loops = [op for op in region.ops if isinstance(op, Loop)]
    for reader in loops[::-1]:
        tape = [x for x, _ in reader.reads if isinstance(x.op, Loop)]
        writer = tape[0].op if sum(x.type.nbytes for x in tape) > _LARGE_TAPE else None
        if not isinstance(writer, Loop) or not (batch := batches.around(writer)):
            continue
        if reader not in batch.ops and (own := batches.around(reader)) and own.size == batch.size:
            b, place = Builder(verbatim=True), region.ops.index(reader)
            again = b.copy(cone(batch.ops, tape), {})
            reader.args = [again.get(x, x) for x in reader.args]
            ops = [*region.ops[:place], *b.ops, *region.ops[place:]]
            return pruned(Region(region.params, ops, region.results))
    return region


def _unshared(ops: list[Op], x: Value) -> Value:
    """One array of zeros may start both a batch's state and a weight's gradient of its shape."""
    op = x.made_by("broadcast")
    if x.shape and (number := uniform(x)) is not None:
        return made(ops, "broadcast", [constant(number)], x.type, shape=x.shape)
    is_scalar = op is not None and not op.args[0].shape
    return made(ops, "broadcast", op.args, x.type, shape=x.shape) if op and is_scalar else x


class Cutter:
    def __init__(self, batch: Batch, chunking: Chunking) -> None:
        self._batch, self._chunking = batch, chunking
        self._number = Value(Type((), np.dtype(np.int64)))
        self._env: dict[Value, Value] = {}
        self._axes: dict[Value, int] = {}
        self._inputs: list[Value] = []
        self._ops: list[Op] = []
        members, flag = chunking.members, Type((), BOOL)
        last, self._repeated = divmod(batch.size - 1, members)[0], -batch.size % members
        self._is_first = made(self._ops, "eq", [self._number, constant(np.int64(0))], flag)
        is_whole = made(self._ops, "lt", [self._number, constant(np.int64(last))], flag)
        is_new = constant(np.arange(members) >= self._repeated)
        self._is_new = made(self._ops, "or", [is_whole, is_new], is_new.type)
        self._axes[self._is_new] = 0

    def applied_to(self, region: Region, finish: Finish = lambda body, _: (body, {})) -> Region:
        batch, inside, chunking = self._batch, set(self._batch.ops), self._chunking
        results = [x for op in batch.ops for x in op.results]
        rest, after = [op for op in region.ops if op not in inside], dependents(region.ops, results)
        exported, ops = _exported(batch, region), self._copied(batch.ops, self._ops)
        params = [self._number, *(self._env[x] for x in self._inputs)]
        body, lanes = finish(Region(params, ops, [self._env[x] for x in exported]), self._axes)
        summed = [k for k, x in enumerate(exported) if x in batch.partial and chunking.run > 1]
        totals = {k: self._accumulated(body, k, lanes) for k in summed}
        runs, later = -(-batch.size // (chunking.members * chunking.run)), list[Op]()
        chunks = Chunks(
            args=self._inputs,
            results=[
                x if x in batch.axes else self._joined(later, x, own.type, runs)
                for x, own in zip(exported, body.results, strict=True)
            ],
            regions=[body],
            size=batch.size,
            chunking=chunking,
            axes=self._axes,
            lanes=self._axes if chunking.lanes else lanes,
            totals=totals,
        )
        earlier = [op for op in rest if after.isdisjoint(op.results)]
        later += [op for op in rest if not after.isdisjoint(op.results)]
        return Region(region.params, [*earlier, chunks, *later], region.results)

    def _accumulated(self, body: Region, position: int, lanes: dict[Value, int]) -> Value:
        """Add a result of `body` to a new parameter, which is returned."""
        term = given = body.results[position]
        if (dtype := running_dtype(term, self._chunking.run)) != term.dtype:
            term = made(body.ops, "convert", [term], Type(term.shape, dtype), dtype=dtype)
        body.params.append(total := Value(term.type))
        body.results[position] = made(body.ops, "add", [total, term], term.type)
        if given in lanes:
            lanes |= dict.fromkeys((term, total, body.results[position]), lanes[given])
        return total

    def _joined(self, ops: list[Op], x: Value, row: Type, count: int) -> Value:
        """The stack of every run's `x`. The operations that give the true one go in `ops`."""
        stack, rank = Value(row.with_shape((count, *x.shape))), len(x.shape) + 1
        if x not in self._batch.partial:
            type = x.type.with_shape((1, *x.shape))
            box = {"starts": (0,) * rank, "limits": type.shape, "strides": (1,) * rank}
            first = made(ops, "slice", [stack], type, **box)
            ops.append(Op(kind="reshape", args=[first], results=[x], params={"shape": x.shape}))
        elif row == x.type:
            ops.append(Op(kind="sum", args=[stack], results=[x], params={"axes": (0,)}))
        else:
            total = made(ops, "sum", [stack], row, axes=(0,))
            ops.append(Op(kind="convert", args=[total], results=[x], params={"dtype": x.dtype}))
        return stack

    def _define(self, x: Value) -> Value:
        axis = self._batch.axes.get(x)
        shape = x.shape if axis is None else with_size(x.shape, axis, self._chunking.members)
        new = self._env[x] = Value(x.type.with_shape(shape), name=x.name)
        self._axes |= {} if axis is None else {new: axis}
        return new

    def _use(self, x: Value) -> Value:
        if x in self._env or x not in self._batch.axes:
            return self._env.get(x, x)
        self._inputs.append(x)
        return self._define(x)

    def _kept_if(self, ops: list[Op], flag: Value, x: Value) -> Value:
        kept = made(ops, "select", [flag, x, constant(0, x.dtype)], x.type)
        self._axes |= {kept: self._axes[x]} if x in self._axes else {}
        return kept

    def _share(self, ops: list[Op], x: Value, whole: Value) -> Value:
        """`x` as a term of `whole`. What every chunk has in full counts in the first alone."""
        is_full = whole in self._batch.partial and x not in self._batch.partial and uniform(x) != 0
        return self._kept_if(ops, self._is_first, self._use(x)) if is_full else self._use(x)

    def _counted_once(self, ops: list[Op], x: Value) -> Value:
        """With zeros for the members that the chunk before has too."""
        if not self._repeated or x not in self._axes:
            return x
        shape = with_size((1,) * len(x.shape), self._axes[x], self._chunking.members)
        flag = made(ops, "reshape", [self._is_new], Type(shape, BOOL))
        self._axes[flag] = self._axes[x]
        return self._kept_if(ops, flag, x)

    def _operands(self, ops: list[Op], op: Op) -> list[Value]:
        batch, args = self._batch, list(map(self._use, op.args))
        if isinstance(op, Loop):
            args[: op.carried] = [self._share(ops, c.init, c.entry) for c in op.carries]
        elif not op.regions and op.results[0] in batch.partial:
            for k in linear_operands(op):
                if op.args[k] not in batch.axes:
                    args[k] = self._share(ops, op.args[k], op.result)
            for k in (*linear_operands(op), *definition(op).scales):
                args[k] = self._counted_once(ops, args[k])
        return args

    def _region(self, op: Op, region: Region) -> Region:
        params = list(map(self._define, region.params))
        ops = self._copied(region.ops, [])
        assert isinstance(op, Loop | Branch)
        pairs = zip(region.results, op.results, strict=True)
        return Region(params, ops, [self._share(ops, x, whole) for x, whole in pairs])

    def _copied(self, old: Sequence[Op], ops: list[Op]) -> list[Op]:
        for op in old:
            args = self._operands(ops, op)
            regions = [self._region(op, region) for region in op.regions]
            results = list(map(self._define, op.results))
            ops.append(replace(op, args=args, regions=regions, results=results))
        return ops
