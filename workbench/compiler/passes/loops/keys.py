"""A random key that is split in each iteration gets a loop of its own.

Its splits depend on nothing else. With them known, each iteration's draws can be made ahead, and a
loop that carried only the key from iteration to iteration is a map or a sum.
"""

from functools import partial

import jax

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost.estimate import LITTLE_MEMORY
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import cone, inputs_of
from workbench.compiler.ir.nodes import Carry, Loop, Op, Opaque, Region, Value
from workbench.compiler.passes.loops.transforms.building import LoopBuilder, each_loop
from workbench.compiler.rewrite import Context, Pass, switch

KEYS_FIRST = switch("keys_first", "loop", "Split its random keys in a loop of their own.")
SPLIT_AHEAD = rule("keys", "random keys", "keys that depend only on the last are split beforehand")


def _splits(ops: list[Op]) -> bool:
    inside = (op for op in Region([], ops, []).walk() if isinstance(op, Opaque))
    return any(op.primitive in ("random_split", "random_fold_in") for op in inside)


def _keys(loop: Loop) -> list[Carry]:
    state = State(loop)
    own = (c for c in loop.carries if not c.entry.active and state.sources(c.next) == [c])
    return [carry for carry in own if _splits(cone(loop.body.ops, [carry.next]))]


def _as_data(b: Builder, x: Value) -> Value:
    """The rules for loops work on rows of numbers."""
    is_key = jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)
    return trace_into(b, lambda key: [jax.random.key_data(key)], [x])[0] if is_key else x


def _as(b: Builder, data: Value, like: Value) -> Value:
    """A loop is open only if it splits keys of this kind."""
    if data.type == like.type:
        return data
    return trace_into(b, lambda x: [jax.random.wrap_key_data(x, impl="threefry2x32")], [data])[0]


def _split_ahead(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if (loop.length or 0) < 2 or not _splits(loop.body.ops) or not (keys := _keys(loop)):
        return None
    others = [carry for carry in loop.carries if carry not in keys]
    wanted = [*(carry.next for carry in others), *(row for _, row in loop.writes)]
    chain = cone(loop.body.ops, [carry.next for carry in keys])
    known = {*(carry.entry for carry in keys), *(x for op in chain for x in op.results)}
    if not (rest := cone(loop.body.ops, wanted, stop=known)):
        return None
    handed = [x for x in inputs_of(rest, wanted) if x in known]
    nbytes = (loop.length or 0) * sum(x.type.nbytes for x in handed)
    too_many = f"its keys would take {nbytes / 2**20:,.0f} MiB" if nbytes > LITTLE_MEMORY else None
    if not context.approve(KEYS_FIRST, loop, too_many):
        return None

    first = LoopBuilder(b, loop)
    first.keep(keys)
    nexts = first.compute([carry.next for carry in keys])
    rows = [_as_data(first.body, x) for x in first.compute(handed)]
    lasts, stacks = first.finish(nexts, rows, site="", is_settled=True)

    second = LoopBuilder(b, loop)
    second.keep(others)
    for x, stack in zip(handed, stacks, strict=True):
        second.env[x] = _as(second.body, second.read(stack, x.name), x)
    results = second.compute(wanted)
    exits, arrays = second.finish(results[: len(others)], results[len(others) :])
    context.did(loop, "its random keys are split first, in a loop of their own")
    context.rewrote(SPLIT_AHEAD, loop, "a key that each iteration splits", "an array of keys")
    found = dict(zip([*keys, *others], [*lasts, *exits], strict=True))
    return [*map(found.__getitem__, loop.carries), *arrays]


KEYS = Pass(
    "keys",
    "Splits a loop's random keys before it, so that its draws can be made at once.",
    lambda region, context: each_loop(region, partial(_split_ahead, context)),
    (KEYS_FIRST,),
)
