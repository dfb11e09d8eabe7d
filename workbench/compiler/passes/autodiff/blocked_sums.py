"""Long sums as one loop over blocks, with a vector of running totals.

On a CPU, XLA gives each sum a kernel of its own, and hands it to other threads. For arrays that fit
the cache, one fused loop that takes several sums in a pass is a few times quicker.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from workbench.compiler.calculus.rules import rule
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate, Sweep
from workbench.compiler.cost.kernels import has_large_arrays
from workbench.compiler.cost.target import Target
from workbench.compiler.ir.builder import Builder, Env, rewritten
from workbench.compiler.ir.dataflow import cone, dependents, inputs_of
from workbench.compiler.ir.nodes import Loop, Op, Region, Spliced, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import is_elementwise, is_slow
from workbench.compiler.rewrite import Context, Pass, switch

SUM_IN_LANES = switch(
    "sum_in_lanes", "value", "Take long sums together, in one loop over blocks.", "tiling"
)
IN_LANES = rule("sum-in-lanes", "sums in lanes", "Σ x[j] = Σ[l < k] Σ[i] x[k·i + l]")

_LANES = 32
#: A running float32 total of more terms loses digits.
_MOST_BLOCKS = 1024
_FEWEST = 128
_MOST_OPERATIONS = 24
#: XLA shares a kernel that reads this much among its threads.
_SHARED_BYTES = 2**17


@dataclass
class _Group:
    """Sums over arrays of one shape, all of whose inputs are there before the first of them."""

    position: int
    sums: list[Op] = field(default_factory=list)
    terms: dict[Op, None] = field(default_factory=dict)


def _terms(total: Op) -> list[Op]:
    """The cheap elementwise work behind a sum, which the loop does itself, last first."""
    (x,) = total.args
    found: list[Op] = []
    work = [x]
    while work and len(found) < _MOST_OPERATIONS:
        op = work.pop(0).op
        if op is None or op in found or not is_elementwise(op) or is_slow(op):
            continue
        if op.result.shape == x.shape and all(arg.shape in (x.shape, ()) for arg in op.args):
            found.append(op)
            work += op.args
    return found


def _estimates(total: Op, terms: list[Op], on: Target) -> dict[bool, Estimate]:
    """As a kernel of its own, which two threads share; and as a loop in the calling thread."""
    (x,), lanes = total.args, _lanes(total.args[0])
    seconds = estimate.work([*terms, total], on) + x.type.nbytes * on.byte / 2
    block = Value(x.type.with_shape((lanes,)))
    sweep = Sweep(x.size // lanes, seconds * lanes / x.size, [block] * 2, [], terms)
    doubt = None if sweep.is_one_kernel(on) else "its loop would not be one kernel"
    # A smaller one is handed over only with the whole call, as it still is if other kernels remain.
    arrays = [v for v in inputs_of([*terms[::-1], total]) if v.shape]
    is_alone = bool(arrays) and all(v.op is None for v in arrays)
    hand_over = on.hand_over * (is_alone or x.type.nbytes >= _SHARED_BYTES)
    return {
        False: Estimate(on.launch + hand_over + seconds / 2),
        True: Estimate(sweep.seconds(on), doubt=doubt),
    }


def _groups(region: Region, excluded: Collection[Value], context: Context) -> list[_Group]:
    positions = {x: k for k, op in enumerate(region.ops) for x in op.results}
    groups: list[_Group] = []
    for k, op in enumerate(region.ops):
        if op.kind != "sum" or op.result.shape or op.result in excluded:
            continue
        (x,) = op.args
        if x.size < _FEWEST or not x.type.is_float:
            continue
        site, terms = fingerprint("sum", [op]), _terms(op)
        estimates = _estimates(op, terms, context.target)
        if context.is_one_kernel:
            estimates[True] = estimates[True]._replace(doubt="a kernel of ours adds in lanes")
        if not context.choose(SUM_IN_LANES, site, estimates, op):
            continue
        context.rewrote(IN_LANES, op, f"a sum of {x.size} terms", "a loop over blocks", site=site)
        ready = max((positions.get(v, -1) for v in inputs_of([*terms[::-1], op])), default=-1)
        fitting = (g for g in groups if g.position > ready and g.sums[0].args[0].type == x.type)
        if (group := next(fitting, None)) is None:
            groups.append(group := _Group(k))
        group.sums.append(op)
        group.terms |= dict.fromkeys(terms)
    return groups


def _lanes(terms: Value) -> int:
    """A number that divides the length, if one is near: a remainder costs a copy of the rest."""
    least = _LANES if terms.dtype == "float64" else max(_LANES, -(-terms.size // _MOST_BLOCKS))
    near = sorted(range(least, 2 * least + 1), key=lambda n: n % 8 != 0)
    return next((n for n in near if terms.size % n == 0), least)


def _summed(b: Builder, group: _Group, ops: list[Op], env: Env) -> list[Value]:
    wanted = [op.args[0] for op in group.sums]
    ops = cone([op for op in ops if op in group.terms], wanted)
    size, inputs = wanted[0].size, dict.fromkeys(x for op in ops for x in op.args)
    made = {op.result for op in ops}
    given = {x: env.get(x, x) for x in (*inputs, *wanted) if x not in made}
    flat = {x: b.reshape(own, (size,)) for x, own in given.items() if x.shape}
    lanes = _lanes(wanted[0])
    count = size // lanes

    def terms(b: Builder, parts: Env, length: int) -> list[Value]:
        found = b.copy(ops, given | parts)
        return [b.broadcast(found[x], (length,)) for x in wanted]

    inner, block = b.nested(), wanted[0].type.with_shape((lanes,))
    entries = [Value(block, name="totals") for _ in wanted]
    rows = {x: Value(x.type.with_shape((lanes,)), name=x.name) for x in flat}
    nexts = [
        inner.emit("add", *pair) for pair in zip(entries, terms(inner, rows, lanes), strict=True)
    ]
    blocks = [b.reshape(b.rows(x, 0, count * lanes), (count, lanes)) for x in flat.values()]
    loop = Loop(
        args=[*(b.full(block, 0) for _ in wanted), *blocks],
        results=[Value(block) for _ in wanted],
        regions=[inner.finish([*entries, *rows.values()], nexts)],
        carried=len(wanted),
        length=count,
        is_settled=True,
    )
    totals = b.append(loop)
    if rest := size - count * lanes:
        tails = terms(b, {x: b.rows(own, size - rest, size) for x, own in flat.items()}, rest)
        totals = [b.emit("concat", *pair, axis=0) for pair in zip(totals, tails, strict=True)]
    return [b.emit("sum", total, axes=(0,)) for total in totals]


def _in_lanes(region: Region, excluded: Collection[Value], context: Context) -> Region | None:
    if not (groups := {group.position: group for group in _groups(region, excluded, context)}):
        return None
    b, env = Builder(), Env({param: param.fresh() for param in region.params})
    for k, op in enumerate(region.ops):
        if group := groups.get(k):
            b.source = op.source
            totals = _summed(b, group, region.ops, env)
            for old, new in zip(group.sums, totals, strict=True):
                env[old.result] = new
                new.adopt_name(old.result.name)
        elif not (op.results and op.results[0] in env):
            b.copy([op], env)
    return b.finish([env[x] for x in region.params], region.results, env)


def _run(region: Region, context: Context) -> Region | None:
    """Only sums that JAX will not differentiate qualify: a loop's transpose would be slow."""
    if not any(op.kind == "sum" and op.args[0].size >= _FEWEST for op in region.walk()):
        return None
    loops = (op for op in region.walk() if isinstance(op, Loop) and not op.is_fallback)
    has_kernels = any(context.target_for(loop).is_kernel for loop in loops)
    has_kernels |= context.fuses_arrays and has_large_arrays(region)
    if has_kernels and not context.settings.decides(SUM_IN_LANES.name):
        # The sums will be taken in those kernels.
        return None
    changed = _in_lanes(region, {x for op in region.ops for x in op.results if x.active}, context)
    region = changed or rewritten(region)
    for op in region.ops:
        if isinstance(op, Spliced) and op.kind == "segment":
            derivative = op.regions[1]
            linear = dependents(derivative.ops, derivative.params[len(op.args) :])
            if new := _in_lanes(derivative, linear, context):
                op.regions[1], changed = pruned(new), region
    return changed


BLOCKED_SUMS = Pass(
    "lanes",
    "Takes long sums in one fused loop, with a vector of running totals.",
    _run,
    (SUM_IN_LANES,),
    is_phi_calculus=False,
)
