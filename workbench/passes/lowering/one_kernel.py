"""Asking XLA's CPU back end to compile a loop into one kernel.

Some releases do so unasked only for the smallest bodies, and run any other one operation at a time,
which is 20 to 40 times slower. The request is not a supported one. The emitter that serves it fails
on whatever XLA hands to a library or splits over threads, so no loop that might hold such is asked.
"""

import math
import re
from dataclasses import replace
from functools import partial

import jax

from workbench.cost import estimate
from workbench.driver import Context, Pass, switch
from workbench.driver.records import IS_ONE_KERNEL
from workbench.ir.builder import Builder
from workbench.ir.nodes import Loop, Op, Opaque, Region, Value
from workbench.ir.table import UNKNOWN, definition
from workbench.loops.building import each_loop

ONE_KERNEL = switch("one_kernel", "loop", "Compile the loop into one CPU kernel.", "fusion", 4)

#: What a primitive that has no entry in the table may be lowered to.
_PLAIN = frozenset(
    """add and bitcast_convert broadcast_in_dim compare concatenate constant convert
    dynamic_slice dynamic_update_slice iota maximum minimum multiply not or popcnt reduce reshape
    return select shift_left shift_right_arithmetic shift_right_logical slice subtract while
    xor abs clamp divide floor gather negate next_after pad remainder sign""".split()
)


def _are_plain(ops: list[Opaque]) -> bool:
    def every(operands: list[list[jax.Array]]) -> object:
        return [op.apply(*own) for op, own in zip(ops, operands, strict=True)]

    if any(x.dtype is None for op in ops for x in op.args):
        return False
    shapes = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.args] for op in ops]
    text = jax.jit(every).lower(shapes).as_text()
    # XLA makes an update of a scatter that has one vector of indices.
    allowed = _PLAIN if re.search("scatter<[^>]*index_vector_dim", text) else _PLAIN | {"scatter"}
    return set(re.findall(r"\b(?:stablehlo|chlo)\.(\w+)", text)) <= allowed


def _is_unknown(op: Op) -> bool:
    return isinstance(op, Opaque) and definition(op) is UNKNOWN


def _obstacle(loop: Loop, context: Context) -> str | None:
    inside = list(loop.body.walk())
    if context.settings.decides("fuse", "dot_form", "partitions", "library_fusions"):
        return "the config sets how XLA fuses or splits its kernels"
    if any(estimate.ends_kernel(op) for op in inside if not _is_unknown(op)):
        return "it calls a library"
    if estimate.widest_kernel(loop.body.ops) >= context.target.facts["forced_work"]:
        return "XLA might split a trip's work over threads"
    unknown = {op.identity: op for op in inside if isinstance(op, Opaque) and _is_unknown(op)}
    return None if not unknown or _are_plain([*unknown.values()]) else "it calls a library"


def _forced(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if loop.length in (0, 1) or loop.block:
        return None
    if obstacle := _obstacle(loop, context):
        context.decline(ONE_KERNEL, loop, obstacle)
        return None
    fits = 2 * sum(c.init.type.nbytes for c in loop.carries) <= context.settings.memory_limit
    if not context.approve(ONE_KERNEL, loop, None if fits else "it would copy too large a state"):
        return None
    context.did(loop, IS_ONE_KERNEL)
    return b.append(replace(loop, one_kernel=True))


def _run(region: Region, context: Context) -> Region | None:
    facts = context.target.facts
    if facts["kernel_bytes"] == math.inf or not facts["forced_work"]:
        return None
    return each_loop(region, partial(_forced, context), outermost_first=True)


KERNELS = Pass("kernels", "Compiles loops into one kernel.", _run, (ONE_KERNEL,))
