"""Which values are affine in some others, and what their linear part is."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import jax

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import uniform
from workbench.compiler.ir.dataflow import dependents, inputs_of, operands
from workbench.compiler.ir.emit import as_function
from workbench.compiler.ir.nodes import Carry, Loop, Op, Value
from workbench.compiler.ir.ops.kept import library_function
from workbench.compiler.ir.table import definition, is_elementwise, linear_operands, positions


def linear_in(op: Op, dependent: Collection[Value]) -> list[Value] | None:
    """If `op` is affine in the `dependent` values, what it scales or indexes them by."""
    if op.is_pinned or not any(result.type.is_float for result in op.results):
        return None
    if isinstance(op, Loop):
        others = [value for value in operands(op) if value not in dependent]
        return others if _is_affine_loop(op, dependent) else None
    if op.regions or len(op.results) != 1:
        return None
    used = {k for k, arg in enumerate(op.args) if arg in dependent}
    scales = positions(definition(op).scales, len(op.args))
    for group in (linear_operands(op), *((k,) for k in scales)):
        if used <= set(group):
            return [arg for k, arg in enumerate(op.args) if k not in group]
    return None


def summands(op: Op) -> list[Value]:
    """The operands, if each element of the result is a plain sum of their elements."""
    entry = definition(op)
    is_sum = set(entry.signs) == {1} or entry.combines == "add"
    is_copy = op.kind == "select" or (entry.moves and entry.is_transparent)
    return [op.args[k] for k in linear_operands(op)] if is_sum or is_copy else []


def dependent_in_body(loop: Loop, dependent: Collection[Value]) -> set[Value]:
    """The parameters and free values of a loop's body that depend on the `dependent` values."""
    sources = {value for value in operands(loop) if value in dependent}
    sources |= {
        param for arg, param in zip(loop.args, loop.body.params, strict=True) if arg in dependent
    }
    while True:
        reached = dependents(loop.body.ops, sources)
        woken = {carry.entry for carry in loop.carries if carry.next in reached} - sources
        if not woken:
            return sources
        sources |= woken


def _is_affine_loop(loop: Loop, dependent: Collection[Value]) -> bool:
    if loop.length is None or loop.is_settled:
        return False
    return Linearity.of(loop.body.ops, dependent_in_body(loop, dependent)).curved.isdisjoint(
        loop.body.results
    )


@dataclass
class Linearity:
    """The values that depend on the sources, and those among them that are not affine in them."""

    dependent: set[Value]
    #: Each value that is not affine, and the first operation on its way that is to blame.
    blame: dict[Value, Op] = field(default_factory=dict)
    coefficients: dict[Op, list[Value]] = field(default_factory=dict)

    @property
    def curved(self) -> set[Value]:
        return set(self.blame)

    @classmethod
    def of(cls, ops: Sequence[Op], sources: Collection[Value]) -> "Linearity":
        found = cls(set(sources))
        for op in ops:
            inputs = operands(op)
            if found.dependent.isdisjoint(inputs):
                continue
            culprit = next((found.blame[x] for x in inputs if x in found.blame), None)
            coefficients = None if culprit else linear_in(op, found.dependent)
            if coefficients is not None:
                found.coefficients[op] = coefficients
            for result in op.results:
                found.dependent.add(result)
                if coefficients is None or not result.type.is_float:
                    found.blame[result] = culprit or op
        return found


def _is_logaddexp(op: Op) -> bool:
    return library_function(op) == "logaddexp"


def _degree(op: Op, degrees: dict[Value, int | None]) -> int | None:
    """The k for which adding c to the state adds k·c to the result, if there is one."""
    own = [degrees.get(x, 0) for x in op.args]
    if op.regions or None in own:
        return None
    if len(signs := definition(op).signs) > 1:
        return sum(sign * (k or 0) for sign, k in zip(signs, own, strict=True))
    if not any(own) or op.kind == "is_finite":
        return 0
    entry = definition(op)
    picks = entry.moves or entry.is_transparent or op.kind in ("select", "max", "amax")
    return max(x or 0 for x in own) if picks or _is_logaddexp(op) else None


def semiring_of(ops: Sequence[Op], carries: Sequence[Carry]) -> str | None:
    """Whether their step is "affine", or linear in the semiring of "log" sums or of "max"."""
    linearity = Linearity.of(ops, [carry.entry for carry in carries])
    if linearity.curved.isdisjoint(carry.next for carry in carries):
        return "affine"
    degrees: dict[Value, int | None] = {carry.entry: 1 for carry in carries}
    chain = [op for op in ops if op.results[0] in linearity.dependent]
    for op in chain:
        degrees |= dict.fromkeys(op.results, _degree(op, degrees))
    if any(degrees.get(carry.next) != 1 for carry in carries):
        return None
    others = {
        op.kind
        for op in chain
        if is_elementwise(op) and not degrees[op.result] and not definition(op).is_transparent
    }
    if not others <= {"sub", "add", "exp", "log", "abs", "is_finite"}:
        return None
    return "log" if "log" in others or any(map(_is_logaddexp, chain)) else "max"


@dataclass
class LinearPart:
    """The linear part of affine `targets`, as new operations on new `params`.

    It is the sum of two parts: what is only `moved` and added, whose coefficients are small
    integers, and what is `scaled`. Adding the two would round a small time step away.
    """

    ops: list[Op]
    params: list[Value]
    moved: list[Value]
    scaled: list[Value]
    #: The additions in which a constant meets a value that nothing has rounded yet.
    exact_offsets: list[Op]


def linear_part(
    ops: Sequence[Op], sources: Sequence[Value], targets: Sequence[Value]
) -> LinearPart:
    b = Builder(fold_zeros=True)
    params = [Value(source.type) for source in sources]
    moved = dict(zip(sources, params, strict=True))
    scaled = {source: b.full(source.type, 0) for source in sources}
    env: Env = {}
    exact_offsets = []

    def whole(value: Value) -> Value:
        return b.emit("add", moved[value], scaled[value])

    def applied(op: Op, part: Env) -> Value:
        linear = linear_operands(op)
        if all(uniform(part[arg]) == 0 for arg in op.args if arg in part):
            return b.full(op.result.type, 0)
        args = [
            part[arg] if arg in part else b.full(arg.type, 0) if k in linear else env.get(arg, arg)
            for k, arg in enumerate(op.args)
        ]
        return b.append(replace(op, args=args, results=[Value(op.result.type)]))[0]

    for op in ops:
        b.source = op.source
        inputs = [value for value in inputs_of([op]) if value in moved]
        if not inputs:
            b.copy([op], env)
        elif isinstance(op, Loop):
            results = [result for result in op.results if result.type.is_float]
            moved |= {result: b.full(result.type, 0) for result in results}
            scaled |= zip(
                results,
                _through_loop(b, op, results, {x: whole(x) for x in inputs}, env),
                strict=True,
            )
        elif linear_operands(op) and op.kind != "sum":
            if op.kind in ("add", "sub") and len(inputs) == 1 and uniform(moved[inputs[0]]) != 0:
                exact_offsets.append(op)
            moved[op.result], scaled[op.result] = applied(op, moved), applied(op, scaled)
        else:
            scaled[op.result] = applied(op, {x: whole(x) for x in inputs})
            moved[op.result] = b.full(op.result.type, 0)
    parts = ([part.get(x) or b.full(x.type, 0) for x in targets] for part in (moved, scaled))
    return LinearPart(b.ops, params, next(parts), next(parts), exact_offsets)


def _through_loop(
    b: Builder, loop: Loop, results: list[Value], tangents: Env, env: Env
) -> list[Value]:
    """The linear part of an affine loop is its derivative, at any point."""
    others = [value for value in inputs_of([loop]) if value not in tangents]
    run = as_function([loop], [*tangents, *others], results)

    def pushed(*args: jax.Array) -> Sequence[jax.Array]:
        seeds, rest = args[: len(tangents)], args[len(tangents) :]
        zeros = tuple(map(jax.numpy.zeros_like, seeds))
        outputs: Sequence[jax.Array] = jax.jvp(lambda *xs: run(*xs, *rest), zeros, seeds)[1]
        return outputs

    return trace_into(b, pushed, [*tangents.values(), *(env.get(x, x) for x in others)])
