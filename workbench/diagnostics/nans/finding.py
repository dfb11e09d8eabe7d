"""`find_nan`: where the first NaN or infinity that reaches the result arises."""

import linecache
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from workbench.api.calls import Argnums, Function
from workbench.api.data import config_for
from workbench.api.models import subject_of
from workbench.api.subject import Subject
from workbench.compiler.frontend.iterations import capture_iterations
from workbench.compiler.frontend.limits import obstacle_in
from workbench.compiler.ir.names import cell_of, is_users, place_of, spoken
from workbench.compiler.ir.nodes import Loop, Op, Region, Source, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition
from workbench.config import Config, checked
from workbench.diagnostics.agreement import bad_phase
from workbench.diagnostics.nans import taint
from workbench.diagnostics.nans.running import ByEquation, whole
from workbench.diagnostics.nans.stamping import Sighting
from workbench.diagnostics.nans.watch import Watch, stampers_for
from workbench.warning import warn

#: A program is run an operation at a time if each of its kinds of operation recurs so often.
_MANY_REPEATS = 3
_MOST_LISTED = 10
_UNKNOWN = Source("<unknown>", 0)


@dataclass(frozen=True)
class Operand:
    #: The user's, if it has one.
    name: str | None
    #: The element that was used; or, where many were, the largest.
    value: float
    shape: tuple[int, ...]


class Iteration(NamedTuple):
    """Of the loop on this line, counted from 0."""

    file: str
    line: int
    number: int


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity arose."""

    file: str
    line: int
    phase: Literal["value", "derivative"]
    #: For each loop around it, the outermost first.
    iterations: tuple[Iteration, ...]
    operation: str
    operands: tuple[Operand, ...]
    result: float
    #: The line itself.
    text: str
    is_elementwise: bool
    #: If it works on arrays elementwise: the element, and the axis that is taken for a batch. That
    #: is the one along which it fails in the smallest share of the places, which are the `members`.
    index: tuple[int, ...] = ()
    axis: int | None = None
    members: tuple[int, ...] = ()

    @property
    def iteration(self) -> int | None:
        """That of the innermost loop."""
        return self.iterations[-1].number if self.iterations else None

    @property
    def when(self) -> str:
        """The iterations, as a phrase that follows a comma; or nothing, outside loops."""
        if len(self.iterations) < 2:
            return "".join(f", iteration {x.number}" for x in self.iterations)
        places = ((x.number, place_of(Source(x.file, x.line))) for x in self.iterations)
        return ", " + " and ".join(f"iteration {k} of the loop on {x}" for k, x in places)

    @property
    def whose(self) -> str:
        """The element and the members, as sentences."""
        if self.axis is None:
            return ""
        listed, more = map(str, self.members[:_MOST_LISTED]), len(self.members) - _MOST_LISTED
        members = ", ".join(listed) + f" and {more:,} more" * (more > 0)
        others = f" Along axis {self.axis}, this operation fails at some time for {members}."
        return f"That is at the index {list(self.index)}." + others * (len(self.members) > 1)

    @property
    def what(self) -> str:
        """What happened there, as a sentence."""

        def shown(x: Operand) -> str:
            if self.is_elementwise or not x.shape:
                return f"{x.name} = " * bool(x.name) + f"{x.value:.6g}"
            extreme = "with a NaN" if np.isnan(x.value) else f"reaching {x.value:.6g}"
            return f"{x.name or 'an array'} of shape {x.shape} {extreme}"

        call = f"{self.operation}({', '.join(map(shown, self.operands))})"
        if self.phase == "derivative":
            return f"The value is finite, but the derivative through {call} is {self.result:g}."
        is_given = not all(np.isfinite(x.value) for x in self.operands)
        reason = " The bad operand comes from an argument or a constant." * is_given
        return f"{call} gives {self.result:g}.{reason}"

    def __str__(self) -> str:
        name = cell_of(self.file) or os.path.basename(self.file)
        lines = [f"{name}, line {self.line}{self.when}, in the {self.phase}:", f"    {self.text}"]
        return "\n".join(filter(str.strip, [*lines, self.what, self.whose]))

    __repr__ = __str__


def find_nan(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
    **keywords: Any,
) -> Origin | None:
    """Where the first NaN or infinity that reaches `value_and_grad(f)(*args)` arises.

    It is None if the value and the gradient are finite. If JAX's own are not, a warning says where.
    A NumPyro model takes its own arguments and `keywords`, and is tried at several starts of NUTS.
    """
    subject = subject_of(f, args, keywords, argnums, has_aux, seeks_nan=True)
    origin, avoided = origins(subject, checked(config_for(f, config)))
    if avoided:
        warn(f"the result is finite, but JAX's own is not. {avoided}", RuntimeWarning)
    return origin


def origins(subject: Subject, config: Config) -> tuple[Origin | None, Origin | None]:
    """That in our result; or else that in JAX's."""
    pure = subject.pure
    with jax.debug_nans(False), jax.debug_infs(False):
        ours = pure.function(config)(*pure.args)
        if phase := bad_phase(ours, pure.has_aux):
            if (found := _search(subject, phase)) is None:
                raise RuntimeError(
                    f"the {phase} of {subject.name} is not finite, but no operation of it gives a "
                    "NaN or an infinity. Either it returns one that it was given, or a rewrite is "
                    "at fault: wb.Config(decisions={'coarsen': False}) turns them all off"
                )
            return found, None
        theirs = subject.jitted(subject.by_jax(pure.f))
        phase = theirs and bad_phase(theirs.call(), pure.has_aux)
        return None, _search(subject, phase) if phase else None


def _search(subject: Subject, phase: str) -> Origin | None:
    traced = subject.traced
    if obstacle := obstacle_in(traced.jaxpr):
        raise ValueError(f"{subject.name} cannot be run an operation at a time, since {obstacle}")
    active, args = traced.active(subject.pure.positions), traced.inputs(*subject.staged)
    args = [
        np.asarray(x, y.dtype) if np.isscalar(x) else x
        for x, y in zip(args, traced.jaxpr.in_avals, strict=True)
    ]
    body = capture_iterations(traced.jaxpr, traced.names, active, keeps_rules=phase != "value")
    body = pruned(Region(body.params, body.ops, body.results[:1]))
    bounds, stampers = list[int](), stampers_for(body)
    is_repetitive = len(body.ops) > _MANY_REPEATS * len(set(stampers.values()))
    compiled = partial(_compiled, args=args, compiler=ByEquation() if is_repetitive else whole)
    if phase != "value" and any(getattr(op, "length", 0) is None for op in body.walk()):
        counting = compiled(lambda args, _: Watch(body, stampers, None).trip_counts(args))
        bounds = list(map(int, counting(taint.NONE, False)))

    def watched(args: list[Any], wanted: Any, at: tuple[Op, bool] | None = None) -> Any:
        watch = Watch(body, stampers, wanted, bounds, at)
        results = watch.value(args) if phase == "value" else watch.gradient(args)
        return watch.state.spoilt if at else (taint.first_of(results), watch.state.clock.sighting)

    run = compiled(watched)
    stamps = ((run(taint.NONE, is_strict)[0], is_strict) for is_strict in (False, True))
    if (wanted := next((x for x in stamps if x[0] != taint.NONE), None)) is None:
        return None
    seen: Sighting = run(*wanted)[1]
    origin = _origin(body, op := list(body.walk())[int(seen.site)], seen)
    if not origin.is_elementwise or op.result.size == 1:
        return origin
    spoilt = compiled(partial(watched, at=(op, bool(seen.is_derivative))))(*wanted)
    return _in_batch(origin, int(seen.position), spoilt)


def _in_batch(origin: Origin, position: int, spoilt: Any) -> Origin:
    axes = range((spoilt := np.asarray(spoilt)).ndim)
    along = [spoilt.any(tuple(other for other in axes if other != k)) for k in axes]
    axis = min(axes, key=lambda k: (along[k].mean(), -len(along[k])))
    index = tuple(map(int, np.unravel_index(position, spoilt.shape)))
    return replace(
        origin, index=index, axis=axis, members=tuple(np.flatnonzero(along[axis]).tolist())
    )


def _iterations(region: Region, op: Op, numbers: Iterator[int]) -> Iterator[Iteration]:
    """Those around `op`. The IR's loops have these `numbers`, and Python's are in the scopes."""
    own = next(x for x in region.ops if op in Region([], [x], []).walk())
    scopes = list(getattr(own.source, "scopes", ()))
    is_loop = isinstance(own, Loop)
    kept = scopes.pop() if is_loop and scopes and scopes[-1].is_kept else None
    yield from (
        Iteration(x.statement.file, x.statement.line, x.iteration) for x in scopes if not x.is_kept
    )
    if is_loop:
        statement, first, _ = kept or (own.source or _UNKNOWN, 0, False)
        yield Iteration(statement.file, statement.line, first + next(numbers))
    for inner in (x for x in own.regions if op in x.walk()):
        yield from _iterations(inner, op, numbers)


def _compiled(
    run: Callable[..., Any], args: list[Any], compiler: Any
) -> Callable[[Any, bool], Any]:
    """`run(args, wanted)`, as a function of the two parts of the latter."""
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(args, (taint.NONE, np.False_))
    call, tree = compiler(closed), jax.tree.structure(shapes)
    return lambda stamp, x: jax.tree.unflatten(tree, call(*args, np.int32(stamp), np.bool_(x)))


def _origin(body: Region, op: Op, seen: Sighting) -> Origin:
    (result, *numbers), (file, line) = np.asarray(seen.numbers).tolist(), op.source or _UNKNOWN
    return Origin(
        file,
        line,
        "derivative" if seen.is_derivative else "value",
        tuple(_iterations(body, op, map(int, seen.nest))),
        spoken(op),
        tuple(Operand(_name(x), own, x.shape) for x, own in zip(op.args, numbers, strict=False)),
        result,
        linecache.getline(file, line).strip(),
        taint.is_pointwise(op),
    )


def _name(x: Value) -> str | None:
    while not is_users(x.name) and x.op and definition(x.op).is_transparent:
        x = x.op.args[-1]
    return x.name if is_users(x.name) else None
