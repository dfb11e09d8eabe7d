"""Choosing how to differentiate a loop that has no closed form (rule C5)."""

from dataclasses import replace
from functools import partial

from workbench.calculus.forms import Iterated
from workbench.calculus.render import symbol
from workbench.calculus.rules import C5
from workbench.coarsening import cost
from workbench.coarsening.loops import notation
from workbench.coarsening.loops.draft import copy_of, is_open
from workbench.coarsening.loops.fallback import levels_for
from workbench.coarsening.loops.tangents import Seeds, seeds_of, with_tangents
from workbench.ir.analysis import operands
from workbench.ir.builder import Builder, rewritten
from workbench.ir.nodes import Loop, Op, Opaque, Region, Value
from workbench.ir.ops import linear_operands
from workbench.passes import Context, Decision, Pass
from workbench.runtime.checkpoints import radix_of

MODE: Decision[str] = Decision(
    "mode",
    "loop",
    ("tape", "tangents", "checkpoints"),
    "Differentiate a general loop from a tape, by carried tangents, or from checkpoints.",
    prior=2,
)

STORE: Decision[str] = Decision(
    "store",
    "loop",
    ("all", "costly", "state"),
    "What a tape holds of each trip. The rest is recomputed in the reverse sweep.",
    prior=2,
)

#: No more tangents are carried, whatever the config says: each is a copy of the body.
_MOST_DIRECTIONS = 64
#: The scalar operations, over all directions, that JAX 0.10 still fuses into one kernel.
_MOST_FUSED = 200


def _tape_bytes(loop: Loop) -> int:
    """About what reverse mode stores in one trip: as much as the nonlinear operations make."""
    total = 0
    for op in loop.body.ops:
        if isinstance(op, Loop) and not op.levels:
            total += cost.trips(op) * _tape_bytes(op)
        elif not linear_operands(op):
            total += sum(result.type.nbytes for result in op.results if result.active)
    return total


def _state_bytes(loop: Loop) -> int:
    return sum(carry.entry.type.nbytes for carry in loop.carries)


def _can_carry_tangents(loop: Loop, seeds: Seeds) -> bool:
    values = [*seeds.inputs, *loop.body.params, *loop.body.results, *operands(loop)]
    real = all(value.type.is_float for value in values if value.type.has_tangent)
    return real and 0 < seeds.directions <= _MOST_DIRECTIONS


def _tangents_pay(loop: Loop, seeds: Seeds, backend: str) -> bool:
    """Each tangent costs about as much as the reverse sweep, but the tape's traffic is saved."""
    ops = list(loop.body.walk())
    if any(op.regions or (op.kind == "dot" and cost.multiply_adds(op) > 256) for op in ops):
        return seeds.directions == 1 and not any(op.regions for op in ops)
    stacked = sum(row.size for _, row in loop.writes if row.active)
    if (
        seeds.directions * len(ops) > 4000
        or cost.trips(loop) < 64
        or seeds.directions * stacked > 2
    ):
        return False
    # An older XLA fuses only a small body, and tangents would grow one that fits into one that does
    # not. That costs a factor of 30.
    is_small = cost.is_scalar_code(ops) and seeds.directions * len(ops) <= _MOST_FUSED
    if backend == "cpu" and not cost.machine(backend).fuses_loops and not is_small:
        return False
    carried = sum(carry.entry.active for carry in loop.carries)
    return seeds.directions <= 2 or (seeds.are_few and seeds.directions * carried <= 12)


def _default(loop: Loop, seeds: Seeds, context: Context) -> str:
    fits = (
        loop.length is not None and loop.length * _tape_bytes(loop) <= context.settings.memory_limit
    )
    if _can_carry_tangents(loop, seeds) and (
        _tangents_pay(loop, seeds, context.backend) or (not fits and seeds.directions <= 8)
    ):
        return "tangents"
    return "tape" if fits else "checkpoints"


def _default_store(loop: Loop) -> str:
    """Writing a number to the tape and reading it back costs more than a few cheap operations."""
    ops = loop.body.ops
    if any(op.regions or (isinstance(op, Opaque) and not op.linear) for op in ops):
        return "all"
    if cost.is_scalar_code(ops):
        return "costly" if any(map(cost.is_transcendental, ops)) else "state"
    # Array work is recomputed only where it can be fused between matrix products.
    return "costly" if any(op.kind == "dot" for op in ops) else "all"


def _levels(loop: Loop, limit: int) -> int:
    """The fewest levels of checkpoints that fit, or else the most that still save memory."""
    fewest = levels_for(loop) if loop.length is None else 1
    sizes = {
        levels: levels * radix_of(loop.length, levels) * _state_bytes(loop)
        for levels in range(fewest, 17)
    }
    return next(
        (levels for levels, size in sizes.items() if size <= limit),
        min(sizes, key=sizes.__getitem__),
    )


def _reversible(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    """A while loop as written, with checkpoints. Its effects are left to a copy that runs once."""

    def silenced(b: Builder, op: Op) -> list[Value] | None:
        return [] if op.has_effects and not op.results and not op.regions else None

    quiet = replace(
        loop, results=[x.fresh() for x in loop.results], regions=[rewritten(loop.body, silenced)]
    )
    if quiet.has_effects:
        return None
    if loop.has_effects:
        b.copy([loop], {x: b.emit("stop_gradient", x) for x in operands(loop)})
    levels = _levels(loop, context.settings.memory_limit)
    context.did(loop, f"reverse mode recomputes it from {levels} levels of checkpoints")
    return copy_of(b, quiet, levels=levels)


def _settled(context: Context, b: Builder, op: Op) -> list[Value] | None:
    if not isinstance(op, Loop) or op.is_settled or not any(result.active for result in op.results):
        return None
    record = context.loop(op)
    record.closed = False
    if not is_open(op):
        record.reasons["close"] = "it has effects or a custom_vjp, so it runs as written"
    if not is_open(op) or not context.settings.phi_calculus:
        return _reversible(context, b, op) if op.length is None else None
    seeds = seeds_of(op, b.ops)
    modes = [m for m in MODE.choices if m != "tangents" or _can_carry_tangents(op, seeds)]
    mode = context.decide(MODE, op.site, _default(op, seeds, context), choices=modes, at=op)
    if mode == "tangents" and not _can_carry_tangents(op, seeds):
        record.reasons[MODE.name] = (
            f"{seeds.directions} tangents, or complex ones, cannot be carried"
        )
        mode = "tape"
    carries = [carry for carry in op.carries if carry.entry.active]
    if carries:
        start = notation.together([symbol(carry.init) for carry in carries])
        context.rewrote(
            C5, op, notation.recurrence(op, carries), Iterated(notation.count(op), start)
        )
    if mode == "tangents":
        context.did(op, f"{seeds.directions} tangents are carried beside its state, with no tape")
        return with_tangents(b, op, seeds, context)
    if mode == "checkpoints" or op.length is None:
        levels = _levels(op, context.settings.memory_limit)
        context.did(op, f"reverse mode recomputes it from {levels} levels of checkpoints")
        return copy_of(b, op, levels=levels)
    stores = context.decide(STORE, op.site, _default_store(op), at=op)
    context.did(op, "reverse mode keeps a tape of its coarsened body")
    return copy_of(b, op, stores=stores)


def _run(region: Region, context: Context) -> Region | None:
    if not any(isinstance(op, Loop) for op in region.walk()):
        return None
    return rewritten(region, partial(_settled, context))


GENERAL_LOOPS = Pass(
    "general loops",
    "Chooses how each remaining loop is differentiated.",
    _run,
    (MODE, STORE),
    is_phi_calculus=False,
)
