"""The time of straight-line code in XLA and as a kernel, from its traffic to memory."""

import math
from collections.abc import Sequence

from workbench import devices
from workbench.compiler.analysis.dense import is_end, is_large
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.kernel import regions
from workbench.compiler.backends.kernel.arrays import Arrays
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.decompose import decomposed
from workbench.compiler.backends.kernel.plan import Plan
from workbench.compiler.backends.kernel.prepare import prepared
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.kernel.views import ViewBuilder
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.cost.target import NANOSECOND, Target
from workbench.compiler.ir.dataflow import free_values, inputs_of
from workbench.compiler.ir.nodes import Op, Region, Value, kind_of
from workbench.compiler.ir.ops.kept import CONVOLUTION
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.lowering.options.base import width_of
from workbench.compiler.passes.lowering.options.tiles import Tiles, in_memory

#: The time of a byte that every chunk goes over, against that of one which is streamed once.
_CACHED, _UNCACHED = 0.1, 2
#: The seconds that generating an operation takes, and a product or a reduction on top.
_PER_OPERATION, _PER_END = 0.001, 0.013
#: The seconds that XLA takes to compile each of its own kernels.
_PER_FUSION = 0.0025
#: The seconds that XLA takes to start each product of a stack.
_PER_PRODUCT = 20 * NANOSECOND
#: A first call may be so many seconds longer than JAX's. More must be won back in so many calls.
_UNNOTICED, _CALLS = 1, 500
#: XLA's speed grows about as this power of the number of cores.
_SCALING = 0.7


def alone(ops: Sequence[Op], results: Sequence[Value]) -> Region:
    return decomposed(Region(inputs_of(ops), list(ops), list(results)))


def stacked(op: Op) -> int:
    """How many products it is."""
    axes = op.params["dims"][1][0] if op.kind == "dot" else ()
    return max(math.prod(op.args[0].shape[k] for k in axes), 1)


def _read_by_ends(region: Region) -> list[Value]:
    return [in_memory(x) for op in region.ops if not op.regions and is_end(op) for x in op.args]


def _traffic_in_xla(region: Region) -> int:
    """The bytes that go through memory, if only cheap work is fused, and none into a reduction."""
    stored = estimate.kernel_results([op for op in region.ops if not op.regions], region.results)
    return sum(x.type.nbytes for x in (*stored, *_read_by_ends(region)))


def _traffic_in_kernel(region: Region, schedule: Schedule) -> int:
    """Those outside any chunks, by the kernel's own plan of fusion. `region` is spent."""
    read, chunked = (
        _read_by_ends(region),
        {x for op in region.ops if op.regions for x in op.results},
    )
    stored = set(Plan(Arrays(ViewBuilder(), schedule), prepared(region)).stored)
    loaded = (x for x in read if x in stored or x.op is None)
    return sum(x.type.nbytes for x in (*(stored - chunked), *loaded))


def _library_seconds(op: Op, on: Target) -> float:
    """XLA takes a stack's products one by one, and copies a convolution's windows in a thread."""
    if op.kind == "dot":
        return stacked(op) * _PER_PRODUCT
    if kind_of(op) != CONVOLUTION:
        return 0
    features = op.result.shape[op.params["dimension_numbers"].out_spec[1]]
    groups = op.params["feature_group_count"] * op.params["batch_group_count"]
    copied = definition(op).units(op) * groups / features * op.result.dtype.itemsize
    return float(copied * on.byte) + on.hand_over


def _held(region: Region) -> int:
    """The bytes of the largest array on the way that a product or a reduction reads or makes."""
    inner = (in_memory(x) for op in region.ops if is_end(op) for x in (*op.args, *op.results))
    return max((x.type.nbytes for x in inner if x.op and x not in region.results), default=0)


def _chunk_seconds(op: Chunks, on: Target) -> float:
    """Its operands and results go through memory, and every chunk goes over what is shared."""
    whole = list(map(in_memory, free_values(op.body)))
    shared = sum(x.type.nbytes for x in (*whole, *op.totals.values()))
    rate = on.byte * (_UNCACHED if shared > 2 * on.cached_bytes else _CACHED)
    moved = sum(x.type.nbytes for x in (*{*map(in_memory, op.args), *whole}, *op.results))
    return moved * on.byte + op.count * shared * rate


def _idleness(op: Chunks) -> float:
    """How many times longer it takes for want of chunks, beside XLA on more than two cores."""
    cores = max(devices.cores(), 2)
    share = (cores / 2) ** _SCALING / (min(cores, max(op.runs, 2)) / 2)
    return max(share, 1) if op.chunking.is_threaded else 1


def _compiling(region: Region) -> float:
    """What each call pays if generating the kernel takes longer than XLA's compiling would."""
    seconds = len(region.ops) * _PER_OPERATION + sum(map(is_end, region.ops)) * _PER_END
    seconds -= len(estimate.kernel_results(region.ops)) * _PER_FUSION
    return max(seconds - _UNNOTICED, 0) / _CALLS


def estimates(seed: Op, parts: regions.Partition, on: Target) -> dict[bool, Estimate]:
    """Both do the same arithmetic. XLA's other work counts too, so that a kernel must matter."""
    region = alone(parts.inside, parts.outputs)
    assert isinstance(on.machine, Machine)
    work, old = estimate.work(region.ops, on.in_kernels), _traffic_in_xla(region) * on.byte
    old += sum(_library_seconds(op, on) for op in parts.inside)
    old += len(estimate.kernel_results(region.ops)) * on.launch
    held, price = _held(region), _compiling(region)
    width = width_of(region, on.machine)
    region = Tiles(seed, width, on, None)(region)
    chunks, still_held = [op for op in region.ops if isinstance(op, Chunks)], _held(region)
    new = work + sum(_chunk_seconds(op, on) for op in chunks)
    new += _traffic_in_kernel(region, Schedule(width, on.machine.registers, 1, True)) * on.byte
    new = new * max(map(_idleness, chunks), default=1) + price
    rest = estimate.work(
        [op for op in (*parts.before, *parts.after) if is_large(op)], on.in_kernels
    )
    new += on.hand_over * bool(rest)
    return {False: Estimate(work + old + rest, held), True: Estimate(new + rest, still_held)}
