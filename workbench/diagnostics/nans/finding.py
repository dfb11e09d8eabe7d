"""`find_nan`: where the first NaN or infinity that reaches the result arises."""

import linecache
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from workbench.api.calls import Argnums, Function
from workbench.api.data import config_for
from workbench.api.models import subject_of
from workbench.api.subject import Subject
from workbench.compiler.frontend.iterations import capture_iterations
from workbench.compiler.frontend.limits import obstacle_in
from workbench.compiler.ir.names import is_users, spoken
from workbench.compiler.ir.nodes import Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import definition
from workbench.config import Config, checked
from workbench.diagnostics.agreement import bad_phase
from workbench.diagnostics.nans import taint
from workbench.diagnostics.nans.watch import OUTSIDE, Sighting, Watch
from workbench.warning import warn

#: XLA would take long over a larger program, which is run an operation at a time.
_MOST_COMPILED = 300
#: Fusion would copy the long chain of stamps into each of its readers.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": "fusion"}


@dataclass(frozen=True)
class Operand:
    #: The user's, if it has one.
    name: str | None
    #: The element that was used; or, where many were, the largest.
    value: float
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity arose."""

    file: str
    line: int
    phase: Literal["value", "derivative"]
    #: The iteration of the innermost loop, from 0; or None outside loops.
    iteration: int | None
    operation: str
    operands: tuple[Operand, ...]
    result: float
    #: The line itself.
    text: str
    is_elementwise: bool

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
        iteration = "" if self.iteration is None else f", iteration {self.iteration}"
        place = f"{os.path.basename(self.file)}, line {self.line}{iteration}, in the {self.phase}"
        return "\n".join([f"{place}:", *[f"    {self.text}"] * bool(self.text), self.what])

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
    bounds: list[int] = []
    if phase != "value" and any(getattr(op, "length", 0) is None for op in body.walk()):
        counting = _compiled(lambda args, _: Watch(body, None).trip_counts(args), body, args)
        bounds = list(map(int, counting(taint.NONE)))

    def watched(args: list[Any], wanted: Any, is_strict: bool) -> Any:
        watch = Watch(body, wanted, is_strict, bounds)
        results = watch.value(args) if phase == "value" else watch.gradient(args)
        return taint.first_of(results), watch.state.sighting

    for is_strict in (False, True):
        run = _compiled(partial(watched, is_strict=is_strict), body, args)
        if (stamp := run(taint.NONE)[0]) != taint.NONE:
            return _origin(body, run(stamp)[1])
    return None


def _compiled(run: Callable[..., Any], body: Region, args: list[Any]) -> Callable[[Any], Any]:
    """`run(args, stamp)`, as a function of the stamp to look for."""
    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(args, taint.NONE)
    flat, tree = jaxpr_as_fun(jaxpr), jax.tree.structure(shapes)
    if len(body.ops) <= _MOST_COMPILED:
        flat = jax.jit(flat, compiler_options=_QUICKLY)
    return lambda wanted: jax.tree.unflatten(tree, flat(*args, np.int32(wanted)))


def _origin(body: Region, seen: Sighting) -> Origin:
    op, (result, *numbers) = list(body.walk())[int(seen.site)], np.asarray(seen.numbers).tolist()
    file, line = op.source or ("<unknown>", 0)
    return Origin(
        file,
        line,
        "derivative" if seen.is_derivative else "value",
        None if seen.iteration == OUTSIDE else int(seen.iteration),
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
